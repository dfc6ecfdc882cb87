"""Checkpoints that any layout can load, their export as a Hugging Face folder, and the fence around a run's folder.

Start at ``saver`` and ``loading``. They import ``parallel`` and ``model``, and never the training loop.
"""
