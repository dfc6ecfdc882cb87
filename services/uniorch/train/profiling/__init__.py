"""Measurements of a device, its operators and a model's layers. Most run as a process of their own, for the agent.

It may import ``model`` and ``parallel``, and never the training loop.
"""
