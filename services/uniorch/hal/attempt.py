"""This node's workers of one attempt at a job: starts them under torchrun and collects what they report."""

from __future__ import annotations

import asyncio
import itertools
import json
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from uniorch.core.host.network import listen
from uniorch.core.status import Exited, LogLine, Worker
from uniorch.core.worker_protocol import (
    ASSIGNMENT,
    Assignment,
    Directive,
    Failure,
    Heartbeat,
    Hello,
    Message,
    Saved,
    StepReport,
    Training,
)
from uniorch.hal.orders import Order
from uniorch.hal.overlays import listen_in, worker_environment
from uniorch.hal.processes import ProcessTree
from uniorch.hal.torchrun import torchrun_command
from uniorch.rpc.tasks import Signal

Event = Worker | Training | StepReport | Saved | LogLine | Failure | Exited

MAX_KEPT_EVENTS = 20_000
# A job that prints faster than the head stores is held up at this backlog. While the head is away, it never is.
MAX_UNREAD_EVENTS = 10_000
MAX_BATCH_EVENTS = 200
# Events wait this long for company, so that a fast job does not keep the services busy.
BATCH_SECONDS = 0.05


class Attempt:
    """This node's part of one attempt at a job.

    ``heard`` holds when each rank last spoke. An attempt is ``settled`` once the head has taken note of its end.
    """

    def __init__(self, order: Order, node: str, throttles: Mapping[str, float]) -> None:
        self.order, self._node = order, node
        self.rendezvous_port = 0
        self.heard: dict[int, float] = {}
        self.ended = asyncio.Event()
        self.settled = False
        self._events: deque[Event] = deque(maxlen=MAX_KEPT_EVENTS)
        self._count = 0
        self._added, self._taken = Signal(), Signal()
        self._readers: dict[object, int] = {}
        self._own_ranks = {rank: device for rank, device in enumerate(order.devices) if device.node == node}
        by_rank = {rank: throttles.get(device.id, 1.0) for rank, device in self._own_ranks.items()}
        self.tree = ProcessTree(by_rank, self._on_message, lambda text: self._add(LogLine(node, text)), self._room)

    async def start(
        self,
        pythons: Mapping[str, str],
        environments: Mapping[str, Mapping[str, str]],
        cores: Mapping[str, Sequence[int]],
        locks: Sequence[int],
        namespace: str | None,
        work_folder: Path,
        archive: Path | None,
    ) -> None:
        """``pythons``, ``environments`` and ``cores`` are by device. The last two are for a script."""
        order, training = self.order, isinstance(self.order.work, Assignment)
        nodes = list(dict.fromkeys(device.node for device in order.devices))
        folder = self.tree.folder if training else work_folder
        ranks = [
            {
                **order.rank(d, pythons[d.id], environments[d.id], folder),
                "cores": cores.get(d.id),
                "announce": not training and self.tree.socket,
            }
            for d in self._own_ranks.values()
        ]
        (self.tree.folder / "ranks.json").write_text(json.dumps(ranks))
        with ExitStack() as stack:
            settings: dict[str, Any] = {"namespace": namespace, "account": order.account()}
            if isinstance(order.work, Assignment):
                (folder / "assignment.json").write_bytes(ASSIGNMENT.dump_json(order.work))
            else:
                archive_fd = stack.enter_context(archive.open("rb")).fileno() if archive else None
                settings |= {"work_folder": str(folder), "archive_fd": archive_fd}
                self._add(LogLine(self._node, f"working folder: {folder}", from_agent=True))
            store = None
            if self._node == nodes[0]:
                store = stack.enter_context(listen_in(namespace, order.address) if namespace else listen(order.address))
            self.rendezvous_port = store.getsockname()[1] if store else order.port
            command = torchrun_command(
                "uniorch.hal.rank",
                len(ranks),
                order.address,
                self.rendezvous_port,
                store,
                self.tree.folder,
                nodes=len(nodes),
                node_rank=nodes.index(self._node),
                python=next(iter(pythons.values())),
            )
            await self.tree.start(
                [*command, str(self.tree.folder / "ranks.json")],
                {"OMP_NUM_THREADS": "1", **(worker_environment(order.own_address) if namespace else {})},
                locks=locks,
                pass_fds=[store.fileno()] if store else [],
                job_id=order.job_id,
                output=order.output if store and training else "",
                **settings,
            )
        self._waiter = asyncio.ensure_future(self._wait())

    def direct(self, directive: Directive) -> None:
        if isinstance(self.order.work, Assignment):
            self.tree.direct(directive)
        elif directive.stop:
            self.tree.warn()

    async def watch(self, after_sequence: int) -> AsyncIterator[tuple[list[Event], int]]:
        """Batches of events with the sequence number of the last. A reader that comes late misses the oldest."""
        reader = object()
        try:
            while after_sequence < self._count or not self.ended.is_set():
                self._readers[reader] = after_sequence
                self._taken.notify()
                if after_sequence >= self._count:
                    await self._added.wait()
                    await asyncio.sleep(BATCH_SECONDS)
                dropped = self._count - len(self._events)
                skip = max(0, after_sequence - dropped)
                batch = list(itertools.islice(self._events, skip, skip + MAX_BATCH_EVENTS))
                after_sequence = dropped + skip + len(batch)
                yield batch, after_sequence
        finally:
            self._readers.pop(reader, None)
            self._taken.notify()

    async def _room(self) -> None:
        while self._count - max(self._readers.values(), default=self._count) > MAX_UNREAD_EVENTS:
            await self._taken.wait()

    async def _wait(self) -> None:
        self._add(Exited(await self.tree.wait()))
        self.ended.set()

    def _add(self, event: Event) -> None:
        self._events.append(event)
        self._count += 1
        self._added.notify()

    def _on_message(self, message: Message) -> None:
        if isinstance(message, Heartbeat):
            self.heard = dict.fromkeys(self.heard, time.monotonic())
        elif isinstance(message, Hello) and message.rank in self._own_ranks:
            self.heard[message.rank] = time.monotonic()
            self._add(Worker(message.rank, self._own_ranks[message.rank].id, self._node, message.pid))
        elif isinstance(message, Training | StepReport | Saved | Failure):
            self._add(message)
