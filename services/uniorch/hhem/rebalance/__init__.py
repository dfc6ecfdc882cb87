"""The loop that corrects a running job's split from its timings.

Of HHEM it imports only ``planning`` and ``cost``.
"""
