"""torch.distributed's interfaces: the process group, its checks of arguments, and the work handle.

It hands tensors once to ``algorithms.dispatch``. Nothing below imports it.
"""
