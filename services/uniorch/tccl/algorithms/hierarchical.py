"""Takes chunks through three phases: reduce inside each island, cross the bridge once, spread inside each island.

Chunks run in several lanes at once, so the phases overlap. Each island's ranks take turns to own a chunk, and the
owners do its bridging.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

from uniorch.tccl.algorithms import ring_tree as patterns
from uniorch.tccl.algorithms.buffers import MAX_CHUNK_BYTES, Buffer, scratch
from uniorch.tccl.engine.call import Call, Steps, together
from uniorch.tccl.engine.group import MAX_LANES, Group
from uniorch.tccl.engine.peer import NOTHING
from uniorch.tccl.topology import Algorithm, choose_algorithm
from uniorch.tccl.transport import MAX_PAYLOAD_BYTES

MIN_CHUNK_BYTES = 64 << 10
MIN_LANES = 2
ALIGNMENT_BYTES = 64


class Task(NamedTuple):
    """A whole tensor to take from ``source`` to ``target``. An all-reduce has no ``root``."""

    size_bytes: int
    source: Buffer
    target: Buffer
    root: int | None = None


class Chunk(NamedTuple):
    task: Task
    start: int
    stop: int
    turn: int
    """Its place among all the chunks of the call."""
    key: bytes
    bridge: Algorithm


def run(call: Call, tasks: Sequence[Task], process: Callable[[Call, Chunk], Steps]) -> Steps:
    group = call.group
    lanes = min(MAX_LANES, max(MIN_LANES, 2 * group.widest, len(tasks)))
    chunks = list(_cut(group, tasks, lanes))
    if group.native is not None:
        group.native.plan(call, len(chunks), lanes, both_phases=process is all_reduce)

    def lane(first: int) -> Steps:
        for chunk in chunks[first::lanes]:
            yield from process(call, chunk)

    if len(chunks) == 1:
        return process(call, chunks[0])
    return together(lane(first) for first in range(min(lanes, len(chunks))))


def all_reduce(call: Call, chunk: Chunk) -> Steps:
    group, target = call.group, chunk.task.target
    owners = _owners(group, chunk)
    owner = owners[group.island_index[group.rank]]
    total = target.blank(chunk.start, chunk.stop) if owner == group.rank else NOTHING
    total = yield from _reduce_inside(call, chunk, owner, total)
    if owner == group.rank:
        if len(owners) > 1:
            yield from patterns.all_reduce(call, chunk.key, owners, total)
        else:
            call.reducer.conclude(total, group.size)
        target.save(chunk.start, total)
    yield from _spread_inside(call, chunk, owner, total)


def reduce(call: Call, chunk: Chunk) -> Steps:
    """Leaves every source as it was."""
    group, (_, _, target, root) = call.group, chunk.task
    assert root is not None
    owners = _owners(group, chunk)
    owner = owners[group.island_index[group.rank]]
    if root == group.rank:
        out = target.blank(chunk.start, chunk.stop)
    else:
        out = scratch.take(chunk.stop - chunk.start) if owner == group.rank else NOTHING
    total = yield from _reduce_inside(call, chunk, owner, out)
    if owner == group.rank and len(owners) > 1:
        total = yield from patterns.reduce(call, chunk.key, owners, group.island_index[root], chunk.bridge, total, out)
    if root == group.rank:
        if total is not out:
            out[:] = total
        call.reducer.conclude(out, group.size)
        target.save(chunk.start, out)


def broadcast(call: Call, chunk: Chunk) -> Steps:
    """The root reads its target, and every other rank writes to its own."""
    group, (_, _, target, root) = call.group, chunk.task
    assert root is not None
    owners = _owners(group, chunk)
    owner = owners[group.island_index[group.rank]]
    data = NOTHING
    if owner == group.rank:
        data = (target.load if root == group.rank else target.blank)(chunk.start, chunk.stop)
        if len(owners) > 1:
            yield from patterns.broadcast(call, chunk.key, owners, group.island_index[root], chunk.bridge, data)
        if root != group.rank:
            target.save(chunk.start, data)
    yield from _spread_inside(call, chunk, owner, data)


def _reduce_inside(call: Call, chunk: Chunk, owner: int, out: memoryview) -> Generator[None, None, memoryview]:
    """Returns the island's total to the owner: in ``out``, or in the source if the island has one rank."""
    group = call.group
    if group.native is not None and group.native.reduces(call.reducer):
        yield from group.native.reduce_chunk(call, chunk, owner, out)
        return out
    total = chunk.task.source.load(chunk.start, chunk.stop)
    if owner != group.rank:
        yield from call.send(owner, chunk.key, total)
        return NOTHING
    for other in group.island:
        if other != owner:
            yield from call.accumulate(other, chunk.key, total, out)
            total = out
    return total


def _spread_inside(call: Call, chunk: Chunk, owner: int, data: memoryview) -> Steps:
    group, target = call.group, chunk.task.target
    if group.native is not None:
        yield from group.native.spread_chunk(call, chunk, owner)
    elif owner == group.rank:
        for other in group.island:
            if other != owner:
                yield from call.send(other, chunk.key, data)
    else:
        data = target.blank(chunk.start, chunk.stop)
        yield from call.receive(owner, chunk.key, data)
        target.save(chunk.start, data)


def _owners(group: Group, chunk: Chunk) -> list[int]:
    """One rank of each island, in ring order. A root owns all of its island's chunks."""
    owners = [island[chunk.turn % len(island)] for island in group.islands]
    if chunk.task.root is not None:
        owners[group.island_index[chunk.task.root]] = chunk.task.root
    return owners


def _cut(group: Group, tasks: Sequence[Task], lanes: int) -> Iterator[Chunk]:
    """Interleaves the tasks' chunks, so that all roots are busy at once."""
    islands = len(group.islands)
    if group.has_library:
        chunk_bytes = MAX_CHUNK_BYTES
    elif tasks[0].root is None:
        chunk_bytes = min(MAX_CHUNK_BYTES, MAX_PAYLOAD_BYTES * islands)  # The ring cuts it into a piece per island.
    else:
        chunk_bytes = MAX_PAYLOAD_BYTES
    longest_bytes = max(task.size_bytes for task in tasks)
    if tasks[0].root is None:
        share_bytes = -(-longest_bytes // (group.widest * ALIGNMENT_BYTES)) * ALIGNMENT_BYTES
        chunk_bytes = min(chunk_bytes, max(MIN_CHUNK_BYTES, share_bytes))
    bridge = choose_algorithm(longest_bytes, islands)
    turn = 0
    for start in range(0, longest_bytes, chunk_bytes):
        for task in tasks:
            if start < task.size_bytes:
                yield Chunk(
                    task, start, min(start + chunk_bytes, task.size_bytes), turn, group.keys[turn % lanes], bridge
                )
                turn += 1
