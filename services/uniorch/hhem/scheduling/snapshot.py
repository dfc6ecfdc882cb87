"""The translation between the live fleet and a policy: jobs become demands, and allocations become devices."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from uniorch.core.cluster import Device
from uniorch.core.job import Job
from uniorch.core.scheduling import Allocation, Demand, Pool
from uniorch.hhem.execution.run import RESTART_SECONDS
from uniorch.hhem.scheduling.device_kinds import DeviceKinds
from uniorch.hhem.scheduling.throughputs import Needs
from uniorch.hhem.state.entry import Entry

# Each time that its devices turn out too small, a job is taken to need this much more.
GROWTH_PER_FAILURE = 1.3


def is_preemptible(entry: Entry) -> bool:
    asked = entry.work.scheduling.preemptible
    return isinstance(entry.work, Job) if asked is None else asked


def demand_of(entry: Entry, needs: Needs, kinds: DeviceKinds, held: Sequence[str], move_seconds: float) -> Demand:
    status, asked, pinned = entry.status, entry.work.scheduling, needs.pinned or entry.fallback
    fewest, most = (len(pinned),) * 2 if pinned else (needs.min_devices, needs.max_devices)
    if isinstance(entry.work, Job) and entry.work.recovery == "peers" and not (held or status.started_at):
        fewest = min(most, max(fewest, 2))  # It begins only where it can have mirrors.
    left, fastest = max(1, status.steps - status.step), max(needs.rates.values())
    growth = GROWTH_PER_FAILURE**entry.planning_failures
    least = {} if pinned else {kind: needs.least.get(kind, 1.0) * growth for kind in needs.rates}
    if asked.budget_seconds and needs.timed and fewest < most:
        least = _within_budget(least, needs, kinds, status.steps / asked.budget_seconds)
    return Demand(
        id=status.id,
        arrival_seconds=status.submitted_at,
        speeds={kind: {1: rate} for kind, rate in needs.rates.items()},
        devices=most,
        min_devices=fewest,
        max_devices=most,
        least={kind: count for kind, count in least.items() if count > 1},
        mixed=needs.mixed or bool(pinned),
        balanced=needs.balanced,
        pinned=kinds.allocation(pinned) if pinned else None,
        preemptible=is_preemptible(entry) and not (held and entry.record.forked),
        forkable=asked.fork and not pinned,
        team=status.team,
        priority=asked.priority,
        weight=asked.weight,
        remaining_steps=left if needs.timed and status.steps else None,
        done_steps=status.step if needs.timed else entry.run_seconds * fastest * (len(held) or fewest),
        held=kinds.allocation(held),
        changed_seconds=entry.changed_at,
        restart_seconds=move_seconds or RESTART_SECONDS,
    )


def _within_budget(least: Mapping[str, float], needs: Needs, kinds: DeviceKinds, rate: float) -> dict[str, float]:
    """An elastic job does not shrink below the speed at which it was admitted, as far as the fleet has that speed."""
    rates = sorted((each for kind, each in needs.rates.items() for _ in kinds.members[kind]), reverse=True)
    rate = min(rate, 0.99 * sum(rates[: needs.max_devices]))
    return {kind: max(count, rate / needs.rates[kind]) for kind, count in least.items()}


class FreeDevices:
    """The devices that no job holds. Those ``spoken_for`` by some layout are handed to others last."""

    def __init__(self, devices: Iterable[Device], kinds: DeviceKinds, spoken_for: Collection[str]) -> None:
        self._pools = kinds.pools
        self._places = {device: place for place, device in enumerate(kinds.devices)}
        self._free: dict[Pool, list[Device]] = defaultdict(list)
        for device in sorted(devices, key=lambda each: each.id in spoken_for):
            self._free[kinds.pools[device.id]].append(device)

    def take(self, allocation: Allocation, pinned: Sequence[str]) -> list[Device] | None:
        """In the fleet's order, which becomes that of the ranks. None while any of them is still held."""
        chosen = [
            device
            for pool, count in allocation.items()
            for device in [each for each in self._free[pool] if not pinned or each.id in pinned][:count]
        ]
        if len(chosen) < sum(allocation.values()):
            return None
        for device in chosen:
            self._free[self._pools[device.id]].remove(device)
        return sorted(chosen, key=lambda device: self._places[device.id])


def kept_without_restart(entry: Entry, target: Allocation, kinds: DeviceKinds) -> tuple[str, ...] | None:
    """The devices to keep, if ``target`` differs only in those that the job's plan has no use for."""
    held, plan = entry.status.devices, entry.status.plan
    used = plan.ranks.keys() if plan else set(held)
    room, kept = Counter(target), []
    for device in sorted(held, key=lambda each: each not in used):
        if room[kinds.pools[device]] > 0:
            room[kinds.pools[device]] -= 1
            kept.append(device)
        elif device in used:
            return None
    spurned = {kinds.pools[device].kind for device in held if device not in used}
    if any(count and pool.kind not in spurned for pool, count in room.items()):
        return None
    return tuple(device for device in held if device in kept)
