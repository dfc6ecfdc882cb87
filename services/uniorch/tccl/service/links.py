"""Measures the links between hosts, by asking the agents at their two ends."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Collection, Mapping

from uniorch.core.errors import UniOrchError
from uniorch.rpc.channels import AgentAccess, Peers
from uniorch.tccl.topology import LinkSpeed, probe_rounds
from uniorch.v1 import hal_pb2

FRESH_SECONDS = 3600.0
# Every pair is measured among up to this many hosts plus one. Among more, each host meets this many others.
MAX_ROUNDS = 15


class LinkTable:
    """The measured speeds between hosts."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._links: dict[frozenset[str], tuple[LinkSpeed, float]] = {}
        self._measuring = asyncio.Lock()

    def among(self, hosts: Collection[str]) -> list[LinkSpeed]:
        return [link for pair, (link, _) in self._links.items() if pair.issubset(hosts)]

    async def measure(self, agents: Mapping[str, AgentAccess], *, refresh: bool = False) -> list[LinkSpeed]:
        """``agents`` gives each host's agent. No host takes part in two measurements at a time."""
        hosts = sorted(agents)
        async with self._measuring:
            for pairs in probe_rounds(len(hosts))[:MAX_ROUNDS]:
                due = [(hosts[a], hosts[b]) for a, b in pairs if refresh or not self._is_fresh(hosts[a], hosts[b])]
                await asyncio.gather(*(self._probe(a, b, agents) for a, b in due))
        return self.among(agents)

    def _is_fresh(self, a: str, b: str) -> bool:
        known = self._links.get(frozenset((a, b)))
        return known is not None and time.monotonic() - known[1] < FRESH_SECONDS

    async def _probe(self, a: str, b: str, agents: Mapping[str, AgentAccess]) -> None:
        try:
            target = await self._peers.agent(b, agents[b]).OpenProbe(hal_pb2.OpenProbeRequest())
            result = await self._peers.agent(a, agents[a]).RunProbe(target)
        except UniOrchError as error:
            raise UniOrchError(f"the link from node '{a}' to node '{b}' does not work: {error}") from None
        link = LinkSpeed(a, b, result.latency_seconds, result.bytes_per_second)
        self._links[frozenset((a, b))] = link, time.monotonic()
