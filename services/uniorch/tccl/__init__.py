"""TCCL, the collective library for unequal chips, and its service.

A collective goes one way down: ``torch``, ``c10d``, ``algorithms``, ``connect``, ``engine``, and then a plugin's
``transport`` or ``adapter``. The modules at the top are the public surface and what it rests on. The library imports
only ``core``; ``service`` alone uses gRPC.
"""
