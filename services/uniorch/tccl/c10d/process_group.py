"""torch.distributed's process-group interface, on top of the engine."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from uniorch.tccl.algorithms import buffers, collectives
from uniorch.tccl.algorithms import ring_tree as patterns
from uniorch.tccl.algorithms.reduction import reducer_for
from uniorch.tccl.c10d import arguments
from uniorch.tccl.c10d.work import TcclWork
from uniorch.tccl.connect.context import Fabric
from uniorch.tccl.engine import signature
from uniorch.tccl.engine.call import Call, Steps
from uniorch.tccl.engine.group import Group
from uniorch.tccl.errors import TcclError
from uniorch.tccl.torch_private import GroupBase, reduce_op

Algorithm = Callable[..., Steps]


class TcclProcessGroup(GroupBase):
    """``opts`` is torch's options object for the call. The group that made the fabric closes it."""

    def __init__(self, store: dist.Store, fabric: Fabric, group: Group, owns_fabric: bool) -> None:
        super().__init__(store, group.rank, group.size)
        self.fabric = fabric
        self._engine = fabric.engine
        self._group = group
        self._owns_fabric = owns_fabric
        self._numbering = threading.Lock()

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> TcclWork:
        tensor = arguments.one(tensors)
        op, factor = reduce_op(opts)
        call = self._collective("all_reduce", (tensor,), tensor.numel(), collectives.all_reduce, (tensor, factor), op)
        return self._work(call, [tensor], opts)

    def reduce(self, tensors: list[Tensor], opts: Any) -> TcclWork:
        tensor, root = arguments.one(tensors), self._root(opts)
        op, factor = reduce_op(opts)
        call = self._collective(
            "reduce", (tensor,), tensor.numel(), collectives.reduce, (tensor, root, factor), op, root
        )
        return self._work(call, [tensor], opts)

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> TcclWork:
        tensor, root = arguments.one(tensors), self._root(opts)
        call = self._collective(
            "broadcast", (tensor,), tensor.numel(), collectives.broadcast, (tensor, root), root=root
        )
        return self._work(call, [tensor], opts)

    def allgather(self, output_lists: list[list[Tensor]], tensors: list[Tensor], opts: Any = None) -> TcclWork:
        (outputs,), tensor = output_lists, arguments.one(tensors)
        counts = arguments.counts_of(outputs, self._group.size, "all_gather's output list")
        arguments.require_count(tensor.numel(), counts[self._group.rank], "all_gather's input, like its own output,")
        call = self._collective(
            "all_gather", (tensor, *outputs), max(counts), collectives.all_gather, (outputs, tensor), counts=counts
        )
        return self._work(call, outputs, opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> TcclWork:
        arguments.require_count(output.numel(), tensor.numel() * self._group.size, "all_gather's output")
        call = self._collective(
            "all_gather", (tensor, output), tensor.numel(), collectives.all_gather, (output, tensor)
        )
        return self._work(call, [output], opts)

    def reduce_scatter(self, outputs: list[Tensor], input_lists: list[list[Tensor]], opts: Any = None) -> TcclWork:
        output, (inputs,) = arguments.one(outputs), input_lists
        counts = arguments.counts_of(inputs, self._group.size, "reduce_scatter's input list")
        arguments.require_count(
            output.numel(), counts[self._group.rank], "reduce_scatter's output, like its own input,"
        )
        op, factor = reduce_op(opts)
        operands = output, inputs, factor
        call = self._collective(
            "reduce_scatter", (output, *inputs), max(counts), collectives.reduce_scatter, operands, op, counts=counts
        )
        return self._work(call, [output], opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> TcclWork:
        arguments.require_count(tensor.numel(), output.numel() * self._group.size, "reduce_scatter's input")
        op, factor = reduce_op(opts)
        call = self._collective(
            "reduce_scatter", (output, tensor), output.numel(), collectives.reduce_scatter, (output, tensor, factor), op
        )
        return self._work(call, [output], opts)

    def gather(self, output_lists: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> TcclWork:
        tensor, root = arguments.one(tensors), self._root(opts)
        outputs = self._list_at_root(output_lists, tensor, root, "gather's output list")
        call = self._collective(
            "gather", (tensor, *outputs), tensor.numel(), collectives.gather, (outputs, tensor, root), root=root
        )
        return self._work(call, outputs, opts)

    def scatter(self, tensors: list[Tensor], input_lists: list[list[Tensor]], opts: Any) -> TcclWork:
        tensor, root = arguments.one(tensors), self._root(opts)
        inputs = self._list_at_root(input_lists, tensor, root, "scatter's input list")
        call = self._collective(
            "scatter", (tensor, *inputs), tensor.numel(), collectives.scatter, (tensor, inputs, root), root=root
        )
        return self._work(call, [tensor], opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> TcclWork:
        output_counts = arguments.counts_of(outputs, self._group.size, "all_to_all's output list")
        input_counts = arguments.counts_of(inputs, self._group.size, "all_to_all's input list")
        call = self._all_to_all((*outputs, *inputs), outputs, output_counts, inputs, input_counts)
        return self._work(call, outputs, opts)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_rows: list[int], input_rows: list[int], opts: Any = None
    ) -> TcclWork:
        output_counts = arguments.split_counts(output, output_rows, self._group.size, "output")
        input_counts = arguments.split_counts(tensor, input_rows, self._group.size, "input")
        return self._work(
            self._all_to_all((output, tensor), output, output_counts, tensor, input_counts), [output], opts
        )

    def barrier(self, opts: Any = None) -> TcclWork:
        call = self._collective("barrier", (), 0, patterns.agree, ())
        timeout = getattr(opts, "timeout", None)
        if timeout is not None and timeout > timedelta(0):
            call.timeout_seconds = timeout.total_seconds()
        return self._work(call, [], opts)

    def send(self, tensors: list[Tensor], rank: int, tag: int = 0) -> TcclWork:
        return self._transfer(collectives.send, arguments.one(tensors), rank, tag)

    def recv(self, tensors: list[Tensor], rank: int, tag: int = 0) -> TcclWork:
        return self._transfer(collectives.receive, arguments.one(tensors), rank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> TcclWork:
        return self._transfer(collectives.receive, arguments.one(tensors), None, tag)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> TcclWork:
        return self._all([self.allreduce([tensor], opts) for tensor in tensors])

    def allgather_coalesced(
        self, output_lists: list[list[Tensor]], tensors: list[Tensor], opts: Any = None
    ) -> TcclWork:
        columns = [list(column) for column in zip(*output_lists, strict=True)]
        return self._all([self.allgather([out], [tensor], opts) for out, tensor in zip(columns, tensors, strict=True)])

    def all_gather_single_coalesced(self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None) -> TcclWork:
        return self._all([self.all_gather_single(*pair, opts) for pair in zip(outputs, tensors, strict=True)])

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None
    ) -> TcclWork:
        return self._all([self.reduce_scatter_single(*pair, opts) for pair in zip(outputs, tensors, strict=True)])

    def set_timeout(self, timeout: timedelta) -> None:
        self._group.timeout_seconds = timeout.total_seconds()

    def abort(self) -> None:
        """Fails the group's outstanding and future calls on every member."""
        group, rank = self._group, self.fabric.rank
        self._engine.abort(group, TcclError(f"rank {rank} aborted {group}", [rank]))

    def shutdown(self) -> None:
        if self._owns_fabric:
            self.fabric.close()
        else:
            self.fabric.release(self._group)

    def _collective(
        self,
        kind: str,
        tensors: Sequence[Tensor],
        count: int,
        algorithm: Algorithm,
        operands: tuple[Any, ...],
        op: str = "",
        root: int = signature.NO_ROOT,
        counts: Sequence[int] = (),
    ) -> Call:
        """Checks, numbers and queues a collective."""
        group = self._group
        dtype = arguments.dtype_name(tensors) if tensors else ""
        reducer = reducer_for(tensors[0].dtype, op) if op else None
        shares = arguments.shares(counts) if counts else 0
        with self._numbering:
            number = group.submitted + 1
            stamp = signature.stamp(number, kind, dtype, count, op, root if root < 0 else group.members[root], shares)
            call = self._call(number, stamp, group.queue, tensors, algorithm, operands)
            if reducer is not None:
                call.reducer = reducer
            self._engine.submit(call)
            group.submitted = number
        return call

    def _transfer(self, algorithm: Algorithm, tensor: Tensor, rank: int | None, tag: int) -> TcclWork:
        group = self._group
        if group.size == 1 or (rank is not None and arguments.rank_in(group.size, rank, "peer") == group.rank):
            raise ValueError(f"rank {self.fabric.rank} cannot send to or receive from itself; copy the tensor instead")
        if not -(2**31) <= tag < 2**31:
            raise ValueError(f"the tag must fit in 32 bits, but is {tag}")
        stamp = signature.stamp(0, "send/recv", arguments.dtype_name((tensor,)), tensor.numel())
        call = self._call(0, stamp, (group.context, algorithm, rank, tag), (tensor,), algorithm, (tensor, rank, tag))
        call.watched = False
        call.receiving = algorithm is collectives.receive
        self._engine.submit(call)
        return self._work(call, [tensor], None)

    def _call(
        self,
        number: int,
        stamp: bytes,
        queue: Hashable,
        tensors: Sequence[Tensor],
        algorithm: Algorithm,
        operands: tuple[Any, ...],
    ) -> Call:
        call = Call(self._group, self._engine.reactor, number, stamp, queue)
        call.steps = algorithm(call, *operands)
        if tensors:
            call.item_bytes = tensors[0].element_size()
            for tensor in tensors:
                if not tensor.is_cpu:
                    call.steps = buffers.after_stream(tensor.device, call.steps)
                    break
        return call

    def _work(self, call: Call, outputs: list[Tensor], opts: Any) -> TcclWork:
        if getattr(opts, "asyncOp", True):
            self._engine.hand_over()
        else:
            self._engine.wait(call)
        return TcclWork(self._engine, call, outputs)

    def _all(self, works: list[TcclWork]) -> TcclWork:
        """Collectives end in order, and a failure dooms those after it, so the last one stands for all."""
        if not works:
            raise ValueError("a coalesced collective needs at least one tensor")
        return TcclWork(self._engine, works[-1].call, [tensor for work in works for tensor in work.result()])

    def _all_to_all(
        self, tensors: Sequence[Tensor], outputs: Any, output_counts: list[int], inputs: Any, input_counts: list[int]
    ) -> Call:
        rank = self._group.rank
        arguments.require_count(output_counts[rank], input_counts[rank], "the part that all_to_all gets from this rank")
        operands = outputs, output_counts, inputs, input_counts
        return self._collective("all_to_all", tensors, 0, collectives.all_to_all, operands)

    def _root(self, opts: Any) -> int:
        return arguments.rank_in(self._group.size, getattr(opts, "rootRank", opts or 0), "root")

    def _list_at_root(self, lists: list[list[Tensor]], tensor: torch.Tensor, root: int, what: str) -> list[Tensor]:
        if self._group.rank != root:
            return []
        for count in arguments.counts_of(lists[0] if lists else [], self._group.size, what):
            arguments.require_count(count, tensor.numel(), f"each tensor in {what}")
        return lists[0]
