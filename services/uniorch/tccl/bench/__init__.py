"""The collective benchmark that ``uniorch bench collectives`` runs on each rank.

``spec`` imports no torch, since the command line reads it. The rest uses TCCL as any program would.
"""
