"""The TCCL service: measures links, derives each job's topology and notices silent agents and deadlocks.

Of the library it imports only ``topology``, so it needs no torch.
"""
