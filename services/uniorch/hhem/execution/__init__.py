"""A job that has been given devices: planning it on them, supervising its workers, and ending or retrying it.

Start at ``run``. It imports ``rebalance``, ``fabric``, ``planning``, ``state`` and ``cost``, and never ``scheduling``,
which starts it.
"""
