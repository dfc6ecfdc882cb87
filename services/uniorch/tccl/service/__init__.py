"""The TCCL service: measures links, derives each job's topology and tracks its ranks' heartbeats.

Of the library it imports only ``topology``, so it needs no torch.
"""
