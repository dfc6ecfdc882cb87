"""The reasons why jobs wait, in the words that ``uniorch why`` shows."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from uniorch.core.ledger import Ledger
from uniorch.core.scheduling import Allocation, Demand, Snapshot
from uniorch.core.shapes import fewest, shape_of

_NAMED_JOBS = 3


def explain(snapshot: Snapshot, allocations: Mapping[str, Allocation], given: Mapping[str, str]) -> dict[str, str]:
    """A reason for each job without an allocation. That it can never fit, or is over a limit, outranks ``given``."""
    waiting = [job for job in snapshot.jobs if job.id not in allocations]
    if not waiting:
        return {}
    fleet = _Fleet(snapshot, allocations)
    return {
        job.id: fleet.impossible(job) or fleet.limited(job) or fleet.told(job, given.get(job.id, "")) or fleet.busy(job)
        for job in waiting
    }


class _Fleet:
    def __init__(self, snapshot: Snapshot, allocations: Mapping[str, Allocation]) -> None:
        self._snapshot = snapshot
        self._unlimited = Ledger.idle(replace(snapshot, quotas={}))
        # Each team's own jobs count against its limits, but take nothing from the fleet.
        self._limited = Ledger.idle(snapshot)
        self._used: Counter[tuple[str, str]] = Counter()
        self._free = Counter(self._unlimited.capacity)
        self._holders: dict[str, list[Demand]] = {}
        self._ahead: dict[tuple[object, ...], str] = {}
        self._teams = {job.id: job.team for job in snapshot.jobs}
        for job in snapshot.jobs:
            for kind, count in shape_of(allocations.get(job.id, {})).items():
                self._free[kind] -= count
                self._holders.setdefault(kind, []).append(job)
                self._used[job.team, self._chip(kind)] += count
        for (team, chip), count in self._used.items():
            if ("limit", team, chip) in self._limited.room:
                self._limited.room["limit", team, chip] -= count

    def _chip(self, kind: str) -> str:
        return self._snapshot.chips.get(kind, kind)

    def _kinds(self, job: Demand) -> list[str]:
        if job.pinned:
            return list(shape_of(job.pinned))
        return [kind for kind, table in job.speeds.items() if any(table.values())]

    def _needs(self, job: Demand) -> str:
        if job.pinned:
            parts = (f"{count} {self._chip(pool.kind)} on {pool.node}" for pool, count in job.pinned.items())
            return f"needs {' and '.join(parts)}"
        parts = (f"{fewest(job, kind)} {self._chip(kind)}" for kind in self._kinds(job))
        mix = ", or a mix" if job.mixed and len(job.speeds) > 1 and job.max_devices > 1 else ""
        return f"needs {' or '.join(dict.fromkeys(parts)) or 'a chip type that it can use'}{mix}"

    def _count(self, job: Demand, counts: Mapping[str, int]) -> str:
        chips: Counter[str] = Counter()
        for kind in self._kinds(job):
            chips[self._chip(kind)] += max(0, counts.get(kind, 0))
        return ", ".join(f"{count} {chip}" for chip, count in chips.items() if count) or "none"

    def impossible(self, job: Demand) -> str | None:
        if self._unlimited.has_room(job):
            return None
        if job.pinned:
            return f"{self._needs(job)}, which are not all in service"
        split = [self._chip(kind) for kind in self._kinds(job) if kind in self._unlimited.capacity]
        unequal = ", of unequal speeds" if len(set(split)) < len(split) and not job.mixed else ""
        return f"{self._needs(job)}, but the fleet has {self._count(job, self._unlimited.capacity)}{unequal}"

    def limited(self, job: Demand) -> str | None:
        if not self._snapshot.quotas or self._limited.has_room(job):
            return None
        limits = (
            f"{quota.limit} {chip} (it uses {self._used[job.team, chip]})"
            for chip in dict.fromkeys(map(self._chip, self._kinds(job)))
            if (quota := self._snapshot.quotas.get((job.team, chip))) and quota.limit is not None
        )
        return f"{self._needs(job)}, but the quota of team '{job.team}' is limited to {', '.join(limits)}"

    def told(self, job: Demand, reason: str) -> str:
        """A policy's reason, without the ids of other teams' jobs."""

        def seen(word: re.Match[str]) -> str:
            return word[0] if self._teams.get(word[0], job.team) == job.team else "another team's job"

        return re.sub(r"[\w-]+", seen, reason) if reason else ""

    def busy(self, job: Demand) -> str:
        key = (job.team, job.priority, *self._kinds(job))
        if key not in self._ahead:
            holders = {each.id: each for kind in self._kinds(job) for each in self._holders.get(kind, ())}
            names = [each.id for each in holders.values() if each.team == job.team][:_NAMED_JOBS]
            rest = len(holders) - len(names)
            if names:
                who = ", ".join(names) + (f" and {rest} more" if rest else "")
            else:
                who = "another team's job" if rest == 1 else f"{rest} jobs of other teams"
            higher = " (higher priority)" if all(each.priority > job.priority for each in holders.values()) else ""
            ahead = f"ahead of it: {who}{higher}" if holders else "the policy has not chosen it yet"
            self._ahead[key] = f"free: {self._count(job, self._free)}; {ahead}"
        return f"{self._needs(job)}; {self._ahead[key]}"
