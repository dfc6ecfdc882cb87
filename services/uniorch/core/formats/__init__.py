"""The files that users write and that runs leave: their schemas, readers and writers.

``schema``, ``files`` and ``units`` lie below the core's types, which are built on them. The others may import those
types.
"""
