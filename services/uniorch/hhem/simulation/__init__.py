"""The simulator: replays a trace of jobs under a policy.

Of HHEM it imports only ``scheduling.decision``, through which the live scheduler asks its policy too.
"""
