"""The planner: chooses a plan, or completes the one that a job gives.

It is pure, so the same inputs give the same plan. Start at ``planner``. Of HHEM it imports only ``cost``.
"""
