"""Recovery from peers' memory: each rank's state is kept twice, and handed over from one attempt to the next.

docs/recovery.md describes it.
"""
