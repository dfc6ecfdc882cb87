"""A communicator on any of torch's own backends. Gloo, NCCL, RCCL and HCCL adapters need only build the backend."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from uniorch.tccl import torch_private
from uniorch.tccl.adapter import Communicator


class BackendCommunicator(Communicator):
    """A communicator on one of torch's backends.

    ``backend`` is an object such as ``ProcessGroupNCCL(store, rank, size)``.
    """

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._aborted = False

    def all_reduce(self, tensor: torch.Tensor, op: str) -> None:
        self._backend.allreduce([tensor], _options(dist.AllreduceOptions(), op)).wait()

    def reduce(self, tensor: torch.Tensor, root: int, op: str) -> None:
        options = _options(dist.ReduceOptions(), op)
        options.rootRank = root
        self._backend.reduce([tensor], options).wait()

    def broadcast(self, tensor: torch.Tensor, root: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = root
        self._backend.broadcast([tensor], options).wait()

    def all_gather(self, output: torch.Tensor, tensor: torch.Tensor) -> None:
        torch_private.all_gather_single(self._backend, output, tensor).wait()

    def reduce_scatter(self, output: torch.Tensor, tensor: torch.Tensor, op: str) -> None:
        options = _options(dist.ReduceScatterOptions(), op)
        torch_private.reduce_scatter_single(self._backend, output, tensor, options).wait()

    def all_to_all(
        self, output: torch.Tensor, output_counts: Sequence[int], tensor: torch.Tensor, counts: Sequence[int]
    ) -> None:
        torch_private.all_to_all_single(self._backend, output, tensor, list(output_counts), list(counts)).wait()

    def abort(self) -> None:
        self._aborted = True
        if hasattr(self._backend, "abort"):
            self._backend.abort()

    def close(self) -> None:
        """A call that has ended here may still have data on its way to others, which an abort would drop."""
        if not self._aborted:
            torch_private.shut_down(self._backend)
        self._backend = None


def _options(options: Any, op: str) -> Any:
    options.reduceOp = getattr(dist.ReduceOp, op.upper())
    return options
