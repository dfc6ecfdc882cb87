"""Mirrors: each step an owner sends its summed gradients to the rank that keeps a copy of its state.

That is a third of the bytes of AdamW's state, and they are known before the commit.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from uniorch.core.data_plane.mirrors import sends_during_backward
from uniorch.train.parallel.buckets import Piece
from uniorch.train.parallel.data_parallel import DistributedParameters
from uniorch.train.parallel.host_group import host_group, to_first_rank
from uniorch.train.parallel.interruption import advance
from uniorch.train.parallel.local_bucket import LocalBucket, MirroredPart
from uniorch.train.parallel.rank_layout import RankLayout
from uniorch.train.parallel.zero_optimizer import Parameters, Part, ZeroOptimizer
from uniorch.train.private_api import new_group_of_members
from uniorch.train.recovery.buffers import CommittedBuffers


class _Outline(NamedTuple):
    """An owned part, as its mirror is told of it."""

    pieces: list[Piece]
    elements: int


class _Peer(NamedTuple):
    """The other end of an owner's way to its mirror. If it is ``early``, sums travel behind the backward pass."""

    rank: int
    group: Any
    early: bool


class Mirrors:
    """This rank as an owner and as a mirror. ``buckets`` are the parts that it keeps for others.

    A sum travels on as soon as it is complete. But a library's message occupies the device until the other end has made
    its call, so between such ranks all travel after the passes.
    """

    def __init__(
        self, layout: RankLayout, mirrors: Sequence[int], weights: Parameters, buffers: CommittedBuffers
    ) -> None:
        self.shapes = weights.shapes
        self.buckets: list[MirroredPart] = []
        self._rank, self._weights, self._buffers = layout.rank, weights, buffers
        self._filled = not mirrors
        self._owners = {rank: _peer(layout, rank) for rank, mirror in enumerate(mirrors) if mirror == layout.rank}
        self._mirror = (
            self._owners.get(mirrors[layout.rank]) or _peer(layout, mirrors[layout.rank]) if mirrors else None
        )
        # These two leave out twinned buckets, whose sums both ranks get anyway.
        self._leaving: list[Part] = []
        self._arriving: list[tuple[_Peer, MirroredPart]] = []
        self._twinned: list[LocalBucket] = []
        self._kept_for: list[_Peer] = []
        if self._mirror:
            self._connect(layout, self._mirror)
        self._receiving: list[Any] = []
        self._sending: _Outbox | None = None

    def fill(self, own: ZeroOptimizer, mirrored: ZeroOptimizer) -> None:
        """Collective. Copies the whole state once. Moments that no step has touched are zeros already."""
        count = None if any(own.updates.values()) else 1
        works: list[Any] = []
        if mirror := self._mirror:
            states = dict(zip(self._weights.buckets, own.flat_state, strict=True))
            for part in [*(part for part in self._twinned if part.own_pieces), *self._leaving]:
                works += [dist.isend(each, mirror.rank, mirror.group) for each in states[part][:count]]
        for owner, tensors in zip(self._kept_for, mirrored.flat_state, strict=True):
            works += [dist.irecv(each, owner.rank, owner.group) for each in tensors[:count]]
        for work in works + self._pass_buffers():
            work.wait()
            advance()
        self._filled = True

    def begin_step(self) -> None:
        assert self._filled
        self._sending = _Outbox(self._mirror, self._leaving) if self._mirror else None
        self._receiving = [_receive(owner, part) for owner, part in self._arriving if owner.early]

    def finish_step(self) -> None:
        """After the own sums. Afterwards those have arrived at the mirror, and this rank has all that it mirrors."""
        sending = self._sending.finish() if self._sending else []
        self._receiving += [_receive(owner, part) for owner, part in self._arriving if not owner.early]
        for work in self._receiving + sending + self._pass_buffers():
            work.wait()

    def renew_twinned(self) -> None:
        """After the update of the mirrored parts."""
        for bucket in self._twinned:
            bucket.renew_from_masters()

    def _connect(self, layout: RankLayout, mirror: _Peer) -> None:
        """Collective. Each owner tells its mirror what it will send."""
        if isinstance(weights := self._weights, DistributedParameters):
            weights.on_reduce = self._on_reduce if mirror.early else None
            self._twinned = [bucket for bucket in weights.buckets if bucket.twinned]
        for bucket in self._twinned:
            if (part := bucket.hold_twin_part()).own_pieces:
                self._keep(mirror, part)
        self._leaving = [own for own in self._weights.buckets if own.own_pieces and own not in self._twinned]
        told = to_first_rank((mirror.rank, [_Outline(own.own_pieces, len(own.master)) for own in self._leaving]))
        by_mirror: list[dict[int, list[_Outline]]] = [{} for _ in told]
        for rank, (to, outlines) in enumerate(told):
            by_mirror[to][rank] = outlines
        heard: list[Any] = [None]
        dist.scatter_object_list(heard, by_mirror or None, 0, host_group())
        for rank, outlines in heard[0].items():
            for pieces, elements in outlines:
                part = MirroredPart(pieces, *(torch.zeros(elements, device=layout.device) for _ in range(2)))
                self._keep(self._owners[rank], part)
                self._arriving.append((self._owners[rank], part))

    def _keep(self, owner: _Peer, part: MirroredPart) -> None:
        self.buckets.append(part)
        self._kept_for.append(owner)

    def _on_reduce(self, bucket: LocalBucket, work: Any) -> None:
        if self._sending:
            self._sending.send_after(bucket, work)

    def _pass_buffers(self) -> list[Any]:
        """From rank 0 to its mirror."""
        if not len(flat := self._buffers.pending.flat):
            return []
        if self._rank:
            return [dist.irecv(flat, 0, self._owners[0].group)]
        self._buffers.take()
        return [dist.isend(flat, self._mirror.rank, self._mirror.group)] if self._mirror else []


class _Outbox:
    """One step's sends. They keep the order of ``parts``, whichever sum ends first and on whichever thread."""

    def __init__(self, mirror: _Peer, parts: Sequence[Part]) -> None:
        self._mirror = mirror
        self._unsent = deque(parts)
        self._summed: dict[Part, Any] = {}
        self._works: list[Any] = []
        self._error: Exception | None = None
        self._lock = threading.Lock()

    def send_after(self, part: Part, work: Any) -> None:
        with self._lock:
            if part not in self._unsent:
                return
        if work is None:
            self._on_sum(part, None)
        else:
            work.get_future().add_done_callback(lambda _: self._on_sum(part, work))

    def finish(self) -> list[Any]:
        """Once all sums are complete. Returns every send's work."""
        with self._lock:
            if self._error:
                raise self._error
            while self._unsent:
                self._send(self._unsent.popleft())
            return self._works

    def _on_sum(self, part: Part, work: Any) -> None:
        with self._lock:
            self._summed[part] = work
            try:
                while not self._error and self._unsent and self._unsent[0] in self._summed:
                    if (summing := self._summed[self._unsent[0]]) is not None:
                        summing.wait()  # It has ended, or is queued on the device, where only the stream waits.
                    self._send(self._unsent.popleft())
            except Exception as error:
                self._error = error

    def _send(self, part: Part) -> None:
        self._works.append(dist.isend(part.own_gradients, self._mirror.rank, self._mirror.group))


def _peer(layout: RankLayout, rank: int) -> _Peer:
    plan = layout.plan
    early = sends_during_backward(plan.devices[layout.rank], plan.devices[rank], plan.sharding)
    group = new_group_of_members("mirror", sorted([layout.rank, rank]))
    return _Peer(rank, group, early)


def _receive(owner: _Peer, part: MirroredPart) -> Any:
    return dist.irecv(part.own_gradients, owner.rank, owner.group)
