"""Given which devices form which stages of which replicas, chooses everything else."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from uniorch.core.job import Sharding
from uniorch.core.plan import Replica
from uniorch.hhem.cost.batch_split import split_samples
from uniorch.hhem.cost.mirrors import Mirrors
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.cost.step import Row, estimate_step, optimizer_fractions
from uniorch.hhem.planning.cut import Room, fit_replica, leanest, microbatch_sizes
from uniorch.hhem.planning.shares import Shortfall, budgets_of, is_cramped, is_mixed, shortfall_of, ways_to_share

MAX_POLISH_ROUNDS = 8
# Under full sharding, shares depart from those by free memory only for this gain.
OTHER_SHARES_MARGIN = 1.01


@dataclass(frozen=True)
class Candidate:
    """One with a ``shortfall`` does not fit, and takes for ever. ``open_rows`` are what it was tuned from."""

    rows: tuple[Row, ...]
    seconds: float
    shortfall: Shortfall | None = None
    open_rows: tuple[Row, ...] = ()
    sharding: Sharding = "optimizer"
    mirrors: Mirrors = field(default_factory=dict)

    @property
    def device_count(self) -> int:
        return sum(row.copies * len(row.replica.devices) for row in self.rows)

    @property
    def has_idle(self) -> bool:
        """Whether some replica has no sample, and so only holds its share."""
        return any(row.samples < row.copies for row in self.rows)


def tune(cost: CostModel, open_rows: Sequence[Row], *, split: bool, thorough: bool = False) -> Candidate:
    """Fills in what is 0 in the rows, and with ``split`` their samples too.

    Devices that share memory are first allowed all of it each, and if their sum is then too much, equal parts.
    ``thorough`` costs time in proportion to the batch.
    """
    speeds = [speed_of(cost, row) for row in open_rows]
    if split:
        totals = split_samples(cost.job.global_batch_size, _copies(open_rows), lambda row, count: count / speeds[row])
        open_rows = [row.with_samples(total) for row, total in zip(open_rows, totals, strict=True)]
    sharers = sum((spread.pools for row in open_rows for spread in row.spreads), Counter[str]())
    divisions, mixed = [Counter[str](), sharers] if sharers else [Counter[str]()], is_mixed(open_rows)
    fully = cost.sharding == "full"

    def fitted(shared: Sequence[Row], *, few_rounds: bool) -> Candidate | None:
        for division in divisions:
            rooms = [
                Room(budgets_of(row, division), fraction, mixed, few_rounds)
                for row, fraction in zip(shared, optimizer_fractions(shared), strict=True)
            ]
            rows = _fit_rows(cost, shared, rooms, split=split, thorough=thorough)
            if rows and few_rounds:
                rows = _in_proportion(cost, shared, rows, rooms)
            if rows and not (sharers and shortfall_of(cost, rows)):
                return Candidate(tuple(rows), estimate_step(cost, rows).seconds, None, tuple(open_rows), cost.sharding)
        return None

    best = None
    for shares in ways_to_share(cost, open_rows, speeds, sharers):
        shared = [row.with_share(share) for row, share in zip(open_rows, shares, strict=True)]
        found = fitted(shared, few_rounds=False)
        if found and not fully:
            return found
        if found and is_cramped(cost, found.rows):  # Each further micro-batch gathers all weights again.
            found = min(found, fitted(shared, few_rounds=True) or found, key=lambda each: each.seconds)
        if found and (best is None or found.seconds * OTHER_SHARES_MARGIN < best.seconds):
            best = found
        hopeless = fully and not best and all(len(row.spreads) == 1 for row in open_rows)
        if hopeless or (best and not is_cramped(cost, best.rows)):
            break
    if best:
        return best
    lean = tuple(replace(row, replica=leanest(cost, row.replica)) for row in shared)
    shortfall = shortfall_of(cost, lean)
    seconds = math.inf if shortfall else estimate_step(cost, lean).seconds
    return Candidate(lean, seconds, shortfall, tuple(open_rows), cost.sharding)


def polish(cost: CostModel, candidate: Candidate) -> Candidate:
    """Tries single changes against the whole step's time, of which fitting one replica sees only its own pass."""
    cost = cost.with_sharding(candidate.sharding)
    best = min(candidate, tune(cost, candidate.open_rows, split=True, thorough=True), key=lambda each: each.seconds)
    for _ in range(MAX_POLISH_ROUNDS):
        trials = (tune(cost, rows, split=False) for rows in _changes(cost, best.rows))
        better = min(trials, key=lambda each: each.seconds, default=best)
        if better.seconds >= best.seconds * (1 - 1e-6):
            break
        best = better
    return replace(best, open_rows=candidate.open_rows)


def _fit_rows(
    cost: CostModel, rows: Sequence[Row], rooms: Sequence[Room], *, split: bool, thorough: bool
) -> list[Row] | None:
    @cache
    def fitted(index: int, samples: int) -> Replica | None:
        return fit_replica(cost, replace(rows[index].replica, samples=samples), rooms[index])

    def seconds(index: int, samples: int) -> float:
        replica = fitted(index, samples if thorough else rows[index].replica.samples)
        return cost.pass_seconds(replica, samples) if replica else math.inf

    if not all(fitted(index, row.replica.samples) for index, row in enumerate(rows)):
        return None
    totals = split_samples(cost.job.global_batch_size, _copies(rows), seconds) if split else [r.samples for r in rows]
    replicas = [fitted(index, -(-total // rows[index].copies)) for index, total in enumerate(totals)]
    found = [Row(each, row.spreads, total) for each, row, total in zip(replicas, rows, totals, strict=True) if each]
    return found if len(found) == len(rows) else None


def _in_proportion(cost: CostModel, open_rows: Sequence[Row], rows: Sequence[Row], rooms: Sequence[Room]) -> list[Row]:
    """Replicas in lock step all run the most rounds that any needs. Smaller micro-batches may spare recomputation."""
    rounds, found = max(row.replica.microbatch_count(row.replica.samples) for row in rows), []
    for opened, row, room in zip(open_rows, rows, rooms, strict=True):
        smaller = None
        if len(row.spreads) == 1 and not (opened.replica.microbatch_size or cost.job.microbatch_size):
            size = max(1, -(-row.replica.samples // max(1, rounds)))
            smaller = fit_replica(cost, replace(row.replica, microbatch_size=size), room)
        found.append(replace(row, replica=smaller or row.replica))
    return found


def _changes(cost: CostModel, rows: Sequence[Row]) -> Iterator[list[Row]]:
    def changed(*replacements: tuple[int, Row]) -> list[Row]:
        return [dict(replacements).get(index, row) for index, row in enumerate(rows)]

    for index, row in enumerate(rows):
        replica, stages = row.replica, row.replica.stages
        for size in microbatch_sizes(cost, replace(replica, microbatch_size=0)):
            yield changed((index, replace(row, replica=replace(replica, microbatch_size=size))))
        reopened = replace(replica, microbatch_size=0, interleave=0)
        for giver, taker in itertools.permutations(range(len(stages)), 2):
            if stages[giver].layers > 1:
                moved = (replace(s, layers=s.layers - (i == giver) + (i == taker)) for i, s in enumerate(stages))
                yield changed((index, replace(row, replica=replace(reopened, stages=tuple(moved)))))
    # Replicas of one speed set the pace together, so a size helps only all of them. The others may have to make room.
    speeds = [speed_of(cost, row) for row in rows]
    for speed in [speed for speed, count in Counter(speeds).items() if count > 1]:
        for size in microbatch_sizes(cost, replace(rows[speeds.index(speed)].replica, microbatch_size=0)):
            yield [_reopened(row, size if own == speed else 0) for row, own in zip(rows, speeds, strict=True)]
    for (giver, a), (taker, b) in itertools.permutations(enumerate(rows), 2):
        if a.samples > a.copies:
            pair = ((giver, a, -1), (taker, b, 1))
            yield changed(*((i, _reopened(row).with_samples(row.samples + by)) for i, row, by in pair))


def _reopened(row: Row, microbatch_size: int = 0) -> Row:
    return replace(row, replica=replace(row.replica, microbatch_size=microbatch_size, interleave=0))


def _copies(rows: Sequence[Row]) -> list[int]:
    return [row.copies for row in rows]


def speed_of(cost: CostModel, row: Row) -> float:
    """Samples a second of one replica, if it never waited."""
    return sum(1 / cost.sample_seconds(stage.devices, stage.precision, 1) for stage in row.replica.stages)
