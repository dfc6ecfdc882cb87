"""Runs an island's part of a collective on its native library."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

import torch

from uniorch.tccl.adapter import CollectiveAdapter, Communicator, Membership
from uniorch.tccl.algorithms.buffers import Buffer, side_stream, synchronize, tensor_of
from uniorch.tccl.algorithms.chunks import Chunk
from uniorch.tccl.algorithms.reduction import Reducer, average
from uniorch.tccl.engine.barrier import barrier
from uniorch.tccl.engine.call import Call, Steps
from uniorch.tccl.engine.group import Group
from uniorch.tccl.engine.native_thread import NativeThread
from uniorch.tccl.errors import TcclError

# Types that hold every value of another, so that reducing in them and converting back gives the right answer.
WIDER_TYPES = {
    "bfloat16": ("float32",),
    "float16": ("float32",),
    "int8": ("int32", "int64"),
    "uint8": ("int32", "int64"),
    "int16": ("int32", "int64"),
    "int32": ("int64",),
}
CONVERTED_BYTES = 8 << 20
BLAME_GRACE_SECONDS = 1.0


class NativeIsland:
    """This rank's island within one group. The communicator is made at its first use."""

    def __init__(self, group: Group, adapter: CollectiveAdapter, membership: Membership, thread: NativeThread) -> None:
        self.adapter = adapter
        self._group = group
        self._membership = membership
        self._thread = thread
        self._device = torch.device(adapter.device())
        self._communicator: Communicator | None = None
        self._chunks = self._lanes = self._next_sequence = 0
        self._both_phases = False

    def reduces(self, reducer: Reducer) -> bool:
        return self._working_type(reducer) is not None

    def covers(self, collective: str, reducer: Reducer | None = None) -> bool:
        """Whether the library can do the whole collective alone."""
        alone = len(self._group.islands) == 1
        return alone and collective in self.adapter.collectives and (reducer is None or self.reduces(reducer))

    def schedule(self, chunks: int, lanes: int, both_phases: bool) -> None:
        """Lanes reach the library in any order, so each of their calls gets a sequence number, alike on all members."""
        self._chunks, self._lanes, self._next_sequence = chunks, lanes, 0
        self._both_phases = both_phases

    def reduce_chunk(self, call: Call, reducer: Reducer, chunk: Chunk, owner: int, out: memoryview) -> Steps:
        def job(library: Communicator) -> None:
            work = self._widened(reducer, chunk.transfer.source.part(chunk.start, chunk.stop), copy=True)
            library.reduce(work, self._group.island.index(owner), _native_op(reducer))
            if owner == self._group.rank:
                tensor_of(out, reducer.dtype).copy_(work)

        broadcasts_before = max(0, chunk.turn - self._lanes + 1) if self._both_phases else 0
        return self._run(call, job, chunk.turn + broadcasts_before)

    def broadcast_chunk(self, call: Call, chunk: Chunk, owner: int) -> Steps:
        def job(library: Communicator) -> None:
            self._broadcast(library, chunk.transfer.target.part(chunk.start, chunk.stop), owner)

        reductions_before = min(chunk.turn + self._lanes, self._chunks) if self._both_phases else 0
        return self._run(call, job, chunk.turn + reductions_before)

    def all_reduce(self, call: Call, reducer: Reducer, data: Buffer) -> Steps:
        def job(library: Communicator) -> None:
            whole = _flat(data)
            # All members must make the same calls, so where this rank's tensor lies has no say in the cut.
            as_it_is = self._working_type(reducer) == reducer.dtype
            for part in [whole] if as_it_is else whole.split(CONVERTED_BYTES):
                work = self._widened(reducer, part, copy=False)
                library.all_reduce(work, _native_op(reducer))
                self._conclude(reducer, work, part)

        return self._run_after_barrier(call, job)

    def reduce(self, call: Call, reducer: Reducer, source: Buffer, target: Buffer, root: int) -> Steps:
        def job(library: Communicator) -> None:
            for part, out in zip(
                _flat(source).split(CONVERTED_BYTES), _flat(target).split(CONVERTED_BYTES), strict=True
            ):
                work = self._widened(reducer, part, copy=root != self._group.rank)
                library.reduce(work, root, _native_op(reducer))
                if root == self._group.rank:
                    self._conclude(reducer, work, out)

        return self._run_after_barrier(call, job)

    def broadcast(self, call: Call, data: Buffer, root: int) -> Steps:
        return self._run_after_barrier(call, lambda library: self._broadcast(library, _flat(data), root))

    def all_gather(self, call: Call, whole: Buffer | None, parts: Sequence[Buffer], source: Buffer) -> Steps:
        def job(library: Communicator) -> None:
            direct = whole is not None and whole.tensor.device == self._device
            output = _flat(whole) if whole is not None and direct else self._empty(parts)
            library.all_gather(output, _flat(source).to(self._device, copy=True))
            if not direct:
                _distribute(output, parts)

        return self._run_after_barrier(call, job)

    def reduce_scatter(
        self, call: Call, reducer: Reducer, target: Buffer, whole: Buffer | None, parts: Sequence[Buffer]
    ) -> Steps:
        def job(library: Communicator) -> None:
            work = self._widened(reducer, self._joined(parts) if whole is None else _flat(whole), copy=False)
            output = work.new_empty(len(work) // len(parts))
            library.reduce_scatter(output, work, _native_op(reducer))
            self._conclude(reducer, output, _flat(target))

        return self._run_after_barrier(call, job)

    def all_to_all(self, call: Call, targets: Sequence[Buffer], sources: Sequence[Buffer]) -> Steps:
        def job(library: Communicator) -> None:
            output = self._empty(targets)
            output_counts, counts = ([part.size_bytes for part in parts] for parts in (targets, sources))
            library.all_to_all(output, output_counts, self._joined(sources), counts)
            _distribute(output, targets)

        return self._run_after_barrier(call, job)

    def close(self) -> None:
        def job() -> None:
            communicator, self._communicator = self._communicator, None
            if communicator is not None:
                communicator.close()

        self._thread.submit(job)

    def _run_after_barrier(self, call: Call, job: Callable[[Communicator], None]) -> Steps:
        yield from barrier(call)
        yield from self._run(call, job, self._next_sequence)

    def _run(self, call: Call, job: Callable[[Communicator], None], sequence: int) -> Steps:
        def enter() -> None:
            if self._device.type != "cpu":
                module = torch.get_device_module(self._device)
                module.set_device(self._device)
                module.set_stream(side_stream(self._device, "native"))
            if self._communicator is None:
                self._communicator = self.adapter.connect(self._membership)
            job(self._communicator)
            synchronize(self._device)

        while self._next_sequence != sequence:
            yield
        self._next_sequence += 1
        call.moved()
        future = self._thread.submit(enter)
        future.add_done_callback(lambda _: call.reactor.wake())
        try:
            while not future.done():
                yield
        finally:
            if not future.done() and not future.cancel() and self._communicator is not None:
                self._communicator.abort()
        call.moved()
        if (error := future.exception()) is not None:
            yield from self._blame(call, error)

    def _blame(self, call: Call, error: BaseException) -> Steps:
        """A library fails anonymously when a member dies. TCCL's own links get a moment to say which one it was."""
        grace = threading.Timer(BLAME_GRACE_SECONDS, call.reactor.wake)
        grace.daemon = True
        grace.start()
        while grace.is_alive():
            call.waiting_for.update(self._group.peers.values())
            yield
        rank = self._group.members[self._group.rank]
        raise TcclError(f"the {self.adapter.name} library failed on rank {rank}: {error}", [rank]) from error

    def _working_type(self, reducer: Reducer) -> torch.dtype | None:
        name = str(reducer.dtype).removeprefix("torch.")
        for candidate in (name, *WIDER_TYPES.get(name, ())):
            if self.adapter.supports(candidate, _native_op(reducer)):
                return getattr(torch, candidate)
        return None

    def _widened(self, reducer: Reducer, raw: torch.Tensor, copy: bool) -> torch.Tensor:
        return raw.view(reducer.dtype).to(self._device, self._working_type(reducer), copy=copy)

    def _conclude(self, reducer: Reducer, work: torch.Tensor, raw: torch.Tensor) -> None:
        if reducer.op == "avg":
            average(work, self._group.size)
        if work.data_ptr() != raw.data_ptr():
            raw.view(reducer.dtype).copy_(work)

    def _broadcast(self, library: Communicator, raw: torch.Tensor, root: int) -> None:
        work = raw.to(self._device)
        library.broadcast(work, self._group.island.index(root))
        if work is not raw and root != self._group.rank:
            raw.copy_(work)

    def _empty(self, parts: Sequence[Buffer]) -> torch.Tensor:
        return torch.empty(sum(part.size_bytes for part in parts), dtype=torch.int8, device=self._device)

    def _joined(self, parts: Sequence[Buffer]) -> torch.Tensor:
        return torch.cat([_flat(part).to(self._device) for part in parts])


def _native_op(reducer: Reducer) -> str:
    return "sum" if reducer.op in ("avg", "premul_sum") else reducer.op


def _flat(buffer: Buffer) -> torch.Tensor:
    return buffer.part(0, buffer.size_bytes)


def _distribute(joined: torch.Tensor, parts: Sequence[Buffer]) -> None:
    for part, piece in zip(parts, joined.split([part.size_bytes for part in parts]), strict=True):
        _flat(part).copy_(piece)
