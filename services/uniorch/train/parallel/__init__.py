"""Data, pipeline and tensor parallelism in uneven shares, with the ZeRO-1 optimizer.

``rank_layout`` is this rank's place in the plan. It imports ``model`` and ``data``, and knows no workload or
checkpoint.
"""
