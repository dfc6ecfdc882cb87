"""The worker: one rank of a training job.

Imports go down this list: ``worker``, ``session`` and ``inference``, ``attempts``, ``claim``, ``trainer`` and
``checkpoint``, ``monitoring`` and ``recovery``, ``workloads`` and ``profiling``, ``parallel``, ``data`` and ``model``.
Beyond itself it imports torch, ``core``, ``device`` and TCCL's library, and never gRPC or protobuf.
"""
