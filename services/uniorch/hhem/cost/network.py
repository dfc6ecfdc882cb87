"""How long bytes take between devices: within a stage, between stages, and between the replicas of a weight."""

from __future__ import annotations

import itertools
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from uniorch.core.cluster import Device, Node, Source
from uniorch.core.data_plane.transfers import Island, is_native, island_of
from uniorch.tccl.topology import LinkSpeed

# What a collective library gets out of a link's rated speed.
LINK_EFFICIENCY = 0.8
# Where neither the cluster file nor the catalogue says.
ASSUMED_NETWORK_GBPS = 100.0
# One device sends through one network card. That is at least this fast, and faster if the node's network needs it.
CARD_BYTES_PER_SECOND = 25e9
# One rank's rate through TCCL's host bridge over TCP with CRC32, and that of staging between two vendors in one node.
BRIDGE_BYTES_PER_SECOND = 1.5e9
STAGING_BYTES_PER_SECOND = 4e9
# Through shared memory a byte is read and written twice.
SHARED_MEMORY_PASSES = 4
# Without peer-to-peer transfers, one device writes to the host's memory and the other reads from there.
THROUGH_HOST_COPIES = 2
NATIVE_LATENCY_SECONDS = 15e-6
# A TCCL call is Python on the host, and takes about as long as this many small torch operators.
TCCL_CALL_KERNELS = 20


def link_key(a: str, b: str) -> str:
    return f"{a}|{b}" if a <= b else f"{b}|{a}"


class Transfer(NamedTuple):
    """``link`` names the pair of nodes that sets the pace; within a node, that node twice."""

    seconds_per_byte: float = 0.0
    latency_seconds: float = 0.0
    link: str = ""

    def seconds(self, size_bytes: float) -> float:
        return self.latency_seconds + size_bytes * self.seconds_per_byte


class Spread:
    """Where the copies of one stage are. ``groups`` holds the devices of each."""

    def __init__(self, groups: tuple[tuple[str, ...], ...], devices: Mapping[str, Device], network: Network) -> None:
        self.groups, self.degree, self.first = groups, len(groups[0]), devices[groups[0][0]]
        node_of = network.node_of.__getitem__
        self.per_node = self.devices_per_node = Counter(map(node_of, itertools.chain.from_iterable(groups)))
        if self.degree > 1:  # A copy counts once on each node that it spans.
            self.per_node = Counter(itertools.chain.from_iterable(dict.fromkeys(map(node_of, each)) for each in groups))
        self.islands = Counter(network.island_of[group[0]] for group in groups)
        self.memory_bytes = min(devices[device].memory_bytes for device in groups[0])
        pools = (devices[device].memory_pool for group in groups for device in group) if self.first.memory_pool else ()
        self.pools = Counter(filter(None, pools))


class Network:
    """Measurements count between islands, where TCCL's own TCP carries the bytes, and where no speed is declared."""

    def __init__(self, nodes: Sequence[Node], links: Iterable[LinkSpeed], factors: Mapping[str, float]) -> None:
        self._nodes = {node.name: node for node in nodes}
        self._links = {link_key(link.host_a, link.host_b): link for link in links}
        self._factors = factors
        self.node_of = {device.id: node.name for node in nodes for device in node.devices}
        self.island_of = {device.id: island_of(device) for node in nodes for device in node.devices}
        # Devices of one kind have the same links, but for those that were measured or corrected.
        kinds: dict[object, int] = {}
        self._kind_of = {
            device.id: kinds.setdefault(_link_traits(node, device), len(kinds))
            for node in nodes
            for device in node.devices
        }
        self._usual_hops: dict[tuple[int, int, bool, int], Transfer] = {}
        self._sums: dict[tuple[Spread, ...], Transfer] = {}
        rates = [link.bytes_per_second for link in self._links.values()]
        self._usual_rate = statistics.median(rates) if rates else 0.0

    def source(self, nodes: Sequence[str]) -> Source:
        if any(link_key(*pair) in self._links for pair in itertools.pairwise(nodes)):
            return "measured"
        return "datasheet" if all(self._nodes[node].network_gbps for node in nodes) else "assumed"

    def between(self, a: Device, b: Device, senders: int = 1) -> Transfer:
        """From one device to another. Each stands for ``senders`` devices, with their share of its node's network."""
        here, there = self.node_of[a.id], self.node_of[b.id]
        key = link_key(here, there)
        if key in self._links or key in self._factors:
            return self._between(a, b, key, senders)
        kinds = self._kind_of[a.id], self._kind_of[b.id], here == there, senders
        if (usual := self._usual_hops.get(kinds)) is None:
            usual = self._usual_hops[kinds] = self._between(a, b, key, senders)
        return Transfer(usual.seconds_per_byte, usual.latency_seconds, key)

    def _between(self, a: Device, b: Device, key: str, senders: int) -> Transfer:
        native = is_native(a, b)
        latency = NATIVE_LATENCY_SECONDS if native else TCCL_CALL_KERNELS * max(map(_kernel_seconds, (a, b)))
        if a.node == b.node:
            rate = min(_local_rate(a, native, senders), _local_rate(b, native, senders))
        else:
            rate = min(self._device_rate(a.node, key, senders), self._device_rate(b.node, key, senders))
            if key in self._links:
                latency += self._links[key].latency_seconds
            if not native:
                rate = min(rate, self._links[key].bytes_per_second if key in self._links else BRIDGE_BYTES_PER_SECOND)
        return Transfer(self._factors.get(key, 1.0) / rate, latency, key)

    def all_reduce(self, members: Sequence[Device]) -> Transfer:
        """Among the devices of one stage: a ring in each node, and rings between the nodes over all their cards."""
        count = len(members)
        if count == 1:
            return Transfer()
        homes: dict[str, list[Device]] = {}
        for device in members:
            homes.setdefault(device.node, []).append(device)
        within = across = Transfer()
        for first, *others in homes.values():
            for other in others:
                hop = self.between(first, other, len(others) + 1)
                within = max(within, _scaled(hop, 2 * len(others) / (len(others) + 1)), key=_per_byte)
        senders = min(map(len, homes.values()))
        for other, *_ in list(homes.values())[1:]:
            hop = self.between(members[0], other)
            across = max(across, _scaled(hop, 2 * (len(homes) - 1) / len(homes) / senders), key=_per_byte)
        return Transfer(
            within.seconds_per_byte + across.seconds_per_byte,
            max(within.latency_seconds, across.latency_seconds) * (count - 1).bit_length(),
            max(within, across, key=_per_byte).link,
        )

    def gradient_sum(self, spreads: tuple[Spread, ...]) -> Transfer:
        """To sum, or to spread, weights that all these stages hold; per byte of the uncut weights.

        The holders in a node sum among themselves first, so one copy crosses the network for each node, through the
        share of it that those holders' devices have. Between islands, one copy crosses the bridge for each island.
        """
        if spreads not in self._sums:
            self._sums[spreads] = self._gradient_sum(spreads)
        return self._sums[spreads]

    def _gradient_sum(self, spreads: tuple[Spread, ...]) -> Transfer:
        holders: Counter[str] = Counter()
        devices: Counter[str] = Counter()
        islands: Counter[Island] = Counter()
        for spread in spreads:
            holders.update(spread.per_node)
            devices.update(spread.devices_per_node)
            islands.update({island: count * spread.degree for island, count in spread.islands.items()})
        if sum(len(spread.groups) for spread in spreads) == 1:
            return Transfer()
        within = across = Transfer()
        for spread in spreads:
            node = max(spread.per_node, key=holders.__getitem__)
            if (count := holders[node]) > 1:
                beside = (other.first for other in spreads if other.first.node == spread.first.node)
                hop = max((self.between(spread.first, other, count) for other in beside), key=_per_byte)
                within = max(within, _scaled(hop, (count - 1) / count / spread.degree), key=_per_byte)
        if len(holders) > 1:
            ring = sorted(holders)
            seconds, key = self._slowest_in_ring(ring, devices)
            latency = self._links[key].latency_seconds if key in self._links else 0.0
            seconds *= (len(ring) - 1) / len(ring)
            if len(islands) > 1:
                stream = self._links[key].bytes_per_second if key in self._links else BRIDGE_BYTES_PER_SECOND
                bridging = (len(islands) - 1) / len(islands) / (stream * min(islands.values()))
                seconds = max(seconds, self._factors.get(key, 1.0) * bridging)
                latency += TCCL_CALL_KERNELS * max(_kernel_seconds(spread.first) for spread in spreads)
            across = Transfer(seconds, (latency + NATIVE_LATENCY_SECONDS) * (len(ring) - 1).bit_length(), key)
        return Transfer(
            within.seconds_per_byte + across.seconds_per_byte,
            within.latency_seconds + across.latency_seconds,
            max(within, across, key=_per_byte).link,
        )

    def _slowest_in_ring(self, ring: Sequence[str], devices: Mapping[str, int]) -> tuple[float, str]:
        """The seconds for a byte, and the link. Each node has the share of its ``devices``."""
        pairs: Iterable[tuple[str, str]] = zip(ring, [*ring[1:], ring[0]], strict=True)
        if not (self._links or self._factors):  # Then only the nodes differ.
            slowest = min(range(len(ring)), key=lambda at: self._share(ring[at], "", devices[ring[at]]))
            pairs = [(ring[slowest - 1], ring[slowest])]
        hops = ((link_key(*pair), end) for pair in pairs for end in pair)
        return max((self._factors.get(key, 1.0) / self._share(end, key, devices[end]), key) for key, end in hops)

    def _device_rate(self, name: str, key: str, senders: int) -> float:
        """Of one device that has the share of ``senders``."""
        card = max(CARD_BYTES_PER_SECOND, self._share(name, key, 1))
        return min(card, self._share(name, key, senders))

    def _share(self, name: str, key: str, devices: int) -> float:
        node = self._nodes[name]
        if node.network_gbps:
            whole = node.network_gbps * 1e9 / 8 * (1 if key in self._links else LINK_EFFICIENCY)
        elif key in self._links:
            whole = self._links[key].bytes_per_second
        else:
            usual = node.usual_network_gbps * LINK_EFFICIENCY or ASSUMED_NETWORK_GBPS
            whole = self._usual_rate or usual * 1e9 / 8
        return whole * min(1.0, devices / len(node.devices))


def _link_traits(node: Node, device: Device) -> object:
    own = device.chip, device.profile, device.link_bytes_per_second, device.link_peers, device.through_host
    return own, device.library, device.library_version, node.network_gbps, node.usual_network_gbps, len(node.devices)


def _local_rate(device: Device, native: bool, members: int) -> float:
    if native and device.link_bytes_per_second:
        # In a full mesh each pair has a link of its own, so a small group uses only some of them.
        used = min(1.0, max(1, members - 1) / device.link_peers) if device.link_peers else 1.0
        return (
            device.link_bytes_per_second * LINK_EFFICIENCY * used / (THROUGH_HOST_COPIES if device.through_host else 1)
        )
    if device.chip == "cpu" and device.profile:
        return device.profile.memory_bytes_per_second / SHARED_MEMORY_PASSES
    return STAGING_BYTES_PER_SECOND


def _kernel_seconds(device: Device) -> float:
    return device.profile.kernel_seconds if device.profile else 0.0


def _per_byte(transfer: Transfer) -> float:
    return transfer.seconds_per_byte


def _scaled(transfer: Transfer, factor: float) -> Transfer:
    return Transfer(transfer.seconds_per_byte * factor, transfer.latency_seconds, transfer.link)
