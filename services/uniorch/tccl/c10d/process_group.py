"""torch.distributed's process-group interface. It checks a call's arguments, and hands them down once."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from uniorch.tccl.algorithms.dispatch import Dispatcher
from uniorch.tccl.c10d import arguments
from uniorch.tccl.c10d.work import TcclWork
from uniorch.tccl.connect.context import Context
from uniorch.tccl.engine.group import Group
from uniorch.tccl.errors import TcclError
from uniorch.tccl.torch_private import GroupBase, reduce_op


class TcclProcessGroup(GroupBase):
    """A group of the "tccl" backend. ``opts`` is torch's options object. The group that made the context closes it."""

    def __init__(self, store: dist.Store, context: Context, group: Group, owns_context: bool) -> None:
        super().__init__(store, group.rank, group.size)
        self.context = context
        self._engine = context.engine
        self._group = group
        self._dispatcher = Dispatcher(context, group)
        self._owns_context = owns_context

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> TcclWork:
        tensor = arguments.one(tensors)
        op, factor = reduce_op(opts)
        return TcclWork(self._engine, self._dispatcher.all_reduce(tensor, op, factor, _blocking(opts)), [tensor])

    def reduce(self, tensors: list[Tensor], opts: Any) -> TcclWork:
        tensor, root = arguments.one(tensors), self._root(opts)
        op, factor = reduce_op(opts)
        return TcclWork(self._engine, self._dispatcher.reduce(tensor, root, op, factor, _blocking(opts)), [tensor])

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> TcclWork:
        tensor, root = arguments.one(tensors), self._root(opts)
        return TcclWork(self._engine, self._dispatcher.broadcast(tensor, root, _blocking(opts)), [tensor])

    def allgather(self, output_lists: list[list[Tensor]], tensors: list[Tensor], opts: Any = None) -> TcclWork:
        (outputs,), tensor = output_lists, arguments.one(tensors)
        counts = arguments.counts_of(outputs, self._group.size, "all_gather's output list")
        arguments.require_count(tensor.numel(), counts[self._group.rank], "all_gather's input, like its own output,")
        return TcclWork(self._engine, self._dispatcher.all_gather(outputs, tensor, counts, _blocking(opts)), outputs)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> TcclWork:
        arguments.require_count(output.numel(), tensor.numel() * self._group.size, "all_gather's output")
        call = self._dispatcher.all_gather(output, tensor, [tensor.numel()], _blocking(opts))
        return TcclWork(self._engine, call, [output])

    def reduce_scatter(self, outputs: list[Tensor], input_lists: list[list[Tensor]], opts: Any = None) -> TcclWork:
        output, (inputs,) = arguments.one(outputs), input_lists
        counts = arguments.counts_of(inputs, self._group.size, "reduce_scatter's input list")
        arguments.require_count(
            output.numel(), counts[self._group.rank], "reduce_scatter's output, like its own input,"
        )
        op, factor = reduce_op(opts)
        call = self._dispatcher.reduce_scatter(output, inputs, counts, op, factor, _blocking(opts))
        return TcclWork(self._engine, call, [output])

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> TcclWork:
        arguments.require_count(tensor.numel(), output.numel() * self._group.size, "reduce_scatter's input")
        op, factor = reduce_op(opts)
        call = self._dispatcher.reduce_scatter(output, tensor, [output.numel()], op, factor, _blocking(opts))
        return TcclWork(self._engine, call, [output])

    def gather(self, output_lists: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> TcclWork:
        tensor, root = arguments.one(tensors), self._root(opts)
        outputs = self._list_at_root(output_lists, tensor, root, "gather's output list")
        return TcclWork(self._engine, self._dispatcher.gather(outputs, tensor, root, _blocking(opts)), outputs)

    def scatter(self, tensors: list[Tensor], input_lists: list[list[Tensor]], opts: Any) -> TcclWork:
        tensor, root = arguments.one(tensors), self._root(opts)
        inputs = self._list_at_root(input_lists, tensor, root, "scatter's input list")
        return TcclWork(self._engine, self._dispatcher.scatter(tensor, inputs, root, _blocking(opts)), [tensor])

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> TcclWork:
        output_counts = arguments.counts_of(outputs, self._group.size, "all_to_all's output list")
        input_counts = arguments.counts_of(inputs, self._group.size, "all_to_all's input list")
        self._require_own_part(output_counts, input_counts)
        call = self._dispatcher.all_to_all(outputs, output_counts, inputs, input_counts, _blocking(opts))
        return TcclWork(self._engine, call, outputs)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_rows: list[int], input_rows: list[int], opts: Any = None
    ) -> TcclWork:
        output_counts = arguments.split_counts(output, output_rows, self._group.size, "output")
        input_counts = arguments.split_counts(tensor, input_rows, self._group.size, "input")
        self._require_own_part(output_counts, input_counts)
        call = self._dispatcher.all_to_all(output, output_counts, tensor, input_counts, _blocking(opts))
        return TcclWork(self._engine, call, [output])

    def barrier(self, opts: Any = None) -> TcclWork:
        timeout = getattr(opts, "timeout", None)
        timeout_seconds = timeout.total_seconds() if timeout is not None and timeout > timedelta(0) else None
        return TcclWork(self._engine, self._dispatcher.barrier(timeout_seconds, _blocking(opts)), [])

    def send(self, tensors: list[Tensor], rank: int, tag: int = 0) -> TcclWork:
        tensor = arguments.one(tensors)
        self._require_peer(rank, tag)
        return TcclWork(self._engine, self._dispatcher.send(tensor, rank, tag), [tensor])

    def recv(self, tensors: list[Tensor], rank: int | None, tag: int = 0) -> TcclWork:
        tensor = arguments.one(tensors)
        self._require_peer(rank, tag)
        return TcclWork(self._engine, self._dispatcher.receive(tensor, rank, tag), [tensor])

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> TcclWork:
        return self.recv(tensors, None, tag)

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
        group, rank = self._group, self.context.rank
        self._engine.abort(group, TcclError(f"rank {rank} aborted {group}", [rank]))

    def shutdown(self) -> None:
        if self._owns_context:
            self.context.close()
        else:
            self.context.release(self._group)

    def _all(self, works: list[TcclWork]) -> TcclWork:
        """Collectives end in order, and a failure dooms those after it, so the last one stands for all."""
        if not works:
            raise ValueError("a coalesced collective needs at least one tensor")
        return TcclWork(self._engine, works[-1].call, [tensor for work in works for tensor in work.result()])

    def _require_peer(self, rank: int | None, tag: int) -> None:
        group = self._group
        if group.size == 1 or (rank is not None and arguments.rank_in(group.size, rank, "peer") == group.rank):
            raise ValueError(f"rank {self.context.rank} cannot send to or receive from itself; copy the tensor instead")
        if not -(2**31) <= tag < 2**31:
            raise ValueError(f"the tag must fit in 32 bits, but is {tag}")

    def _require_own_part(self, output_counts: list[int], input_counts: list[int]) -> None:
        rank = self._group.rank
        arguments.require_count(output_counts[rank], input_counts[rank], "the part that all_to_all gets from this rank")

    def _root(self, opts: Any) -> int:
        return arguments.rank_in(self._group.size, getattr(opts, "rootRank", opts or 0), "root")

    def _list_at_root(self, lists: list[list[Tensor]], tensor: Tensor, root: int, what: str) -> list[Tensor]:
        if self._group.rank != root:
            return []
        for count in arguments.counts_of(lists[0] if lists else [], self._group.size, what):
            arguments.require_count(count, tensor.numel(), f"each tensor in {what}")
        return lists[0]


def _blocking(opts: Any) -> bool:
    return not getattr(opts, "asyncOp", True)
