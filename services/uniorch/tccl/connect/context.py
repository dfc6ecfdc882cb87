"""One process's links and engine, shared by the world group and all its subgroups."""

from __future__ import annotations

import atexit
import itertools
import os
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch.distributed as dist

from uniorch.tccl.adapter import Membership
from uniorch.tccl.algorithms import ring_tree as patterns
from uniorch.tccl.algorithms.native import NativeIsland, NativeThread
from uniorch.tccl.connect import bootstrap
from uniorch.tccl.connect.rendezvous import Rendezvous
from uniorch.tccl.engine import signature
from uniorch.tccl.engine.call import Call, Steps, together
from uniorch.tccl.engine.group import Group
from uniorch.tccl.engine.progress import CLOSE_GRACE_SECONDS, Engine
from uniorch.tccl.errors import TcclError
from uniorch.tccl.reactor import Reactor
from uniorch.tccl.transport import SMALL_PAYLOAD_BYTES

PREFLIGHT_BYTES = 2 * SMALL_PAYLOAD_BYTES  # Enough to take a transport's path for large payloads.

_open: set[Fabric] = set()


class Fabric:
    def __init__(self, rendezvous: Rendezvous, configuration: bootstrap.Configuration) -> None:
        self.rank = rendezvous.rank
        self.closed = False
        self._names: Counter[tuple[str, tuple[int, ...]]] = Counter()
        self._reactor = Reactor()
        try:
            self.connections = bootstrap.connect(rendezvous, configuration, self._reactor)
        except BaseException:
            self._reactor.close()
            raise
        self._store = rendezvous.store
        self.engine = Engine(self.rank, self.connections.links, self._reactor)
        self._native_thread = NativeThread() if self.connections.adapter else None
        _open.add(self)
        # Registered last, so that it runs before a native library's own handler shuts that library down.
        atexit.register(self.close)
        try:
            self._preflight(rendezvous.size, min(rendezvous.timeout_seconds, bootstrap.CONNECT_SECONDS))
        except BaseException:
            self.close()
            raise

    def group(self, name: str, members: Sequence[int], timeout_seconds: float) -> Group:
        identity = name, tuple(members)
        self._names[identity] += 1  # torch may reuse the name of a group that was destroyed.
        context = signature.digest(identity, self._names[identity])
        topology, adapter = self.connections.topology, self.connections.adapter
        group = Group(context, members, members.index(self.rank), self.engine.peers, topology, timeout_seconds)
        if adapter is not None and self._native_thread is not None and len(group.island) > 1:
            membership = Membership(
                rank=group.island.index(group.rank),
                cards=tuple(self.connections.adapter_cards[members[index]] for index in group.island),
                store=dist.PrefixStore(f"native/{context}/{group.island[0]}", self._store),
                address=topology.ranks[self.rank].address,
                timeout_seconds=timeout_seconds,
                global_ranks=tuple(members[index] for index in group.island),
                name=f"tccl_{context:x}_{group.island[0]}",
            )
            group.native = NativeIsland(group, adapter, membership, self._native_thread)
            group.queue = "native"  # Native calls block, so all groups must reach them in the program's order.
        self.engine.watchdog.add(group)
        return group

    def release(self, group: Group) -> None:
        """Frees what a subgroup holds, after the collectives that it has outstanding."""

        def steps() -> Steps:
            if group.native is not None:
                group.native.close()
            for peer, key in itertools.product(group.peers.values(), group.keys):
                peer.channels.pop(key, None)
            self.engine.watchdog.groups.pop(group.context, None)
            yield from ()

        if self.engine.running:
            call = Call(group, self._reactor, 0, b"", group.queue)
            call.steps = steps()
            self.engine.submit(call)
            self.engine.hand_over()

    def counters(self) -> Counter[str]:
        return sum((link.counters for link in self.connections.links.values()), Counter())

    def close(self) -> None:
        if self.closed:
            return
        self._mark_closed()
        self.engine.close()
        if self._native_thread is not None:
            for group in self.engine.watchdog.groups.values():
                if group.native is not None:
                    group.native.close()
            self._native_thread.close(CLOSE_GRACE_SECONDS)
        for endpoint in self.connections.endpoints:
            endpoint.close()
        self._reactor.close()

    def forget(self) -> None:
        self._mark_closed()
        self.engine.forget()
        for endpoint in self.connections.endpoints:
            endpoint.forget()

    def _mark_closed(self) -> None:
        self.closed = True
        _open.discard(self)
        atexit.unregister(self.close)

    def _preflight(self, size: int, timeout_seconds: float) -> None:
        """Sends known values over every link, so that one that hangs or garbles fails now and by name."""
        group = self.group("preflight", range(size), timeout_seconds)
        call = Call(group, self._reactor, 1, signature.stamp(1, "preflight"), group.context)

        def check(other: int) -> Steps:
            yield from call.send(other, group.keys[0], _pattern(self.rank, other))
            received = bytearray(PREFLIGHT_BYTES)
            yield from call.receive(other, group.keys[0], memoryview(received))
            if received != bytes(_pattern(other, self.rank)):
                raise TcclError(
                    f"the {self.connections.transports[other]} link from rank {other} to rank {self.rank} "
                    "changed the values that it carried",
                    (other, self.rank),
                )

        def steps() -> Steps:
            yield from together(check(other) for other in group.peers)
            yield from patterns.agree(call)

        call.steps = steps()
        self.engine.submit(call)
        self.engine.wait(call)
        if call.error is not None:
            raise call.error


def _pattern(sender: int, receiver: int) -> memoryview:
    return memoryview(bytearray(np.random.default_rng([sender, receiver]).bytes(PREFLIGHT_BYTES)))


def _forget_all() -> None:
    for fabric in [*_open]:
        fabric.forget()


os.register_at_fork(after_in_child=_forget_all)
