"""Device kinds: the groups of the fleet's devices that a policy may treat as equal."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

from uniorch.core.cluster import Device, Node
from uniorch.core.errors import UniOrchError
from uniorch.core.scheduling import Pool
from uniorch.hhem.cost.builder import narrowed
from uniorch.hhem.cost.catalogue import Catalogue

# Devices of one chip type whose measured speeds are closer than this are one kind. The planner sees the rest.
SPEED_TOLERANCE = 1.3


class DeviceKinds:
    """The kinds of all known devices that work and have a speed. Each kind's devices are in the order of their nodes.

    If there is a fabric, devices that are not on its ``leaves`` are of kinds of their own, which are ``outside``.
    """

    def __init__(self, nodes: Sequence[Node], catalogue: Catalogue, leaves: Collection[str] = ()) -> None:
        self.nodes: list[Node] = []
        self.troubles: list[str] = []
        for node in nodes:
            self.troubles += [f"{device.id}: {device.problem}" for device in node.devices if device.problem]
            try:
                self.nodes += map(catalogue.completed, narrowed([node], [d.id for d in node.devices if not d.problem]))
            except UniOrchError as error:
                self.troubles.append(str(error))
        self.devices = {device.id: device for node in self.nodes for device in node.devices}
        groups = list(_groups(self.devices.values(), leaves))
        several = Counter(group[0].chip for group in groups)
        self.members = {f"{g[0].chip} like {g[0].id}" if several[g[0].chip] > 1 else g[0].chip: g for g in groups}
        self.chips = {kind: members[0].chip for kind, members in self.members.items()}
        self.outside = {kind for kind, members in self.members.items() if members[0].node not in leaves}
        self.pools = {d.id: Pool(d.node, kind) for kind, members in self.members.items() for d in members}

    def allocation(self, devices: Iterable[str]) -> Counter[Pool]:
        return Counter(self.pools[device] for device in devices)


def flops_of(device: Device) -> float:
    assert device.profile is not None
    return device.profile.flops_per_second


def _groups(devices: Iterable[Device], leaves: Collection[str]) -> Iterable[list[Device]]:
    alike = defaultdict(list)
    for device in devices:
        alike[device.chip, device.node in leaves, 0 if device.memory_pool else device.memory_bytes >> 28].append(device)
    for members in alike.values():
        while members:
            slowest = max(map(flops_of, members)) / SPEED_TOLERANCE
            yield [device for device in members if flops_of(device) >= slowest]
            members = [device for device in members if flops_of(device) < slowest]
