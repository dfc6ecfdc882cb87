"""The nodes whose agents have joined, whether or not they are still there."""

from __future__ import annotations

import asyncio
import math
import re
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from uniorch.core.cluster import MAX_DEVICES, NODE_NAME, Node
from uniorch.core.errors import InputError, LimitError, NotFoundError, UnavailableError, UniOrchError, suggest
from uniorch.core.host.network import is_loopback
from uniorch.hhem.state.store import JobStore
from uniorch.rpc.channels import SLOW_CALL_SECONDS, AgentAccess, Peer, Peers, split_address
from uniorch.rpc.convert import from_message, to_message
from uniorch.rpc.tasks import Signal
from uniorch.tccl.topology import LinkSpeed
from uniorch.v1 import hal_pb2, hal_pb2_grpc, tccl_pb2

DOWN_SECONDS = 15.0
PROFILE_AGAIN_SECONDS = 60.0
PROBE_SECONDS = 10.0


@dataclass
class Member:
    """A node that has joined.

    ``drained`` is the reason, and None if it is not. ``trouble`` says why its devices could not be measured.
    """

    node: Node
    drained: str | None = None
    access: AgentAccess | None = None
    seen_at: float = -math.inf
    profiled_at: float = -math.inf
    trouble: str = ""

    @property
    def up(self) -> bool:
        return time.monotonic() - self.seen_at < DOWN_SECONDS

    @property
    def needs_profile(self) -> bool:
        if all(device.profile or device.problem for device in self.node.devices):
            return False
        return time.monotonic() - self.profiled_at >= (PROFILE_AGAIN_SECONDS if self.trouble else math.inf)


class Fleet:
    """The table of nodes, and of the links measured between them.

    ``version`` rises whenever the known devices change. ``on_change`` is also called when a node comes or goes.
    """

    def __init__(self, peers: Peers, store: JobStore) -> None:
        self._peers, self._store = peers, store
        self.members = {node.name: Member(node, drained) for node, drained in store.nodes()}
        self.measured_links: dict[frozenset[str], LinkSpeed] = {}
        self.version = 0
        self.head_host = ""
        self.on_change: Callable[[], None] = lambda: None
        self._joined, self._profiling = Signal(), asyncio.Lock()

    def register(self, node: Node, access: AgentAccess, head_host: str) -> None:
        host = split_address(access.address)[0]
        if not re.fullmatch(NODE_NAME, node.name) or any(device.node != node.name for device in node.devices):
            raise InputError(f"'{node.name:.80}' is not a node name, or its devices' ids do not start with it")
        if not (is_loopback(host) or access.certificate):
            raise InputError(f"node '{node.name}' listens beyond loopback, so it must send its certificate")
        if not is_loopback(head_host) and is_loopback(host):
            raise InputError(
                f"the head cannot reach node '{node.name}' on loopback; start it with --listen 0.0.0.0:7463"
            )
        member = self.members.get(node.name)
        if member is None:
            known = sum(max(1, len(each.node.devices)) for each in self.members.values())
            if known + len(node.devices) > MAX_DEVICES:
                raise LimitError(f"the fleet would exceed {MAX_DEVICES:,} devices; remove the nodes that are gone")
            member = Member(Node(node.name, ()))
        elif member.up and member.access and member.access.token != access.token:
            raise InputError(f"another agent is node '{node.name}'; give this one a name of its own with --node")
        news = not member.up or member.access != access or member.node.data_address != node.data_address
        if member.access != access or _ailing(node) != _ailing(member.node):
            member.profiled_at, member.trouble = -math.inf, ""
        if not is_loopback(head_host):
            self.head_host = self.head_host or head_host
        self._set_node(member, node)
        member.access, member.seen_at = access, time.monotonic()
        if news:
            self._joined.notify()
            self.on_change()

    def member(self, name: str) -> Member:
        if name not in self.members:
            hint = suggest(name, self.members)[:200] if self.members else "none has joined"
            raise NotFoundError(f"there is no node '{name:.64}'; {hint}")
        return self.members[name]

    def drain(self, name: str, reason: str | None) -> None:
        member = self.member(name)
        self._store.save_node(member.node, reason)
        member.drained = reason
        self.on_change()

    def remove(self, name: str) -> None:
        if self.member(name).up:
            raise InputError(f"node '{name}' is up; stop its agent first, and wait {DOWN_SECONDS:g} s")
        self._store.remove_node(name)
        del self.members[name]
        self.version += 1
        self.on_change()

    def suspect(self, name: str) -> None:
        """The node is down until its agent is heard again."""
        if name in self.members:
            self.members[name].seen_at = -math.inf

    def nodes(self) -> list[Node]:
        return [member.node for member in self.members.values() if member.up]

    def ready(self) -> list[Node]:
        """Those that may get a job. One beside the head must first have an address that the others reach."""
        return [
            each.node
            for each in self.members.values()
            if each.up and each.drained is None and not (each.trouble or each.needs_profile)
            if not (self.head_host and is_loopback(each.node.data_address))
        ]

    def absences(self) -> str:
        """For the end of a waiting job's reason."""
        away = []
        for name, member in self.members.items():
            if not member.up or member.drained is not None:
                away.append(f"node {name} is {'drained' if member.up else 'down'}")
            else:
                away += [
                    f"{device.id} is unusable: {device.problem}" for device in member.node.devices if device.problem
                ]
        if len(away) > 3:
            away = [*away[:3], f"and {len(away) - 3} more"]
        return f" ({'; '.join(away)})" if away else ""

    def agent(self, name: str, stub: Callable[[Any], Any] = hal_pb2_grpc.HalServiceStub) -> Peer:
        if not self.is_up(name):
            raise UnavailableError(f"node '{name}' is down")
        return self.last_agent(name, stub)

    def last_agent(self, name: str, stub: Callable[[Any], Any] = hal_pb2_grpc.HalServiceStub) -> Peer:
        """Even if its node seems down, as all do while the gateway is."""
        if name not in self.members or (access := self.members[name].access) is None:
            raise UnavailableError(f"node '{name}' is down")
        return self._peers.agent(name, access, stub)

    def is_up(self, name: str) -> bool:
        return name in self.members and self.members[name].up

    def is_fit(self, device: str) -> bool:
        """Whether its node is up, and reports no problem with it."""
        name = device.rpartition("/")[0]
        return self.is_up(name) and any(
            each.id == device and not each.problem for each in self.members[name].node.devices
        )

    async def reaches(self, name: str, other: str, seconds: float = PROBE_SECONDS) -> bool:
        """Whether a probe from one node gets through to the other now."""
        try:
            target = await self.agent(other).OpenProbe(hal_pb2.OpenProbeRequest(), seconds)
            await self.agent(name).RunProbe(target, seconds)
        except UniOrchError:
            return False
        return True

    async def wait_until_up(self, names: Iterable[str], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for name in list(names):
            while name in self.members and not self.members[name].up and time.monotonic() < deadline:
                await self._joined.wait(deadline - time.monotonic())

    async def profile(self) -> None:
        """Measures what is new. Agents on one machine go one after another, so as not to disturb each other."""

        async def profile_machine(members: Sequence[Member]) -> None:
            for member in members:
                try:
                    agent, request = self.agent(member.node.name), hal_pb2.ProfileDevicesRequest()
                    self._set_node(member, from_message(await agent.ProfileDevices(request, SLOW_CALL_SECONDS), Node))
                    member.trouble = ""
                except UniOrchError as error:
                    member.trouble = str(error)
                member.profiled_at = time.monotonic()
                self.on_change()

        async with self._profiling:
            due = [member for member in self.members.values() if member.needs_profile and member.up]
            machines = {member.node.data_address for member in due}
            await asyncio.gather(*(profile_machine([m for m in due if m.node.data_address == at]) for at in machines))

    async def links(self, nodes: Sequence[Node]) -> list[LinkSpeed]:
        hosts = [{"name": node.name, "agent": self.member(node.name).access} for node in nodes if node.devices]
        if len(hosts) < 2:
            return []
        request = to_message({"hosts": hosts}, tccl_pb2.MeasureLinksRequest)
        answer = await self._peers.tccl().MeasureLinks(request, timeout=SLOW_CALL_SECONDS)
        links = [from_message(link, LinkSpeed) for link in answer.links]
        self.measured_links |= {frozenset((link.host_a, link.host_b)): link for link in links}
        return links

    def _set_node(self, member: Member, node: Node) -> None:
        if node.name not in self.members or _lasting(node) != _lasting(member.node):
            self._store.save_node(node, member.drained)
            self.members[node.name] = member
            self.version += 1
            self.on_change()
        member.node = node


def _lasting(node: Node) -> object:
    return [(d.id, d.chip, d.memory_bytes, d.profile, d.library_version, d.problem) for d in node.devices]


def _ailing(node: Node) -> list[str]:
    return [device.id for device in node.devices if device.problem]
