"""What the head knows: jobs and their transitions, nodes and teams, and the SQLite store behind them.

It decides nothing, and imports none of the packages that do.
"""
