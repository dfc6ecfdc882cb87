"""HAL, the agent of one node: finds and profiles devices, starts and stops workers.

``servicer`` translates calls for ``agent``, which holds an ``attempt`` for each job; under that run ``keeper``,
torchrun and ``rank``. It imports ``core``, ``rpc`` and TCCL's link probe, and never torch: whatever needs torch runs as
a subprocess.
"""
