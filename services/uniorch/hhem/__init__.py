"""HHEM, the head service: plans and schedules jobs, runs them and keeps their split balanced.

Imports go down this list: ``servicer``, ``head``, ``simulation``, ``scheduling``, ``execution``, ``fabric``, ``files``
and ``rebalance``, ``state`` and ``planning``, ``cost``. Beyond itself it imports ``core``, ``rpc`` and TCCL's
``topology``, and never torch.
"""
