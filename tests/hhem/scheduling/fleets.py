"""Short ways to write fleets and jobs, and seeded random ones."""

import random
from dataclasses import replace

import pytest

from uniorch.builtin.policies import uniorch_policies
from uniorch.core.scheduling import Demand, Pool, Quota, Snapshot
from uniorch.core.shapes import shape_of
from uniorch.hhem.decide import decide
from uniorch.hhem.simulation.engine import simulate
from uniorch.hhem.simulation.scenario import Assumptions, Scenario

POLICIES = {policy.name: policy for policy in uniorch_policies()}
every_policy = pytest.mark.parametrize("policy", POLICIES)
A100 = {"a100": {1: 1.0}}
V100 = {"v100": {1: 0.4}}


def fleet(per_node=4, **counts):
    return {
        Pool(f"{kind}-{first // per_node}", kind): min(per_node, count - first)
        for kind, count in counts.items()
        for first in range(0, count, per_node)
    }


def rigid(name, devices=1, speeds=A100, arrival=0.0, steps=1000.0, **fields):
    fields = {"remaining_steps": steps, "changed_seconds": arrival, **fields}
    return Demand(name, arrival, speeds, devices, devices, devices, **fields)


def elastic(name, most=64, speeds=A100 | V100, **fields):
    return replace(rigid(name, most, speeds, **{"mixed": True, "restart_seconds": 10, **fields}), min_devices=1)


def script(name, devices=1, speeds=A100, **fields):
    return rigid(name, devices, speeds, **{"steps": None, "preemptible": False, "balanced": False, **fields})


def ask(policy, capacity, *jobs, now=0.0, **fields):
    return decide(POLICIES.get(policy, policy), Snapshot(now, capacity, jobs, **fields))


def shapes(decision):
    return {name: shape_of(allocation) for name, allocation in decision.allocations.items()}


def play(policy, capacity, jobs, **assumed):
    """Each job's run, as real jobs would be scheduled."""
    jobs = tuple(sorted(jobs, key=lambda job: job.arrival_seconds))
    history = simulate(POLICIES[policy], Scenario(capacity, jobs, Assumptions(**{"rounds": False, **assumed})))
    return {run.job.id: run for run in history.runs}


def random_case(seed):
    """A small fleet with jobs of every sort, some of which can never run, and perhaps quotas."""
    draw = random.Random(seed)
    kinds = {"a": 1.0, "a/slow": 0.6, "b": 0.3}
    capacity = {
        Pool(f"n{node}", kind): draw.randint(1, 4)
        for node in range(draw.randint(1, 4))
        for kind in draw.sample(sorted(kinds), draw.randint(1, 2))
    }
    jobs = []
    for index in range(draw.randint(2, 9)):
        speeds = {
            kind: {count: kinds[kind] * draw.uniform(0.6, 1.4) * count**0.8 for count in draw.choice([[1], [1, 2, 4]])}
            for kind in draw.sample(sorted(kinds), draw.randint(1, 3))
        }
        job = rigid(
            f"j{index}",
            draw.choice([1, 1, 2, 3, 4, 6]),
            speeds,
            arrival=draw.choice([0, draw.uniform(0, 1500)]),
            steps=draw.uniform(20, 900),
            mixed=draw.random() < 0.5,
            balanced=draw.random() < 0.7,
            preemptible=draw.random() < 0.75,
            forkable=draw.random() < 0.5,
            team=draw.choice("xyz"),
            priority=draw.choice([0, 0, 0, 1, -1]),
            weight=draw.choice([1, 1, 5]),
            restart_seconds=draw.choice([0, 10]),
            sync_seconds=draw.choice([0, 0, 0.2]),
        )
        sort = draw.random()
        if sort < 0.4:
            least = {kind: draw.choice([1, 1.5, 3]) for kind in speeds} if sort < 0.15 else {}
            job = replace(job, min_devices=1, max_devices=job.devices * draw.choice([1, 8]), least=least)
        elif sort < 0.55:
            pools = draw.sample(sorted(capacity), min(len(capacity), draw.randint(1, 2)))
            pinned = {pool: draw.randint(1, capacity[pool]) for pool in pools}
            count = sum(pinned.values())
            speeds = {pool.kind: {1: 0.5} for pool in pools}
            job = replace(job, pinned=pinned, speeds=speeds, devices=count, min_devices=count, max_devices=count)
        jobs.append(job)
    quotas = {
        (team, chip): Quota(share := draw.randint(0, 3), draw.choice([None, None, share + draw.randint(0, 3)]))
        for team in "xy"
        for chip in "ab"
        if seed % 2
    }
    return Snapshot(0.0, capacity, tuple(jobs), quotas, {"a/slow": "a"})
