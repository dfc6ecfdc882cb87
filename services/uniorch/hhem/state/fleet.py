"""The nodes whose agents have joined, whether or not they are still there."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from uniorch.core.cluster import MAX_DEVICES, NODE_NAME, Device, Node
from uniorch.core.errors import InputError, LimitError, NotFoundError, UnavailableError, UniOrchError, suggest
from uniorch.core.host.network import is_loopback
from uniorch.hhem.state.member import DOWN_SECONDS, Member
from uniorch.hhem.state.profiler import Profiler
from uniorch.hhem.state.set_aside import SetAside
from uniorch.hhem.state.store import JobStore
from uniorch.rpc.channels import SLOW_CALL_SECONDS, AgentAccess, Peer, Peers, split_address
from uniorch.rpc.convert import from_message, to_message
from uniorch.rpc.tasks import Signal
from uniorch.tccl.topology import LinkSpeed
from uniorch.v1 import hal_pb2, hal_pb2_grpc, tccl_pb2

PROBE_SECONDS = 10.0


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
        self.set_aside = SetAside(store.database, lambda: self.on_change())
        self.profiler = Profiler(self.members, self.agent, self._profiled)
        self._joined = Signal()
        self._unsaved: set[str] = set()

    def register(self, node: Node, access: AgentAccess, head_host: str, problems: Sequence[str] = ()) -> None:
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
            member.profile_at, member.profile_failures = -math.inf, 0
            self._set_trouble(member, "")
        if not is_loopback(head_host):
            self.head_host = self.head_host or head_host
        self._set_node(member, node)
        member.access, member.seen_at, member.problems = access, time.monotonic(), tuple(problems)
        if news:
            self._joined.notify()
            self.on_change()

    def member(self, name: str) -> Member:
        if name not in self.members:
            hint = suggest(name, self.members)[:200] if self.members else "none has joined"
            raise NotFoundError(f"there is no node '{name:.64}'; {hint}")
        return self.members[name]

    def drain(self, name: str, reason: str | None) -> None:
        self.member(name).drained = reason
        self._unsaved.add(name)
        self.save()
        self.on_change()

    def save(self) -> None:
        """Stores the nodes that have changed, as far as there is space."""
        for name in sorted(self._unsaved & self.members.keys(), key=list(self.members).index):
            member = self.members[name]
            if not self._store.database.insist(partial(self._store.save_node, member.node, member.drained)):
                return
            self._unsaved.remove(name)

    def devices_of(self, member: Member) -> tuple[Device, ...]:
        """As users see them: one that is set aside has that as its problem."""
        problem = self.set_aside.problem
        return tuple(
            replace(each, problem=text) if (text := problem(each.id)) and not each.problem else each
            for each in member.node.devices
        )

    def remove(self, name: str) -> None:
        if self.member(name).up:
            raise InputError(f"node '{name}' is up; stop its agent first, and wait {DOWN_SECONDS:g} s")
        self._store.remove_node(name)
        for device in self.members.pop(name).node.devices:
            self.set_aside.release(device.id)
        self.version += 1
        self.on_change()

    def suspect(self, name: str) -> None:
        """The node is down until its agent is heard again."""
        if name in self.members:
            self.members[name].seen_at = -math.inf

    def suspect_device(self, device: str, reason: str, seconds: float | None = None) -> bool:
        """Sets it aside on a job's evidence, unless half of the fleet is so already. Returns whether it has."""
        devices = sum(len(member.node.devices) for member in self.members.values())
        if may := 2 * len(self.set_aside.devices) < devices:
            self.set_aside.put(device, reason, seconds)
        return may

    def release(self, name: str) -> Member:
        """``name`` is a device's, or a node's for all of its devices."""
        member = self.member(name.rpartition("/")[0] or name)
        named = [device.id for device in member.node.devices if name in (device.id, member.node.name)]
        if not named and name != member.node.name:
            raise NotFoundError(f"there is no device '{name:.80}'; 'uniorch nodes --json' lists them")
        for device in named:
            self.set_aside.release(device)
        return member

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
                away += [f"{each.id} is unusable: {each.problem}" for each in self.devices_of(member) if each.problem]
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
        """Whether its node is up, and reports no problem with it, and it is not set aside."""
        name = device.rpartition("/")[0]
        if device in self.set_aside.devices:
            return False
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
        """Measures what is new."""
        await self.profiler.finish(has_others=any(node.devices for node in self.ready()))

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
            self.members[node.name], member.node = member, node
            self._unsaved.add(node.name)
            self.save()
            self.version += 1
            self.on_change()
        member.node = node

    def _set_trouble(self, member: Member, trouble: str) -> None:
        self.version += bool(trouble) != bool(member.trouble)
        member.trouble = trouble

    def _profiled(self, member: Member, node: Node, trouble: str) -> None:
        self._set_node(member, node)
        self._set_trouble(member, trouble)
        self.on_change()


def _lasting(node: Node) -> object:
    return [(d.id, d.chip, d.memory_bytes, d.profile, d.library_version, d.problem) for d in node.devices]


def _ailing(node: Node) -> list[str]:
    return [device.id for device in node.devices if device.problem]
