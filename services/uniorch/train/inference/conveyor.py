"""Carries micro-batches through a replica's stages, and their results back to its leader.

The leader is the first stage's tensor rank 0. It tells every other rank of the replica each *order*: what the next
micro-batch holds. Hidden states go from stage to stage as in training, and no rank waits for a send.
"""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist

from uniorch.core.data_plane.transfers import wire_precision
from uniorch.device.dtypes import DTYPES
from uniorch.train.data.batch import Microbatch
from uniorch.train.parallel.interruption import advance
from uniorch.train.parallel.rank_layout import RankLayout
from uniorch.train.parallel.stage_module import StageModule

# Gives what the stage before has made of a micro-batch, or None on the first stage.
Receive = Callable[[Microbatch], torch.Tensor | None]


class Passes(Protocol):
    def run(self, order: Any, receive: Receive) -> Any:
        """Returns the result on the last stage, and on any other the message for the next."""


class Conveyor:
    """Making one is collective among the replica's ranks. ``on_pass`` is called before each."""

    def __init__(self, layout: RankLayout, stage: StageModule, on_pass: Callable[[], None]) -> None:
        self._layout, self._stage, self._on_pass = layout, stage, on_pass
        ranks = layout.plan.ranks
        self._sources = [ranks[each.devices[0]] for each in layout.replica.stages]
        self._followers = [ranks[device] for device in layout.replica.devices[1:]]
        self._orders, self._results = layout.replica_group("orders"), layout.replica_group("results")
        self._wire_dtype = DTYPES[wire_precision(each.precision for each in layout.replica.stages)]
        self._sends: deque[Any] = deque()
        self._own_results: deque[Any] = deque()
        self.leads = layout.rank == self._sources[0]

    def agreed(self, claim: bool) -> bool:
        """Collective among the replica's ranks: whether it is true on all of them."""
        flag = torch.tensor([claim], dtype=torch.int32)
        if self._orders:
            dist.all_reduce(flag, dist.ReduceOp.MIN, self._orders)
        return bool(flag)

    def send(self, passes: Passes, order: Any) -> None:
        """On the leader. Returns when its own stage is done with the order."""
        self._post(order, self._followers, self._orders)
        self._work(passes, order)

    def result(self) -> Any:
        """On the leader: that of the oldest order whose result it has not had."""
        return self._own_results.popleft() if self._stage.last else self._fetch(self._sources[-1], self._results)

    def dismiss(self) -> None:
        """On the leader, once it has all results."""
        self._post(None, self._followers, self._orders)
        self._drain()

    def follow(self, passes: Passes) -> None:
        """On the other ranks, until they are dismissed."""
        while (order := self._fetch(self._sources[0], self._orders)) is not None:
            self._work(passes, order)
        self._drain()

    def _work(self, passes: Passes, order: Any) -> None:
        layout = self._layout
        self._on_pass()
        advance()
        output = passes.run(order, self._receive)
        if layout.tensor_rank:
            return
        if not self._stage.last:
            message = output.to(self._wire_dtype).contiguous()
            self._keep(dist.isend(message, self._sources[layout.position + 1], layout.pipeline_group))
        elif self.leads:
            self._own_results.append(output)
        else:
            self._post(output, self._sources[:1], self._results)

    def _receive(self, batch: Microbatch) -> torch.Tensor | None:
        layout, cut = self._layout, self._stage.cut
        if cut is None or cut.first:
            return None
        elements = cut.message_elements(*batch.input_ids.shape, outgoing=False)
        message = torch.empty(elements, dtype=self._wire_dtype, device=layout.device)
        if layout.tensor_rank == 0:
            dist.recv(message, self._sources[layout.position - 1], layout.pipeline_group)
        if layout.tensor_group:
            dist.broadcast(message, layout.tensor_source_rank, layout.tensor_group)
        return message.to(layout.dtype)

    def _post(self, value: Any, ranks: list[int], group: Any) -> None:
        """Torch's ``send_object_list`` would wait for a receiver that is still computing."""
        if not ranks:
            return
        payload = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        for rank in ranks:
            self._keep(dist.isend(torch.tensor([len(payload)]), rank, group))
            self._keep(dist.isend(payload, rank, group))

    def _fetch(self, rank: int, group: Any) -> Any:
        dist.recv(size := torch.zeros(1, dtype=torch.int64), rank, group)
        dist.recv(payload := torch.empty(int(size), dtype=torch.uint8), rank, group)
        return pickle.loads(payload.numpy().tobytes())

    def _keep(self, send: Any) -> None:
        self._sends.append(send)
        while self._sends and self._sends[0].is_completed():
            self._sends.popleft().wait()

    def _drain(self) -> None:
        while self._sends:
            self._sends.popleft().wait()
