"""The commands that test or measure a machine: ``doctor``, ``conformance``, ``profile`` and ``bench``.

What needs torch runs as a subprocess. Of the other commands it imports only ``plan``'s text.
"""
