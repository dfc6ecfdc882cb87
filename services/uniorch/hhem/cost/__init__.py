"""The cost model: how long a step takes and how much memory it needs. docs/planner.md explains it.

``model`` gives the time and memory of a stage, and ``step`` those of a whole step. It imports nothing else of HHEM.
"""
