"""From a data file to the samples of each step.

It tokenizes rows, marks their targets, and stores and orders the samples. It knows nothing of parallelism or the
training loop.
"""
