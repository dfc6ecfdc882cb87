"""The fabric's layout: each team's numbers and each node's plan, as pure functions of a fabric file."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from ipaddress import IPv4Network

from uniorch.core.fabric import MAX_VNI, VXLAN_OVERHEAD_BYTES, Neighbor, Network, NodePlan, Overlay
from uniorch.core.fabric.file import FabricFile


@dataclass(frozen=True)
class Layout:
    """The fabric's description, with the numbers allocated for it.

    A team has a VNI and a subnet, the latter as its first address. A leaf has one host number in all subnets.
    Teams and leaves that have left keep theirs. ``leaving`` are the nodes that have yet to remove their part.
    """

    spec: FabricFile | None = None
    vnis: dict[str, int] = field(default_factory=dict)
    subnets: dict[str, int] = field(default_factory=dict)
    hosts: dict[str, int] = field(default_factory=dict)
    leaving: tuple[str, ...] = ()

    @cached_property
    def agents(self) -> list[str]:
        return self.spec.agents if self.spec else []

    @cached_property
    def leaves(self) -> dict[str, str]:
        """Their addresses in the underlay, by name."""
        return {leaf.name: leaf.address for leaf in self.spec.leaves} if self.spec else {}

    @cached_property
    def networks(self) -> dict[str, Network]:
        if not (spec := self.spec):
            return {}
        subnets = {team: str(IPv4Network((self.subnets[team], spec.prefix_length))) for team in spec.teams}
        return {
            team: Network(team, self.vnis[team], subnets[team], spec.mtu - VXLAN_OVERHEAD_BYTES) for team in subnets
        }

    def underlay_addresses(self, names: Collection[str]) -> set[str]:
        nodes = (*self.spec.spines, *self.spec.leaves) if self.spec else ()
        return {node.address for node in nodes if node.name in names}

    def changed_to(self, spec: FabricFile | None) -> Layout:
        staying = spec.agents if spec else []
        leaving = tuple(sorted({*self.leaving, *self.agents}.difference(staying)))
        if spec is None:
            return Layout(None, self.vnis, self.subnets, self.hosts, leaving)
        pool = IPv4Network(spec.pool)
        subnets = range(int(pool.network_address), int(pool.broadcast_address), 1 << (32 - spec.prefix_length))
        return Layout(
            spec,
            allocate(self.vnis, spec.teams, range(spec.first_vni, MAX_VNI + 1)),
            allocate(self.subnets, spec.teams, subnets),
            allocate(self.hosts, [leaf.name for leaf in spec.leaves], range(1, spec.leaves_per_subnet + 1)),
            leaving,
        )

    def overlay(self, team: str, leaf: str) -> Overlay:
        subnet = IPv4Network(self.networks[team].subnet)
        return Overlay(team, self.vnis[team], str(subnet[self.hosts[leaf]]), subnet.prefixlen)

    def plan(self, node: str) -> NodePlan | None:
        """Every leaf peers with every spine."""
        if not (spec := self.spec) or node not in self.agents:
            return None
        spines, leaves = {spine.name: spine.address for spine in spec.spines}, self.leaves
        peers = {**(spines if node in leaves else {}), **(leaves if node in spines else {})}
        peers.pop(node, None)
        return NodePlan(
            driver=spec.driver,
            driver_options=spec.driver_options,
            address=leaves.get(node) or spines[node],
            spine=node in spines,
            asn=spec.asn,
            mtu=spec.mtu,
            bgp_port=spec.bgp_port,
            vxlan_port=spec.vxlan_port,
            neighbors=tuple(Neighbor(name, address, name in spines, name in leaves) for name, address in peers.items()),
            overlays=tuple(self.overlay(team, node) for team in spec.teams if node in leaves),
            vteps=tuple(address for name, address in leaves.items() if name != node and node in leaves),
        )

    def cut_off_by(self, new: Layout) -> set[str]:
        """The teams whose running jobs might not survive the change."""
        old_spec, new_spec = self.spec, new.spec
        if (
            not old_spec
            or not new_spec
            or (old_spec.driver, old_spec.vxlan_port) != (new_spec.driver, new_spec.vxlan_port)
            or any((new.leaves.get(n), new.hosts.get(n)) != (at, self.hosts[n]) for n, at in self.leaves.items())
        ):
            return set(self.networks)
        return {team for team, network in self.networks.items() if new.networks.get(team) != network}


def allocate(held: Mapping[str, int], wanted: Sequence[str], numbers: range) -> dict[str, int]:
    """A number for each name. None changes while it is in range, and a former name's is reused as a last resort."""
    kept = {name: number for name, number in held.items() if number in numbers}
    taken, present = set(kept.values()), set(wanted)
    unused = (number for number in numbers if number not in taken)
    reclaimed = (kept.pop(name) for name in list(kept) if name not in present)
    free = itertools.chain(unused, reclaimed)
    for name in wanted:
        if name not in kept:
            kept[name] = next(free)
    return kept
