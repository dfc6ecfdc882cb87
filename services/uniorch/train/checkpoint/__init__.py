"""Checkpoints that any layout can load, and their export as a Hugging Face folder.

Start at ``saver`` and ``loading``. They import ``parallel`` and ``model``, and never the training loop.
"""
