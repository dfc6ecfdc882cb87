"""The plugins that ship with UniOrch, registered through the same hooks as anyone's.

They import ``core``, TCCL's library and the gateway's ``filter``, and not each other. Every process loads them, so
their entry points import neither torch nor gRPC.
"""
