"""The one way to ask a policy, for the live scheduler and the simulator alike.

Priorities, team shares and the queue of jobs that cannot be preempted are kept here, so that they hold under every
policy. The policy sees one priority at a time, and whatever is already decided appears to it as a settled job.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from operator import attrgetter

from uniorch.core.errors import UniOrchError
from uniorch.core.ledger import Ledger
from uniorch.core.ledger.node_packing import is_settled, place
from uniorch.core.scheduling import Allocation, Decision, Demand, Policy, Pool, Snapshot
from uniorch.core.shapes import can_run, copies_of, shape_of
from uniorch.hhem.scheduling.fair_share import claim_shares, hold_back
from uniorch.hhem.scheduling.wait_reasons import explain

_PROGRESS = ("remaining_steps", "done_steps", "held", "changed_seconds")
_job_terms = attrgetter(*(each.name for each in fields(Demand) if each.name not in _PROGRESS))


@dataclass(frozen=True)
class _Memory:
    allocations: Mapping[str, Allocation] = field(default_factory=dict)
    by_priority: Mapping[int, object] = field(default_factory=dict)
    # The last decision stands for as long as its terms do, and until its review.
    terms: object = None
    review_at_seconds: float = math.inf
    reasons: Mapping[str, str] = field(default_factory=dict)


def decide(policy: Policy, snapshot: Snapshot, *, reasons: bool = True) -> Decision:
    """A decision that can be carried out, with a reason for each job that waits unless ``reasons`` is false.

    Pass its ``memory`` on in the next snapshot. Raises UniOrchError if the policy fails or answers what cannot be.
    """
    memory = snapshot.memory if isinstance(snapshot.memory, _Memory) else _Memory()
    snapshot = _with_promises(snapshot, memory.allocations)
    terms = None if snapshot.in_rounds else _terms(policy, snapshot)
    if terms and terms == memory.terms and _stands(memory, snapshot):
        left = memory.review_at_seconds - snapshot.now_seconds
        why = explain(snapshot, memory.allocations, memory.reasons) if reasons else {}
        return Decision(memory.allocations, why, review_seconds=left if left < math.inf else None, memory=memory)
    jobs, barred = hold_back(snapshot)
    first = answer = _by_priority(policy, snapshot, jobs, {}, memory)
    claimed: dict[str, Allocation] = {}
    while claims := claim_shares(snapshot, jobs, answer.allocations, claimed):
        claimed |= claims
        answer = _by_priority(policy, snapshot, jobs, claimed, memory)
    allocations = dict(answer.allocations)
    if claimed or len({job.priority for job in jobs}) > 1:
        allocations = _tidy(snapshot, answer, claimed)
    review_seconds = min(filter(None, (first.review_seconds, answer.review_seconds)), default=None)
    memory = _Memory(
        allocations,
        first.memory if isinstance(first.memory, dict) else {},
        None if answer.forked else terms,
        snapshot.now_seconds + (review_seconds or math.inf),
        {**answer.reasons, **barred},
    )
    why = explain(snapshot, allocations, memory.reasons) if reasons else {}
    return Decision(allocations, why, answer.forked, review_seconds, memory)


def _terms(policy: Policy, snapshot: Snapshot) -> object:
    """All that a decision rests on, except what changes as it is carried out."""
    jobs = {job.id: (_job_terms(job), job.remaining_steps is None) for job in snapshot.jobs}
    return policy.name, dict(snapshot.capacity), dict(snapshot.quotas), dict(snapshot.chips), jobs


def _stands(memory: _Memory, snapshot: Snapshot) -> bool:
    return snapshot.now_seconds < memory.review_at_seconds - 1e-3 and all(
        job.held == memory.allocations.get(job.id) for job in snapshot.jobs if job.held
    )


def _with_promises(snapshot: Snapshot, promised: Mapping[str, Allocation]) -> Snapshot:
    """The snapshot in which a job on its way to the devices last decided holds them, so that decisions agree."""
    if not any(job.id in promised and not job.held for job in snapshot.jobs):
        return snapshot
    free = Counter(snapshot.capacity)
    for job in snapshot.jobs:
        free.subtract(job.held)
    jobs = []
    for job in snapshot.jobs:
        allocation = {} if job.held or not job.preemptible else promised.get(job.id, {})
        if allocation and all(free[pool] >= count for pool, count in allocation.items()):
            free.subtract(allocation)
            job = replace(job, held=allocation)
        jobs.append(job)
    return replace(snapshot, jobs=tuple(jobs))


def _settle(job: Demand, allocation: Allocation) -> Demand:
    return replace(job, held=allocation, preemptible=False)


def _by_priority(
    policy: Policy, snapshot: Snapshot, jobs: list[Demand], claimed: Mapping[str, Allocation], memory: _Memory
) -> Decision:
    settled = [job for job in snapshot.jobs if is_settled(job)]
    settled += [_settle(job, claimed[job.id]) for job in snapshot.jobs if job.id in claimed]
    tiers: dict[int, list[Demand]] = {}
    occupied: Counter[Pool] = Counter()
    for job in jobs:
        if job.id not in claimed:
            tiers.setdefault(job.priority, []).append(job)
            occupied.update(job.held)
    allocations = {job.id: job.held for job in settled}
    reasons: dict[str, str] = {}
    forked: set[str] = set()
    reviews, memories = [], {}
    devices = sum(snapshot.capacity.values())
    for priority, tier in sorted(tiers.items(), reverse=True):
        for job in tier:
            occupied.subtract(job.held)
        view = replace(snapshot, jobs=(*settled, *tier), occupied=+occupied, memory=memory.by_priority.get(priority))
        answer = _ask(policy, view)
        allocations |= answer.allocations
        reasons |= answer.reasons
        forked |= answer.forked
        reviews.append(answer.review_seconds)
        memories[priority] = answer.memory
        if priority == min(tiers) or sum(sum(each.values()) for each in allocations.values()) >= devices:
            break
        settled += [_settle(job, allocations[job.id]) for job in tier if job.id in allocations]
    return Decision(allocations, reasons, frozenset(forked), min(filter(None, reviews), default=None), memories)


def _ask(policy: Policy, snapshot: Snapshot) -> Decision:
    """The policy's answer for the jobs that are not settled, less what would displace those or pass a limit."""
    try:
        answer = policy.decide(snapshot)
        problem = _problem(snapshot, answer)
    except Exception as error:
        raise UniOrchError(f"policy '{policy.name}' failed: {type(error).__name__}: {error}") from error
    if problem:
        raise UniOrchError(f"policy '{policy.name}' gave an invalid decision: {problem}")
    ledger = Ledger(snapshot)
    kept = {}
    for job in sorted(ledger.jobs, key=lambda job: not job.held):
        if allocation := answer.allocations.get(job.id):
            settled, shape = _settle(job, dict(allocation)), shape_of(allocation)
            if ledger.fits(settled, shape):
                ledger.grant(settled, shape)
                kept[job.id] = settled.held
    reasons = {job.id: str(answer.reasons[job.id]) for job in ledger.jobs if answer.reasons.get(job.id)}
    return replace(answer, allocations=kept, reasons=reasons, forked=frozenset(answer.forked).intersection(kept))


def _problem(snapshot: Snapshot, answer: object) -> str | None:
    if not isinstance(answer, Decision) or not isinstance(answer.reasons, Mapping):
        return "it is not a Decision with a mapping of reasons"
    review = answer.review_seconds
    if review is not None and not (isinstance(review, Real) and 0 < float(review) < math.inf):
        return f"review_seconds is {review!r}, not a positive time"
    jobs = {job.id: job for job in snapshot.jobs}
    if unknown := (set(answer.allocations) | set(answer.forked)) - set(jobs):
        return f"there is no job {min(map(repr, unknown))}"
    used: Counter[Pool] = Counter()
    for name, allocation in answer.allocations.items():
        job = jobs[name]
        if not allocation or (is_settled(job) and allocation == job.held):
            continue
        for pool, count in allocation.items():
            if not isinstance(pool, Pool) or not isinstance(count, Integral) or int(count) < 1:
                return f"job {name} has {count!r} of {pool!r}, not a positive count of a Pool"
            used[pool] += int(count)
            if used[pool] > snapshot.capacity.get(pool, 0):
                return f"node {pool.node} has only {snapshot.capacity.get(pool, 0)} {pool.kind}"
        if name in answer.forked and not job.forkable:
            return f"job {name} has not agreed to be forked"
        parts = list(copies_of(allocation).values()) if name in answer.forked else [allocation]
        if (job.pinned and allocation != job.pinned) or not all(can_run(job, shape_of(part)) for part in parts):
            return f"job {name} cannot run on {shape_of(allocation)}"
    return None


def _tidy(snapshot: Snapshot, answer: Decision, claimed: Mapping[str, Allocation]) -> dict[str, Allocation]:
    """Joins several answers: claimants may borrow what is still idle, and no job changes nodes without need."""
    jobs = [_settle(job, answer.allocations[job.id]) if job.id in answer.forked else job for job in snapshot.jobs]
    ledger = Ledger(replace(snapshot, jobs=tuple(jobs)))
    for job in ledger.jobs:
        if job.id in answer.allocations:
            ledger.grant(job, shape_of(answer.allocations[job.id]))
    for job in ledger.jobs:
        if job.id in claimed and not ledger.full:
            ledger.improve(job)
    return place(ledger.snapshot, ledger.shapes, answer.allocations)
