"""What holds at every decision of every policy, while random jobs arrive, run and end."""

import itertools
import os
from collections import Counter
from dataclasses import replace

import pytest

from tests.hhem.scheduling.fleets import POLICIES, every_policy, play, random_case
from uniorch.core.scheduling import Pool
from uniorch.core.shapes import copies_of, shape_of
from uniorch.hhem.decide import decide
from uniorch.hhem.simulation import engine

CASES = int(os.environ.get("UNIORCH_TEST_SCHEDULING_CASES", "24"))


def is_complete(job, allocation):
    if job.pinned:
        return allocation == job.pinned
    shape = shape_of(allocation)
    return (
        job.min_devices <= sum(shape.values()) <= job.max_devices
        and set(shape) <= set(job.speeds)
        and (job.mixed or len(shape) == 1)
        and sum(count / job.least.get(kind, 1) for kind, count in shape.items()) >= 1 - 1e-9
    )


def fits(snapshot, allocations):
    pools, teams = Counter(), Counter()
    for job in snapshot.jobs:
        for pool, count in allocations.get(job.id, {}).items():
            pools[pool] += count
            teams[job.team, snapshot.chips.get(pool.kind, pool.kind)] += count
    limits = {key: quota.limit for key, quota in snapshot.quotas.items() if quota.limit is not None}
    return all(count <= snapshot.capacity[pool] for pool, count in pools.items()) and all(
        teams[key] <= limit for key, limit in limits.items()
    )


def is_feasible(case, job):
    """By trying every number of each kind."""
    if job.pinned:
        return fits(case, {job.id: job.pinned})
    kinds = shape_of(case.capacity)
    case = replace(case, capacity={Pool("", kind): count for kind, count in kinds.items()})
    for counts in itertools.product(*(range(count + 1) for count in kinds.values())):
        allocation = {pool: count for pool, count in zip(case.capacity, counts, strict=True) if count}
        if is_complete(job, allocation) and fits(case, {job.id: allocation}):
            return True
    return False


def check(snapshot, decision):
    assert fits(snapshot, decision.allocations)
    for job in snapshot.jobs:
        allocation = decision.allocations.get(job.id)
        assert bool(allocation) != bool(decision.reasons.get(job.id))
        if job.held and not job.preemptible:
            assert allocation == job.held
        if job.id in decision.forked:
            assert job.forkable
            assert all(is_complete(job, copy) for copy in copies_of(allocation).values())
        elif allocation:
            assert is_complete(job, allocation)
        elif job.held:
            assert not fits(snapshot, {**decision.allocations, job.id: job.held}), "preempted for nobody"


@every_policy
def test_decisions_are_possible_and_every_feasible_job_ends(policy, monkeypatch):
    for seed in range(CASES):
        case = random_case(seed)

        def checked(policy, snapshot, case=case, **_):
            snapshot = replace(snapshot, quotas=case.quotas, chips=case.chips)
            decision = decide(policy, snapshot)
            check(snapshot, decision)
            return decision

        monkeypatch.setattr(engine, "decide", checked)
        runs = play(policy, case.capacity, case.jobs, hide_sizes=seed % 3 == 0)
        ended = {name for name, run in runs.items() if run.finish_seconds is not None}
        assert ended == {job.id for job in case.jobs if is_feasible(case, job)}, f"seed {seed}"


@every_policy
@pytest.mark.parametrize("arrived", [True, False], ids=["carried out", "while jobs save"])
def test_the_next_decision_agrees(policy, arrived):
    for seed in range(CASES):
        case = random_case(seed)
        early = decide(POLICIES[policy], replace(case, now_seconds=1400, jobs=case.jobs[::2]))
        case = replace(holding(case, early.allocations), now_seconds=1500, memory=early.memory)
        first = decide(POLICIES[policy], case)
        assert decide(POLICIES[policy], case).allocations == first.allocations
        staying = {job.id: job.held for job in case.jobs if first.allocations.get(job.id) == job.held}
        after = replace(holding(case, first.allocations if arrived else staying), memory=first.memory)
        assert decide(POLICIES[policy], after).allocations == first.allocations, f"seed {seed}"


def holding(snapshot, allocations):
    def update(job):
        held = allocations.get(job.id, {})
        return replace(job, held=held, changed_seconds=job.changed_seconds if held == job.held else 1500)

    return replace(snapshot, jobs=tuple(map(update, snapshot.jobs)))
