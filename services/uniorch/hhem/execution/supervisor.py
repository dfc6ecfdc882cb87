"""The supervisor of one attempt's workers: starts or adopts them, follows them, and finds out why they ended."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Coroutine, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from uniorch.core.errors import UnavailableError, UniOrchError
from uniorch.core.plan import Plan
from uniorch.core.status import Exited
from uniorch.core.worker_protocol import Directive, Failure, Paused, Training, WorkerEnded
from uniorch.hhem.execution.cut import blamed_links, cut_off_nodes
from uniorch.hhem.execution.feed import Feed
from uniorch.hhem.execution.health import ANSWER_SECONDS, Health
from uniorch.hhem.execution.launcher import Crew, Launcher, nodes_of
from uniorch.hhem.execution.wiring import Outcome, Wiring, failure_of
from uniorch.hhem.state.entry import Entry
from uniorch.hhem.state.transitions import JobState
from uniorch.rpc.channels import CALL_SECONDS
from uniorch.rpc.convert import to_message
from uniorch.v1 import hal_pb2, tccl_pb2

# After a sign of failure that names no cause, the nodes get this long to report one.
REPORT_SECONDS = 3.0
# A head that lost power closed no connection, so its agents take a while to notice that there is a new one.
ADOPT_SECONDS = 45.0
# A fault that the agent has found itself is also one that its check will find, so that may come soon.
FAULT_CHECK_SECONDS = 5.0

log = logging.getLogger(__name__)


class Supervisor:
    """The head's watch over one attempt. ``note`` is told what the workers report, also after the attempt's end.

    Closing it without :meth:`stop` leaves the workers running, for the next attempt or the next head.
    """

    def __init__(
        self,
        wiring: Wiring,
        entry: Entry,
        request: hal_pb2.StartWorkersRequest,
        plan: Plan,
        crew: Crew,
        note: Callable[[object], None],
    ) -> None:
        self.crew, self.attempt = crew, request.attempt
        self._lost: set[str] = set()
        self._wiring, self._entry, self._plan, self._note = wiring, entry, plan, note
        self._reference: dict[str, Any] = {"job_id": request.job_id, "attempt": request.attempt}
        self._training = request.HasField("job")
        self.members = (*plan.devices, *crew.leavers)
        self._launcher = Launcher(wiring, entry, request, self.members)
        self._health = Health(wiring, tccl_pb2.CommunicatorRef(**self._reference), self.members)
        # The attempt fails with any of these. Leavers are among them until they have handed over.
        self._needed = {device.id: device.node for device in self.members}
        self._feeds: dict[str, Feed] = {}
        self._failures: list[Failure] = []
        self._ended: set[str] = set()
        self._failed: set[str] = set()
        self._cut: set[str] = set()
        self._losses: set[str] = set()
        self._paused = self._began = False
        self._directive = Directive()
        self._started, self._over, self._directed = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._followers: set[asyncio.Task[None]] = set()
        self._watchers: set[asyncio.Task[None]] = set()

    @property
    def nodes(self) -> list[str]:
        """Those that have or had a worker of this attempt."""
        return list(dict.fromkeys([*nodes_of((*self.members, *self.crew.standbys)), *self._feeds]))

    def begin(self, *, adopt: bool = False) -> None:
        """An attempt that an earlier head was still starting is started again, since some nodes may not have it."""
        self._spawn(self._watchers, self._supervise(adopt))

    async def outcome(self) -> Outcome:
        await self._over.wait()
        for task in self._watchers:
            task.cancel()
        cause = min(self._failures, key=lambda failure: (failure.secondary, failure.transient), default=None)
        complete = self._ended >= self._plan.ranks.keys() and not cause
        sets = map(frozenset, (self._failed, self.take_losses(), self._cut))
        return Outcome(cause, complete, self._paused and not cause, *sets)

    def take_losses(self) -> set[str]:
        """The nodes that were lost since the last call. One may be back by the next."""
        losses, self._losses = self._losses, set()
        return losses

    def direct(self, directive: Directive) -> None:
        self._directive = directive
        self._directed.set()

    def abort(self) -> None:
        self._over.set()

    def restaff(self, crew: Crew) -> None:
        """Starts and ends standbys, and kills the newly ``replaced``, while the ranks go on."""
        changed = set(crew.standbys) ^ set(self.crew.standbys)
        changed |= {device for device in (*crew.leavers, *crew.standbys) if device.id in crew.replaced}
        self.crew = crew
        for node in nodes_of(changed):
            self._lost.discard(node)
            self._spawn(self._watchers, self._start(node))

    async def stop(self, nodes: Collection[str] | None = None) -> None:
        """Ends the workers. On a node that does not answer, their keepers do that, or the agent once it is back."""
        request = hal_pb2.StopWorkersRequest(**self._reference)

        async def stop_on(node: str) -> None:
            seconds = CALL_SECONDS if self._wiring.fleet.is_up(node) else 2 * ANSWER_SECONDS
            try:
                await self._wiring.fleet.last_agent(node).StopWorkers(request, seconds)
            except UnavailableError:
                self._wiring.fleet.suspect(node)
            except UniOrchError as error:
                log.warning("job %s: %s", request.job_id, error)

        await asyncio.gather(*map(stop_on, {*(self.nodes if nodes is None else nodes)} - self._lost))
        if self._training and nodes is None:
            with suppress(UniOrchError):
                await self._wiring.peers.tccl().DeleteCommunicator(tccl_pb2.CommunicatorRef(**self._reference), 5)

    async def close(self, patience_seconds: float = 0.0) -> None:
        """The streams get that long to bring their last events."""
        try:
            if patience_seconds and self._followers:
                await asyncio.wait(self._followers, timeout=patience_seconds)
        finally:
            for task in (tasks := [*self._followers, *self._watchers]):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _spawn(self, tasks: set[asyncio.Task[None]], work: Coroutine[Any, Any, None]) -> None:
        def done(task: asyncio.Task[None]) -> None:
            tasks.discard(task)
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self._fail(failure_of(error))

        tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(done)

    async def _supervise(self, adopt: bool) -> None:
        start = not adopt or (self._training and self._entry.state is JobState.STARTING)
        if adopt:
            await self._wiring.fleet.wait_until_up(nodes_of(self.members), ADOPT_SECONDS)
        if start:
            await self._launcher.prepare()
        self._spawn(self._watchers, self._watch_nodes())
        self._spawn(self._watchers, self._send_directives())
        if self._training:
            self._spawn(self._watchers, self._watch_ranks(adopt))
        if not start:
            self._began = True
            self._started.set()
        for node in self.nodes:
            self._spawn(*((self._watchers, self._start(node)) if start else (self._followers, self._follow(node))))

    async def _start(self, node: str) -> None:
        with self._errors_of(node):
            if node != self.members[0].node:
                await self._started.wait()
            await self._launcher.prepare()
            await self._launcher.start_on(node, self.crew)
            self._started.set()
            self._spawn(self._followers, self._follow(node))

    async def _follow(self, node: str) -> None:
        if node not in self._feeds:
            self._feeds[node] = Feed(
                self._wiring, self._entry, self._reference["job_id"], self.attempt, node, self._take
            )
        with self._errors_of(node):
            await self._feeds[node].follow()

    @contextmanager
    def _errors_of(self, node: str) -> Iterator[None]:
        """Those of a node with only standbys do not end the attempt."""
        try:
            yield
        except UnavailableError as error:
            self._lose([node], str(error))
        except UniOrchError as error:
            if node in self._waited_for():
                raise
            for device in self.crew.standbys:
                if device.node == node:
                    self._note(Failure(f"node '{node}': {error}", transient=True, device=device.id))

    async def _send_directives(self) -> None:
        """Rank 0 passes them on. A script's ranks must each be told. A lost agent is for its feed to report."""
        nodes = nodes_of(self.members)
        while True:
            await self._directed.wait()
            self._directed.clear()
            request = to_message({**self._reference, "directive": self._directive}, hal_pb2.DirectWorkersRequest)
            try:
                for node in nodes[:1] if self._training else nodes:
                    await self._wiring.fleet.last_agent(node).DirectWorkers(request)
            except UniOrchError:
                await asyncio.sleep(0.1)
                self._directed.set()

    def _waited_for(self) -> set[str]:
        return {node for device, node in self._needed.items() if device not in self._ended}

    def _take(self, node: str, event: object) -> None:
        if isinstance(event, Failure) and event.device_fault:
            self._wiring.fleet.set_aside.put(event.device, event.message, FAULT_CHECK_SECONDS)
        if isinstance(event, Failure) and (not event.device or event.device in self._needed):
            self._fail(event)
            return
        if isinstance(event, Exited):
            own = {device for device, at in self._needed.items() if at == node} - self._ended
            if own and event.status:
                message = f"the workers on node '{node}' ended with status {event.status}"
                self._fail(Failure(message, secondary=True, transient=True))
            self._ended |= own
        elif isinstance(event, WorkerEnded) and event.device in self._needed:
            self._ended.add(event.device)
            if event.status:
                self._failed.add(event.device)
                self._over.set()
        elif isinstance(event, Training):
            self._began = True
            self._needed = {device.id: device.node for device in self._plan.devices}
        elif isinstance(event, Paused):
            self._paused = True
            self._over.set()
        if self._ended >= self._plan.ranks.keys():
            self._over.set()
        self._note(event)

    def _fail(self, failure: Failure) -> None:
        self._failures.append(failure)
        if not failure.secondary:
            self._failed |= {failure.device} - {""}
            self._over.set()
        elif len(self._failures) == 1 and not self._over.is_set():
            self._spawn(self._watchers, self._find_cause())

    def _lose(self, nodes: list[str], why: str = "its agent does not answer") -> None:
        self._lost.update(nodes)
        self._losses.update(nodes)
        for node in nodes:
            self._wiring.fleet.suspect(node)
        if needed := sorted(self._waited_for() & set(nodes)):
            self._failures.append(Failure(f"node '{needed[0]}' was lost: {why}", transient=True))
            self._over.set()

    async def _find_cause(self) -> None:
        """A collective has failed. Unless a worker or an agent turns out to be dead, the network is cut."""
        deadline = time.monotonic() + REPORT_SECONDS
        self._lose(await self._health.unanswering(self._waited_for()))
        await asyncio.sleep(deadline - time.monotonic())
        # A rank that cannot reach the store knows of no other, and so blames none.
        blaming = [each if each.blamed or self._began else replace(each, blamed=(0,)) for each in self._failures]
        dead = await self._health.dead_among(blamed_links(self.members, blaming))
        self._cut = cut_off_nodes(self.members, self._plan.mirrors, dead)
        if self._cut:
            names = ", ".join(f"'{node}'" for node in sorted(self._cut)[:8])
            message = f"the link to node {names} is cut ({self._failures[0].message})"
            self._failures.append(Failure(message, transient=True))
        self._over.set()

    async def _watch_nodes(self) -> None:
        while True:
            self._lose(await self._health.wait_for_loss(lambda: set(self.nodes) - self._lost))

    async def _watch_ranks(self, forgotten: bool) -> None:
        silent, seconds = await self._health.wait_for_stall(
            self._launcher, self._ended, lambda: self._began, forgotten=forgotten
        )
        devices = [self.members[rank] for rank in silent]
        self._lose(await self._health.unanswering(nodes_of(devices), ANSWER_SECONDS / 2))
        for rank, device in zip(silent, devices, strict=True):
            message = f"rank {rank} ({device.id}) sent no heartbeat for {seconds:g} s; check that node"
            self._take(device.node, Failure(message, transient=True, device=device.id))
