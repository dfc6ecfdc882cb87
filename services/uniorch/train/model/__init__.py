"""A job's Hugging Face model before it is sharded: its files, initial weights and LoRA adapters.

It knows nothing of parallelism or the training loop.
"""
