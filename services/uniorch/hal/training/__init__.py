"""The workers of a training job, which outlive its attempts.

An ``attempt`` takes over the last one's workers and has the ``launcher`` start the missing ones. Each ``worker`` has a
``watch``, which applies the rule in ``hangs``.
"""
