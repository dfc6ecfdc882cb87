"""The collectives on tensors: hierarchical across islands, by ring, tree or direct exchange, or on a native library.

``dispatch`` is the way in, and ``collectives`` chooses for each call. It imports ``connect`` and ``engine``, and never
``c10d``.
"""
