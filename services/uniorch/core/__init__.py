"""The types, file formats and plugin interfaces that every part shares.

The modules at its top are types and interfaces, ``formats`` reads and writes files, and ``host`` knows this machine. It
imports no other part and no gRPC, and torch only inside the methods of a chip that run in workers.
"""
