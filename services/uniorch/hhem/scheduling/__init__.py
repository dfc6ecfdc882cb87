"""Who runs where: admission, the policy's view of the fleet, and carrying out its decision.

``scheduler`` is the loop, and ``decision`` the pure part that the simulator shares. It imports ``execution`` and all
below that.
"""
