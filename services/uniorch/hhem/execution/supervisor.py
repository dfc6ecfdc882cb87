"""The supervisor of one set of workers: starts or adopts them, follows them, and stops all when one fails."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from uniorch.core.cluster import Device
from uniorch.core.errors import InputError, LimitError, NotFoundError, UnavailableError, UniOrchError
from uniorch.core.host.network import LOOPBACK
from uniorch.core.status import Exited, LogLine, Worker
from uniorch.core.worker_protocol import Directive, Failure, Saved, StepReport
from uniorch.hhem.cost.builder import CostModelBuilder
from uniorch.hhem.fabric.service import Fabric
from uniorch.hhem.state.fleet import Fleet
from uniorch.hhem.state.jobs import Entry, Jobs
from uniorch.hhem.state.teams import Teams
from uniorch.hhem.state.transitions import JobState
from uniorch.rpc.channels import CALL_SECONDS, SLOW_CALL_SECONDS, Peers
from uniorch.rpc.convert import event_from_message, to_message
from uniorch.rpc.tasks import in_background
from uniorch.rpc.uploads import Uploads, chunk_of
from uniorch.tccl.topology import Rank
from uniorch.v1 import hal_pb2, tccl_pb2

# After a first sign of failure, the other nodes get this long to report what may be its cause.
REPORT_SECONDS = 3.0
# A broken connection to an agent is tried for this long before its node counts as lost.
RECONNECT_SECONDS = 4.0
# A head that lost power closed no connection, so its agents take a while to notice that there is a new one.
ADOPT_SECONDS = 45.0

T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Wiring:
    """The parts of the head that a running job uses."""

    peers: Peers
    fleet: Fleet
    jobs: Jobs
    cost_models: CostModelBuilder
    teams: Teams
    uploads: Uploads
    fabric: Fabric


@dataclass(frozen=True)
class Outcome:
    """How a set of workers ended. ``complete`` means that every process ended by itself, and well."""

    failure: Failure | None = None
    complete: bool = False


def failure_of(error: Exception) -> Failure:
    if not isinstance(error, UniOrchError):
        log.error("a job failed through a fault in the head", exc_info=error)
    transient = isinstance(error, UnavailableError | LimitError | NotFoundError)
    return Failure(str(error), bad_input=isinstance(error, InputError) and not transient, transient=transient)


async def retry_while_unavailable(entry: Entry, call: Callable[[], Awaitable[T]]) -> T:
    """Retries a call while its service is being restarted, which is no fault of the job."""
    waited = False
    while True:
        try:
            result = await call()
        except UnavailableError as error:
            entry.note(reason=str(error))
            waited = True
            await asyncio.sleep(0.5)
        else:
            if waited:
                entry.note(reason="")
            return result


class Supervisor:
    """The head's watch over one set of workers, from their start to their end.

    ``request`` lacks only what the network and the agents decide. ``note`` is told what the workers report.
    Cancelling :meth:`run` leaves the workers running, for the next head to adopt.
    """

    def __init__(
        self,
        wiring: Wiring,
        entry: Entry,
        request: hal_pb2.StartWorkersRequest,
        devices: Sequence[Device],
        note: Callable[[object], None],
    ) -> None:
        self._wiring, self._entry, self._request, self._devices, self._note = wiring, entry, request, devices, note
        self._reference: dict[str, Any] = {"job_id": request.job_id, "attempt": request.attempt}
        self._nodes = list(dict.fromkeys(device.node for device in devices))
        self._training = request.HasField("job")
        self._addresses: dict[str, str] = {}
        self._failures: list[Failure] = []
        self._exits: dict[str, int] = {}
        self._directive = Directive()
        self._over, self._directed = asyncio.Event(), asyncio.Event()

    def direct(self, directive: Directive) -> None:
        self._directive = directive
        self._directed.set()

    def abort(self) -> None:
        self._over.set()

    async def run(self, *, adopt: bool = False) -> Outcome:
        async with in_background(self._guarded(self._supervise(adopt))):
            await self._over.wait()
        complete = len(self._exits) == len(self._nodes) and not self._failures
        lost = await self._stop()
        if lost and self._failures:  # What the other nodes' workers said then only followed from it.
            self._failures.insert(0, Failure(f"node '{lost[0]}' was lost: its agent does not answer", transient=True))
        return Outcome(min(self._failures, key=lambda failure: failure.secondary, default=None), complete)

    async def _supervise(self, adopt: bool) -> None:
        if adopt:
            await self._wiring.fleet.wait_until_up(self._nodes, ADOPT_SECONDS)
        else:
            await self._start()
        work = [self._send_directives(), *map(self._follow, self._nodes)]
        if self._training:
            work.append(self._watch_health(adopt))
        async with in_background(*map(self._guarded, work)):
            await self._over.wait()

    async def _start(self) -> None:
        fleet, request = self._wiring.fleet, self._request
        ordinary = {n: fleet.member(n).node.data_address if len(self._nodes) > 1 else LOOPBACK for n in self._nodes}
        self._addresses = dict(await self._wiring.fabric.prepare(request.team, self._nodes) or ordinary)
        if self._training:
            communicator = await retry_while_unavailable(self._entry, lambda: self._communicator(running=False))
            request.communicator.CopyFrom(communicator)
        elif request.script.upload:
            await self._send_upload()
        first, *others = self._nodes
        request.rendezvous_address = self._addresses[first]
        request.rendezvous_port = (await self._start_on(first)).rendezvous_port
        await asyncio.gather(*map(self._start_on, others))

    async def _start_on(self, node: str) -> hal_pb2.StartWorkersResponse:
        request = hal_pb2.StartWorkersRequest(own_address=self._addresses[node])
        request.MergeFrom(self._request)
        return await self._wiring.fleet.last_agent(node).StartWorkers(request, SLOW_CALL_SECONDS)

    async def _send_upload(self) -> None:
        team, digest = self._request.team, self._request.script.upload
        try:
            data = await asyncio.to_thread(self._wiring.uploads.path(team, digest).read_bytes)
        except OSError as error:
            raise UniOrchError(f"the head has lost its working folder ({error.strerror}); submit it again") from None

        async def send(node: str) -> None:
            received = None
            while received is None or received < len(data):
                chunk = chunk_of(data, digest, team, received)
                received = (await self._wiring.fleet.last_agent(node).PutUpload(chunk)).received_bytes

        await asyncio.gather(*map(send, self._nodes))

    async def _communicator(self, *, running: bool) -> tccl_pb2.Communicator:
        ranks = [
            Rank(rank, device.node, self._addresses.get(device.node, ""), device.library, device.library_version)
            for rank, device in enumerate(self._devices)
        ]
        creation = {**self._reference, "ranks": ranks, "running": running}
        return await self._wiring.peers.tccl().CreateCommunicator(
            to_message(creation, tccl_pb2.CreateCommunicatorRequest)
        )

    async def _send_directives(self) -> None:
        """Rank 0 passes them on. A script's ranks must each be told. A lost agent is for :meth:`_follow` to report."""
        while True:
            await self._directed.wait()
            self._directed.clear()
            request = to_message({**self._reference, "directive": self._directive}, hal_pb2.DirectWorkersRequest)
            try:
                for node in self._nodes[:1] if self._training else self._nodes:
                    await self._wiring.fleet.last_agent(node).DirectWorkers(request)
            except UniOrchError:
                await asyncio.sleep(0.5)
                self._directed.set()

    async def _follow(self, node: str) -> None:
        source = f"{self._request.job_id}/{self._request.attempt}/{node}"
        stored = self._wiring.jobs.store.cursor(self._entry.status.id, source)
        request, agent = hal_pb2.WatchWorkersRequest(**self._reference), self._wiring.fleet.last_agent(node)
        broken_at = None
        while node not in self._exits:
            opened_at = time.monotonic()
            try:
                async for batch in agent.WatchWorkers(request):
                    before = batch.last_sequence - len(batch.events)
                    if (missed := before - max(stored, request.after_sequence)) > 0:
                        notice = f"{missed:,} lines and steps were lost while the head was away"
                        self._wiring.jobs.append(self._entry, [LogLine(node, notice, from_agent=True)])
                    known = max(0, stored - before)
                    self._take(node, list(map(event_from_message, batch.events)), known, (source, batch.last_sequence))
                    request.after_sequence = batch.last_sequence
            except NotFoundError:
                raise UnavailableError(f"the agent of node '{node}' was restarted, which ended its workers") from None
            except UnavailableError:
                if broken_at is None or time.monotonic() - opened_at > RECONNECT_SECONDS:
                    broken_at = time.monotonic()
                if time.monotonic() - broken_at > RECONNECT_SECONDS:
                    raise
                await asyncio.sleep(0.25)

    def _take(self, node: str, events: Sequence[Any], known: int, cursor: tuple[str, int]) -> None:
        """An earlier head has stored the first ``known``."""
        for index, event in enumerate(events):
            if isinstance(event, Failure):
                self._fail(event)
            elif isinstance(event, Exited):
                self._exits[node] = event.status
                if event.status:
                    message = f"the workers on node '{node}' ended with status {event.status}"
                    self._fail(Failure(message, secondary=True, transient=True))
                if len(self._exits) == len(self._nodes):
                    self._over.set()
            elif index >= known or isinstance(event, Worker | StepReport | Saved):
                self._note(event)
        news = [event for event in events[known:] if isinstance(event, StepReport | Saved | LogLine)]
        self._wiring.jobs.append(self._entry, news, cursor)

    def _fail(self, failure: Failure) -> None:
        self._failures.append(failure)
        asyncio.get_running_loop().call_later(REPORT_SECONDS, self._over.set)

    async def _watch_health(self, forgotten: bool) -> None:
        """The job trains on while the TCCL service is away, and the service learns of it again when it is back."""
        while True:
            with suppress(UnavailableError, NotFoundError):
                if forgotten:
                    await self._communicator(running=self._entry.state is JobState.RUNNING)
                async for health in self._wiring.peers.tccl().WatchHealth(tccl_pb2.CommunicatorRef(**self._reference)):
                    if silent := await self._confirmed(health):
                        names = ", ".join(f"rank {rank} ({self._devices[rank].id})" for rank in silent[:8])
                        message = f"{names} sent no heartbeat for {health.deadline_seconds:g} s; check that node"
                        self._failures.append(Failure(message, transient=True))
                        self._over.set()
                        return
            forgotten = True
            await asyncio.sleep(1)

    async def _confirmed(self, health: tccl_pb2.Health) -> list[int]:
        """Heartbeats come by way of the gateway. Ranks that their own agent still hears are not stalled."""
        heard, reference = set[int](), tccl_pb2.CommunicatorRef(**self._reference)

        async def ask(node: str) -> None:
            with suppress(UniOrchError):
                silence = await self._wiring.fleet.last_agent(node).GetSilence(reference, RECONNECT_SECONDS)
                pairs = zip(silence.ranks, silence.seconds, strict=True)
                heard.update(rank for rank, seconds in pairs if seconds < health.deadline_seconds / 2)

        stalled = [rank for rank in health.stalled_ranks if self._devices[rank].node not in self._exits]
        await asyncio.gather(*map(ask, {self._devices[rank].node for rank in stalled}))
        if heard:
            report = tccl_pb2.ReportHeartbeatsRequest(**self._reference, ranks=heard)
            await self._wiring.peers.tccl().ReportHeartbeats(report)
        return [rank for rank in stalled if rank not in heard]

    async def _guarded(self, work: Coroutine[Any, Any, None]) -> None:
        try:
            await work
        except Exception as error:
            self._failures.append(failure_of(error))
            self._over.set()

    async def _stop(self) -> list[str]:
        """Returns the nodes that do not answer. Their keepers, or the loss of their peers, end those workers."""

        request = hal_pb2.StopWorkersRequest(**self._reference)

        async def lost(node: str) -> bool:
            seconds = CALL_SECONDS if self._wiring.fleet.is_up(node) else 2 * RECONNECT_SECONDS
            try:
                await self._wiring.fleet.last_agent(node).StopWorkers(request, seconds)
            except UnavailableError:
                self._wiring.fleet.suspect(node)
                return node not in self._exits
            except UniOrchError as error:
                log.warning("job %s: %s", self._request.job_id, error)
            return False

        losses = await asyncio.gather(*map(lost, self._nodes))
        with suppress(UniOrchError):
            if self._training:
                await self._wiring.peers.tccl().DeleteCommunicator(tccl_pb2.CommunicatorRef(**self._reference), 5)
        return [node for node, is_lost in zip(self._nodes, losses, strict=True) if is_lost]
