"""The discrete-event simulator, which advances time from one decision to the next."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from uniorch.core.errors import LimitError
from uniorch.core.scheduling import ROUND_SECONDS, Allocation, Demand, Policy, Snapshot
from uniorch.core.shapes import steps_per_second
from uniorch.hhem.scheduling.decision import decide
from uniorch.hhem.simulation.scenario import Scenario

MAX_DECISIONS = 300_000
_TICK_SECONDS = 1e-6


class Span(NamedTuple):
    start_seconds: float
    end_seconds: float
    allocation: Allocation


@dataclass
class JobHistory:
    """What became of one job. ``job`` is as it arrived."""

    job: Demand
    spans: list[Span] = field(default_factory=list)
    finish_seconds: float | None = None
    starts: int = 0
    was_forked: bool = False


@dataclass(frozen=True)
class History:
    runs: list[JobHistory]
    in_rounds: bool


class _Active:
    def __init__(self, run: JobHistory) -> None:
        self.run = run
        self.steps_left = run.job.remaining_steps or 0.0
        self.held: Allocation = {}
        self.speed = 0.0
        self.restart_left_seconds = 0.0
        self.changed_seconds = run.job.arrival_seconds
        self._demand: Demand | None = None

    def demand(self, *, hide_size: bool) -> Demand:
        if self.held or not self._demand or self._demand.held:
            self._demand = replace(
                self.run.job,
                remaining_steps=None if hide_size else self.steps_left,
                done_steps=(self.run.job.remaining_steps or 0.0) - self.steps_left,
                held=self.held,
                changed_seconds=self.changed_seconds,
            )
        return self._demand

    def assign(self, now: float, allocation: Allocation, *, forked: bool) -> None:
        if allocation != self.held:
            self.held, self.changed_seconds = allocation, now
            self.restart_left_seconds = self.run.job.restart_seconds
            self.run.starts += bool(allocation)
        self.run.was_forked |= forked
        self.speed = steps_per_second(self.run.job, allocation, forked=forked) if allocation else 0.0

    def seconds_to_finish(self) -> float:
        return self.restart_left_seconds + self.steps_left / self.speed

    def seconds_in_round(self) -> float:
        """A round holds whole steps only, unless it is too short for one."""
        steps = math.floor(self.speed * (ROUND_SECONDS - self.restart_left_seconds))
        seconds = self.restart_left_seconds + steps / self.speed if steps > 0 else ROUND_SECONDS
        return min(seconds, self.seconds_to_finish())

    def work(self, now: float, seconds: float) -> None:
        if seconds >= self.seconds_to_finish() - _TICK_SECONDS:
            self.run.finish_seconds = now + seconds
        restarting = min(seconds, self.restart_left_seconds)
        self.restart_left_seconds -= restarting
        self.steps_left -= (seconds - restarting) * self.speed
        spans = self.run.spans
        goes_on = spans and self.changed_seconds < now and spans[-1].allocation == self.held
        spans.append(Span(spans.pop().start_seconds if goes_on else now, now + seconds, self.held))


def simulate(policy: Policy, scenario: Scenario) -> History:
    """The scenario's history under a policy. Every start, the first too, holds its devices for the restart time."""
    assumed = scenario.assumptions
    in_rounds = policy.in_rounds if assumed.rounds is None else assumed.rounds
    runs = [JobHistory(job) for job in scenario.jobs]
    coming = deque(runs)
    active: list[_Active] = []
    now, memory = 0.0, None
    for _ in range(MAX_DECISIONS):
        if not active:
            if not coming:
                return History(runs, in_rounds)
            now = max(now, coming[0].job.arrival_seconds)
        while coming and coming[0].job.arrival_seconds <= now + _TICK_SECONDS:
            active.append(_Active(coming.popleft()))
        jobs = tuple(each.demand(hide_size=assumed.hide_sizes) for each in active)
        snapshot = Snapshot(now, scenario.capacity, jobs, memory=memory, in_rounds=in_rounds)
        decision = decide(policy, snapshot, reasons=False)
        for each in active:
            name = each.run.job.id
            each.assign(now, decision.allocations.get(name, {}), forked=name in decision.forked)
        running = [each for each in active if each.held]
        pause = min(decision.review_seconds or math.inf, coming[0].job.arrival_seconds - now if coming else math.inf)
        if not running and pause == math.inf:
            # Nothing would ever happen again. Like Gavel, have the policy start afresh once.
            if memory is None:
                return History(runs, in_rounds)
            memory = None
            continue
        if in_rounds and running:
            turns = [each.seconds_in_round() for each in running]
        else:
            turns = [min([pause, *(each.seconds_to_finish() for each in running)])] * len(running)
        for each, seconds in zip(running, turns, strict=True):
            each.work(now, seconds)
        now, memory = now + max(turns, default=pause), decision.memory
        active = [each for each in active if each.run.finish_seconds is None]
    raise LimitError(
        f"policy '{policy.name}' has not finished the trace after {MAX_DECISIONS:,} decisions "
        f"({now / 86400:,.0f} simulated days); use a shorter trace, more GPUs or a shorter restart time"
    )
