"""Checkpoints that any layout can load, and their export as a Hugging Face folder.

Start at ``manager``. It imports ``parallel`` and ``model``, and never the training loop.
"""
