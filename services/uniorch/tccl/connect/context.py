"""One process's links and engine, shared by the world group and all its subgroups."""

from __future__ import annotations

import atexit
import functools
import itertools
import os
import weakref
from collections import Counter
from collections.abc import Callable, Sequence

import torch.distributed as dist

from uniorch.tccl.adapter import Membership
from uniorch.tccl.connect import bootstrap
from uniorch.tccl.connect.rendezvous import Rendezvous
from uniorch.tccl.connect.routes import CONNECT_SECONDS
from uniorch.tccl.engine import signature
from uniorch.tccl.engine.barrier import barrier, tree_relatives
from uniorch.tccl.engine.call import Call, Steps, together
from uniorch.tccl.engine.group import Group
from uniorch.tccl.engine.native_thread import NativeThread
from uniorch.tccl.engine.peer import NOTHING
from uniorch.tccl.engine.peers import Peers
from uniorch.tccl.engine.progress import CLOSE_GRACE_SECONDS, ProgressEngine
from uniorch.tccl.engine.watchdog import Watchdog
from uniorch.tccl.reactor import Reactor
from uniorch.tccl.topology import Topology

_open: set[Context] = set()


class Context:
    """This rank's links, and the engine that drives them. Making it connects a few ranks, and checks those links."""

    def __init__(self, rendezvous: Rendezvous, configuration: bootstrap.Configuration) -> None:
        self.rank = rendezvous.rank
        self.closed = False
        self._names: Counter[tuple[str, tuple[int, ...]]] = Counter()
        self._reactor = Reactor()
        peers = Peers(self.rank, self._reactor)
        watchdog = Watchdog(peers)
        try:
            self.connections = bootstrap.connect(rendezvous, configuration, self._reactor, peers.announce)
        except BaseException:
            self._reactor.close()
            raise
        self._store = rendezvous.store
        routes = self.connections.routes
        connected = [name for name, endpoint in routes.endpoints.items() if not endpoint.on_first_use]
        peers.open(routes.transports, routes.links, connected)
        standing = {*peers.linked}
        self.engine = ProgressEngine(peers, watchdog, self._reactor)
        self.native_thread = NativeThread() if self.connections.adapter else None
        _open.add(self)
        rendezvous.interruption.subscribe(_weakly(self.engine.interrupt))
        # Registered last, so that it runs before a native library's own handler shuts that library down.
        atexit.register(self.close)
        try:
            self._preflight(rendezvous.size, standing, min(rendezvous.timeout_seconds, CONNECT_SECONDS))
        except BaseException:
            self.close()
            raise

    def group(self, name: str, members: Sequence[int], timeout_seconds: float, *, libraries: bool = True) -> Group:
        identity = name, tuple(members)
        self._names[identity] += 1  # torch may reuse the name of a group that was destroyed.
        group_id = signature.digest(identity, self._names[identity])
        topology = self.connections.topology if libraries else self._topology_of_hosts
        group = Group(group_id, members, members.index(self.rank), self.engine.peers, topology, timeout_seconds)
        self.engine.watchdog.add(group)
        return group

    def membership(self, group: Group) -> Membership:
        """What a native library needs in order to join this rank's island within the group."""
        global_ranks = tuple(group.members[index] for index in group.island)
        return Membership(
            rank=group.island.index(group.rank),
            cards=tuple(self.connections.adapter_cards[rank] for rank in global_ranks),
            store=dist.PrefixStore(f"native/{group.id}/{group.island[0]}", self._store),
            address=self.connections.topology.ranks[self.rank].address,
            timeout_seconds=group.timeout_seconds,
            global_ranks=global_ranks,
            name=f"tccl_{group.id:x}_{group.island[0]}",
        )

    def release(self, group: Group) -> None:
        """Frees what a subgroup holds, after the collectives that it has outstanding."""

        def steps() -> Steps:
            group.close_library()
            for peer, key in itertools.product(group.connected_peers().values(), group.keys):
                peer.channels.pop(key, None)
            self.engine.watchdog.groups.pop(group.id, None)
            yield from ()

        if self.engine.running:
            call = Call(group, self._reactor, 0, b"", group.queue)
            call.steps = steps()
            self.engine.submit(call)
            self.engine.hand_over()

    def counters(self) -> Counter[str]:
        return sum((peer.link.counters for peer in self.engine.peers.linked.values()), Counter())

    def bytes_sent_to(self) -> dict[int, int]:
        return {rank: peer.link.counters["bytes_sent"] for rank, peer in self.engine.peers.linked.items()}

    def close(self) -> None:
        if self.closed:
            return
        self._mark_closed()
        self.engine.close()
        if self.native_thread is not None:
            for group in self.engine.watchdog.groups.values():
                group.close_library()
            self.native_thread.close(0 if self.engine.interrupted else CLOSE_GRACE_SECONDS)
        self.connections.routes.close()
        self._reactor.close()

    def forget(self) -> None:
        self._mark_closed()
        self.engine.forget()
        for endpoint in self.connections.routes.endpoints.values():
            endpoint.forget()

    @functools.cached_property
    def _topology_of_hosts(self) -> Topology:
        return self.connections.topology.without_libraries()

    def _mark_closed(self) -> None:
        self.closed = True
        _open.discard(self)
        atexit.unregister(self.close)

    def _preflight(self, size: int, standing: set[int], timeout_seconds: float) -> None:
        """Checks the links that stand from the start, so that one that hangs or garbles fails now and by name.

        In a small world that is every link. In a large one it is a ring and a tree, over which news of a death travels.
        """
        group = self.group("preflight", range(size), timeout_seconds)
        call = Call(group, self._reactor, 1, signature.stamp(1, "preflight"), group.id)
        parents, children = tree_relatives(self.rank, size)
        nearby = group.peers if group.small else [*parents, *children, (self.rank - 1) % size, (self.rank + 1) % size]

        def check(other: int) -> Steps:
            yield from call.check_link(group.peers[other])
            yield from call.send(other, group.keys[0], NOTHING)
            yield from call.receive(other, group.keys[0], NOTHING)

        def steps() -> Steps:
            yield from together(check(other) for other in standing.union(nearby))
            yield from barrier(call)

        call.steps = steps()
        self.engine.submit(call)
        self.engine.wait(call)
        if call.error is not None:
            raise call.error


def _weakly(method: Callable[[str], None]) -> Callable[[str], None]:
    """A configuration outlives the engines that were made with it."""
    reference = weakref.WeakMethod(method)

    def call(reason: str) -> None:
        if alive := reference():
            alive(reason)

    return call


def _forget_all() -> None:
    for context in [*_open]:
        context.forget()


os.register_at_fork(after_in_child=_forget_all)
