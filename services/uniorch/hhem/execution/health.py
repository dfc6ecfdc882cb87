"""The signs of life of an attempt's nodes, other than their events."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from uniorch.core.cluster import Device
from uniorch.core.errors import NotFoundError, UnavailableError, UniOrchError
from uniorch.hhem.execution.cut import Link
from uniorch.hhem.execution.launcher import Launcher
from uniorch.hhem.execution.wiring import Wiring
from uniorch.v1 import tccl_pb2

# An agent has this long to answer once there is another sign that its node is gone.
ANSWER_SECONDS = 4.0
# Nodes that go together are found together.
COMPANY_SECONDS = 0.05
ROLL_CALL_SECONDS = 2.0


class Health:
    """The questions that tell a lost node from a busy one. ``members`` are the attempt's devices by rank."""

    def __init__(self, wiring: Wiring, reference: tccl_pb2.CommunicatorRef, members: Sequence[Device]) -> None:
        self._wiring, self._reference, self._members = wiring, reference, members

    async def unanswering(self, nodes: Collection[str], seconds: float = ANSWER_SECONDS) -> list[str]:
        """Returns as soon as one is known, which for an agent that was killed is at once."""

        async def call(node: str) -> None:
            try:
                await self._wiring.fleet.last_agent(node).GetSilence(self._reference, seconds)
            except UnavailableError:
                raise
            except UniOrchError:
                pass

        calls = {node: asyncio.ensure_future(call(node)) for node in nodes}
        if not calls:
            return []
        try:
            if (await asyncio.wait(calls.values(), return_when=asyncio.FIRST_EXCEPTION))[1]:
                await asyncio.wait(calls.values(), timeout=COMPANY_SECONDS)
            return [node for node, each in calls.items() if each.done() and each.exception()]
        finally:
            for each in calls.values():
                each.cancel()

    async def dead_among(self, links: Collection[Link]) -> Collection[Link]:
        """Those that let no probe through, or else all: the workers may use another network than the probes."""
        if len(set(map(frozenset, links))) < 2:
            return links
        sound = await asyncio.gather(*(self._wiring.fleet.reaches(*link, ANSWER_SECONDS) for link in links))
        return [link for link, is_sound in zip(links, sound, strict=True) if not is_sound] or links

    async def wait_for_loss(self, nodes: Callable[[], Collection[str]]) -> list[str]:
        """Nodes that have stopped reporting and do not answer. All stop reporting while the gateway is away."""
        while True:
            await asyncio.sleep(ROLL_CALL_SECONDS)
            down = [node for node in nodes() if not self._wiring.fleet.is_up(node)]
            if lost := await self.unanswering(down, 2 * ANSWER_SECONDS):
                return lost

    async def wait_for_stall(
        self, launcher: Launcher, ended: Collection[str], running: Callable[[], bool], *, forgotten: bool
    ) -> tuple[list[int], float]:
        """Silent ranks, other than those of the ``ended`` devices, and for how long they have been so.

        The job trains on while the TCCL service is away, and the service learns of it again when it is back.
        """
        while True:
            with suppress(UnavailableError, NotFoundError):
                if forgotten:
                    await launcher.communicator(running=running())
                async for health in self._wiring.peers.tccl().WatchHealth(self._reference):
                    stalled = [rank for rank in health.stalled_ranks if self._members[rank].id not in ended]
                    if silent := await self._confirmed(stalled, health.deadline_seconds):
                        return silent, health.deadline_seconds
            forgotten = True
            await asyncio.sleep(1)

    async def _confirmed(self, stalled: list[int], deadline_seconds: float) -> list[int]:
        """Heartbeats come by way of the gateway. Ranks that their own agent still hears are not stalled."""
        heard, reference = set[int](), self._reference

        async def ask(node: str) -> None:
            with suppress(UniOrchError):
                silence = await self._wiring.fleet.last_agent(node).GetSilence(reference, ANSWER_SECONDS)
                pairs = zip(silence.ranks, silence.seconds, strict=True)
                heard.update(rank for rank, seconds in pairs if seconds < deadline_seconds / 2)

        await asyncio.gather(*map(ask, {self._members[rank].node for rank in stalled}))
        if heard:
            report = tccl_pb2.ReportHeartbeatsRequest(job_id=reference.job_id, attempt=reference.attempt, ranks=heard)
            await self._wiring.peers.tccl().ReportHeartbeats(report)
        return [rank for rank in stalled if rank not in heard]
