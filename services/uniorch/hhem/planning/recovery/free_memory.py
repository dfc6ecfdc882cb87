"""The memory that a plan leaves free, for mirrors and for the old state during a handover."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from uniorch.core.data_plane.mirrors import parks_state_on_host
from uniorch.core.plan import Plan
from uniorch.hhem.cost.mirrors import Mirrors, held_state_bytes, mirror_price
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.cost.rows import Row, optimizer_fractions
from uniorch.hhem.planning.shares import is_mixed


class FreeMemory:
    """The bytes that some rows leave free, on each device and in each pool that devices share.

    Rows ``at_rest`` hold no activations.
    """

    def __init__(self, cost: CostModel, rows: Sequence[Row], *, at_rest: bool = False) -> None:
        self.used: dict[str, float] = {}
        mixed = is_mixed(rows)
        for row, fraction in zip(rows, optimizer_fractions(rows), strict=True):
            for position, spread in enumerate(row.spreads):
                use = cost.memory(row.replica, position, fraction, mixed)
                size = use.total_bytes - (use.activation_bytes + use.logit_bytes if at_rest else 0)
                self.used.update((device, size) for group in spread.groups for device in group)
        devices = [cost.devices[name] for name in self.used]
        self._pool_of = {each.id: each.memory_pool for each in devices if each.memory_pool}
        self._sharers = Counter(self._pool_of.values())
        self._of_device = {each.id: float(each.memory_bytes) for each in devices}
        self._of_pool = {each.memory_pool: float(each.pool_bytes or each.memory_bytes) for each in devices}
        self.take_all(self.used)

    def take_all(self, sizes: Mapping[str, float]) -> bool:
        """Whether there was room for them."""
        for device, size_bytes in sizes.items():
            self.take(device, size_bytes)
        return all(self.on(device) >= 0 for device in sizes)

    def take(self, device: str, size_bytes: float) -> None:
        self._of_device[device] -= size_bytes
        if pool := self._pool_of.get(device):
            self._of_pool[pool] -= size_bytes

    def on(self, device: str) -> float:
        """If the device's pool were its alone."""
        pool = self._pool_of.get(device)
        return min(self._of_device[device], self._of_pool[pool]) if pool else self._of_device[device]

    def fair_part(self, device: str) -> float:
        """If those that share a pool take equal parts of what is left."""
        pool = self._pool_of.get(device)
        return min(self._of_device[device], self._of_pool[pool] / self._sharers[pool]) if pool else self.on(device)


def has_room_for_handover(cost: CostModel, old: Plan, rows: Sequence[Row], mirrors: Mirrors) -> bool:
    """Whether the new state fits beside the old, on the devices that cannot park that elsewhere."""
    if all(map(parks_state_on_host, old.devices)):
        return True
    free, held = FreeMemory(cost, rows, at_rest=True), held_state_bytes(cost, old)
    staying = {each.id: held[each.id] for each in old.devices if each.id in free.used and not parks_state_on_host(each)}
    return free.take_all(mirror_price(cost, rows, mirrors).memory_bytes) and free.take_all(staying)
