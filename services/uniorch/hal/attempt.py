"""This node's part of one attempt at a job: the events that the head follows, and a script's run under torchrun."""

from __future__ import annotations

import asyncio
import itertools
import json
import socket
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from uniorch.core.host.network import listen
from uniorch.core.status import Exited, LogLine, Worker
from uniorch.core.worker_protocol import (
    Directive,
    Failure,
    Hello,
    InferenceReport,
    Message,
    Report,
    Saved,
    StandbyReady,
    StepReport,
    WorkerEnded,
)
from uniorch.hal.leftovers import MARK_VARIABLE
from uniorch.hal.orders import Order
from uniorch.hal.overlays import listen_in, worker_environment
from uniorch.hal.processes import ProcessTree
from uniorch.hal.torchrun import torchrun_command
from uniorch.rpc.tasks import Signal, spawn

Event = Worker | Report | StandbyReady | LogLine | WorkerEnded | Exited

MAX_KEPT_EVENTS, MAX_KEPT_CHARACTERS = 20_000, 16 << 20
# The events that say who runs, and how far, outlive the steps and lines around them: a new head adopts by them.
MAX_MILESTONES = 1000
# A job that prints faster than the head stores is held up at this backlog. While the head is away, it never is.
MAX_UNREAD_EVENTS, MAX_UNREAD_CHARACTERS = 10_000, 8 << 20
MAX_BATCH_EVENTS = 200
MAX_FAILURE_CHARACTERS = 4000
# Steps and lines wait this long for company, so that a fast job does not keep the services busy. Nothing else waits.
BATCH_SECONDS = 0.05


def as_reported(failure: Failure, device: str) -> Failure:
    """A job's own processes can say anything, but name no other device, and find no fault with one."""
    return replace(failure, message=failure.message[:MAX_FAILURE_CHARACTERS], device=device, device_fault=False)


class Attempt(ABC):
    """An attempt is ``settled`` once the head has taken note of its end."""

    def __init__(self, order: Order, node: str) -> None:
        self.order, self.node = order, node
        self.rendezvous_port = 0
        self.ended = asyncio.Event()
        self.settled = False
        self._events: deque[Event | None] = deque()
        # For each of them, the characters of all lines up to it.
        self._characters: deque[int] = deque()
        self._milestones: deque[tuple[int, Event]] = deque(maxlen=MAX_MILESTONES)
        self._count = self._last_urgent = 0
        self._added, self._hurried, self._taken = Signal(), Signal(), Signal()
        self._readers: dict[object, int] = {}

    @abstractmethod
    def direct(self, directive: Directive) -> None:
        """Passes the head's directive on."""

    @abstractmethod
    def stop(self, *, abandon: bool = False) -> None:
        """Ends its processes. ``abandon`` does so as the agent's death would."""

    def add(self, event: Event) -> None:
        self._events.append(event)
        total = (self._characters[-1] if self._characters else 0) + (
            len(event.text) if isinstance(event, LogLine) else 0
        )
        self._characters.append(total)
        while len(self._events) > MAX_KEPT_EVENTS or total - self._characters[0] > MAX_KEPT_CHARACTERS:
            self._events.popleft()
            self._characters.popleft()
        self._count += 1
        self._added.notify()
        if not isinstance(event, StepReport | LogLine):
            self._last_urgent = self._count
            self._hurried.notify()
        if not isinstance(event, StepReport | InferenceReport | LogLine | Saved | Exited):
            self._milestones.append((self._count, event))

    def say(self, text: str, *, from_agent: bool = True) -> None:
        self.add(LogLine(self.node, text, from_agent))

    def end(self, last: Exited | None) -> None:
        if last:
            self.add(last)
        self.ended.set()
        self._added.notify()

    def reopen(self) -> None:
        """Takes its end back. A blank keeps the later events' numbers."""
        if self.ended.is_set():
            self._events[-1] = None
            self.ended.clear()

    async def watch(self, after_sequence: int) -> AsyncIterator[tuple[list[Event | None], int]]:
        """Batches of events with the sequence number of the last. A reader that comes late misses old steps."""
        reader = object()
        try:
            while after_sequence < self._count or not self.ended.is_set():
                self._readers[reader] = after_sequence
                self._taken.notify()
                if after_sequence >= self._count:
                    await self._added.wait()
                    if self._last_urgent <= after_sequence:
                        await self._hurried.wait(BATCH_SECONDS)
                    continue
                dropped = self._count - len(self._events)
                if missed := next((each for each in self._milestones if after_sequence < each[0] <= dropped), None):
                    after_sequence, event = missed
                    yield [event], after_sequence
                    continue
                skip = max(0, after_sequence - dropped)
                batch = list(itertools.islice(self._events, skip, skip + MAX_BATCH_EVENTS))
                after_sequence = dropped + skip + len(batch)
                yield batch, after_sequence
        finally:
            self._readers.pop(reader, None)
            self._taken.notify()

    async def room(self) -> None:
        """Returns when more of the job's output may be read."""
        while (unread := min(len(self._events), self._count - max(self._readers.values(), default=self._count))) > 0:
            if (
                unread <= MAX_UNREAD_EVENTS
                and self._characters[-1] - self._characters[-unread] <= MAX_UNREAD_CHARACTERS
            ):
                return
            await self._taken.wait()

    def _listen(self) -> socket.socket:
        """The listener of the ranks' store, on the job's own address only."""
        order = self.order
        return listen_in(order.namespace, order.address) if order.namespace else listen(order.address)


class ScriptAttempt(Attempt):
    """A user's script, with all of this node's ranks under one torchrun."""

    def __init__(self, order: Order, node: str, throttles: Mapping[str, float], mark: str) -> None:
        super().__init__(order, node)
        self._mark = mark
        self._own_ranks = {rank: device for rank, device in enumerate(order.devices) if device.node == node}
        by_rank = {rank: throttles.get(device.id, 1.0) for rank, device in self._own_ranks.items()}
        self.tree = ProcessTree(by_rank, self._on_message, lambda text: self.say(text, from_agent=False), self.room)

    async def start(
        self,
        pythons: Mapping[str, str],
        environments: Mapping[str, Mapping[str, str]],
        cores: Mapping[str, Sequence[int]],
        locks: Sequence[int],
        work_folder: Path,
        archive: Path | None,
    ) -> None:
        """``pythons``, ``environments`` and ``cores`` are by device."""
        order = self.order
        nodes = list(dict.fromkeys(device.node for device in order.devices))
        ranks = [
            {
                **order.rank(d, pythons[d.id], environments[d.id], work_folder),
                "cores": cores.get(d.id),
                "announce": self.tree.socket,
            }
            for d in self._own_ranks.values()
        ]
        (self.tree.folder / "ranks.json").write_text(json.dumps(ranks))
        self.say(f"working folder: {work_folder}")
        with ExitStack() as stack:
            store = stack.enter_context(self._listen()) if self.node == nodes[0] else None
            self.rendezvous_port = store.getsockname()[1] if store else order.port
            command = torchrun_command(
                "uniorch.hal.rank",
                len(ranks),
                order.address,
                self.rendezvous_port,
                store,
                self.tree.folder,
                nodes=len(nodes),
                node_rank=nodes.index(self.node),
                python=next(iter(pythons.values())),
            )
            await self.tree.start(
                [*command, str(self.tree.folder / "ranks.json")],
                {
                    "OMP_NUM_THREADS": "1",
                    MARK_VARIABLE: self._mark,
                    **(worker_environment(order.own_address) if order.namespace else {}),
                },
                locks=locks,
                pass_fds=[store.fileno()] if store else [],
                account=order.account(),
                namespace=order.namespace,
                work_folder=str(work_folder),
                archive_fd=stack.enter_context(archive.open("rb")).fileno() if archive else None,
            )
        self._waiter = spawn(self._wait())

    def fail(self, failure: Failure) -> None:
        """In place of its start."""
        self.tree.discard()
        self.add(failure)
        self.end(Exited(1))

    def direct(self, directive: Directive) -> None:
        if directive.stop:
            self.tree.warn()

    def stop(self, *, abandon: bool = False) -> None:
        self.tree.stop()

    async def _wait(self) -> None:
        self.end(Exited(await self.tree.wait()))

    def _on_message(self, message: Message) -> None:
        if isinstance(message, Hello) and message.rank in self._own_ranks:
            self.add(Worker(message.rank, self._own_ranks[message.rank].id, self.node, message.pid))
        elif isinstance(message, Failure):
            device = next((self._own_ranks[rank].id for rank in message.blamed if rank in self._own_ranks), "")
            self.add(as_reported(replace(message, blamed=()), device))
