"""What is trained: a causal language model, or a user's factory. ``base`` is what the training loop sees of both.

It imports ``parallel``, ``data`` and ``model``, and never the training loop.
"""
