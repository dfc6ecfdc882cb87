"""HAL, the agent of one node: finds and profiles devices, starts and stops workers.

``servicer`` translates calls for ``agent``, which holds an ``attempt`` for each job. A script runs under one
``keeper``, torchrun and ``rank``; each worker in ``training`` has a keeper of its own. It imports ``core``, ``rpc`` and
TCCL's link probe, and never torch: whatever needs torch runs as a subprocess.
"""
