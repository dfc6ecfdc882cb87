"""MPI as an island's native library."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from uniorch.tccl.adapter import REQUIRED_COLLECTIVES, CollectiveAdapter, Communicator, Membership
from uniorch_mpi.runtime import runtime

if TYPE_CHECKING:
    from torch import Tensor

SPIN_SECONDS = 1e-3
LONGEST_NAP_SECONDS = 1e-3
# Before MPI 4, a count is a 32-bit integer.
MAX_COUNT = 1 << 30

_TYPES = {
    "float32": "FLOAT",
    "float64": "DOUBLE",
    "int8": "INT8_T",
    "int32": "INT32_T",
    "int64": "INT64_T",
}
_OPS = {"sum": "SUM", "product": "PROD", "min": "MIN", "max": "MAX", "band": "BAND", "bor": "BOR", "bxor": "BXOR"}


class MpiAdapter(CollectiveAdapter):
    name = "mpi"
    collectives = REQUIRED_COLLECTIVES | {"all_gather", "reduce_scatter", "all_to_all"}
    # Open MPI's vectorised sums of 8 and 16 bits saturate where torch's wrap, so TCCL is left to widen those.
    dtypes = frozenset(_TYPES) - {"int8"}
    ops = frozenset(_OPS)

    def supports(self, dtype: str, op: str) -> bool:
        return super().supports(dtype, op) and not (dtype.startswith("float") and op.startswith("b"))

    def version(self) -> str:
        started = runtime()
        vendor, numbers = started.mpi.get_vendor()
        return f"{vendor} {'.'.join(map(str, numbers))}, world {started.world}"

    def card(self) -> str:
        return str(runtime().rank)

    def connect(self, membership: Membership) -> Communicator:
        return MpiCommunicator(runtime().communicator([int(card) for card in membership.cards]))


class MpiCommunicator(Communicator):
    """An island's collectives on an MPI communicator.

    Uses the non-blocking calls, since the blocking ones spin on a core and cannot be interrupted.
    """

    def __init__(self, communicator: Any) -> None:
        self._mpi = runtime().mpi
        self._communicator = communicator
        self._aborted = False

    def all_reduce(self, tensor: Tensor, op: str) -> None:
        for part in tensor.split(MAX_COUNT):
            self._wait(self._communicator.Iallreduce(self._mpi.IN_PLACE, self._message(part), self._op(op)), part)

    def reduce(self, tensor: Tensor, root: int, op: str) -> None:
        for part in tensor.split(MAX_COUNT):
            mine = self._message(part)
            source, target = (self._mpi.IN_PLACE, mine) if self._communicator.Get_rank() == root else (mine, None)
            self._wait(self._communicator.Ireduce(source, target, self._op(op), root), part)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        for part in tensor.split(MAX_COUNT):
            self._wait(self._communicator.Ibcast(self._message(part), root), part)

    def all_gather(self, output: Tensor, tensor: Tensor) -> None:
        self._wait(self._communicator.Iallgather(self._message(tensor), self._message(output)), output, tensor)

    def reduce_scatter(self, output: Tensor, tensor: Tensor, op: str) -> None:
        request = self._communicator.Ireduce_scatter_block(self._message(tensor), self._message(output), self._op(op))
        self._wait(request, output, tensor)

    def all_to_all(self, output: Tensor, output_counts: Sequence[int], tensor: Tensor, counts: Sequence[int]) -> None:
        def split(whole: Tensor, sizes: Sequence[int]) -> list[Any]:
            memory, kind = self._message(whole)
            return [memory, (list(sizes), [0, *itertools.accumulate(sizes[:-1])]), kind]

        self._wait(self._communicator.Ialltoallv(split(tensor, counts), split(output, output_counts)), output, tensor)

    def abort(self) -> None:
        self._aborted = runtime().stuck = True

    def close(self) -> None:
        if not self._aborted and not self._mpi.Is_finalized():
            self._communicator.Free()

    def _message(self, tensor: Tensor) -> list[Any]:
        memory = self._mpi.buffer.fromaddress(tensor.data_ptr(), tensor.nbytes)
        return [memory, getattr(self._mpi, _TYPES[str(tensor.dtype).removeprefix("torch.")])]

    def _op(self, op: str) -> Any:
        return getattr(self._mpi, _OPS[op])

    def _wait(self, request: Any, *tensors: Tensor) -> None:
        started = time.monotonic()
        while not request.Test():
            if self._aborted:
                _abandoned.append((request, tensors))
                raise RuntimeError("the MPI call was given up")
            waited_seconds = time.monotonic() - started
            if waited_seconds > SPIN_SECONDS:
                time.sleep(min(waited_seconds / 100, LONGEST_NAP_SECONDS))


# A collective cannot be cancelled, so MPI may write to these tensors for as long as the process lives.
_abandoned: list[object] = []
