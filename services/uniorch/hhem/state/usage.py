"""Accounting: the spans of time in which jobs held devices, waited, or were set back by faults."""

from __future__ import annotations

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from uniorch.core.status import JobStatus, Usage
from uniorch.hhem.state.database import read_only


class Span(NamedTuple):
    kind: Literal["device", "waiting", "fault"]
    began_at: float
    ended_at: float


class Row(NamedTuple):
    team: str
    user: str
    chip: str
    kind: str
    weight: float
    began_at: float
    ended_at: float


def rows_of(status: JobStatus, span: Span, chips: Mapping[str, int]) -> Iterator[Row]:
    """``chips`` counts the devices that the span is about."""
    total = 1 if span.kind == "device" else sum(chips.values())
    for chip, count in (chips or {"": 1}).items() if span.ended_at > span.began_at else ():
        yield Row(status.team, status.user, chip, span.kind, count / (total or 1), span.began_at, span.ended_at)


def record(db: sqlite3.Connection, rows: Iterable[Row]) -> None:
    db.executemany("INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?)", rows)


def totals(path: Path, team: str | None, since: float, until: float, now: float, current: Iterable[Row]) -> list[Usage]:
    """Blocks. ``current`` are the spans that had not ended by ``now``."""
    query = (
        "SELECT team, user, chip, kind, total(weight * (min(ended_at, :until) - max(began_at, :since))) FROM usage "
        "WHERE ended_at > :since AND ended_at <= :now AND began_at < :until AND team = coalesce(:team, team) "
        "GROUP BY 1, 2, 3, 4"
    )
    with read_only(path) as db:
        sums = db.execute(query, {"team": team, "since": since, "until": until, "now": now}).fetchall()
    for row in current:
        if (seconds := min(row.ended_at, until) - max(row.began_at, since)) > 0 and team in (None, row.team):
            sums.append((*row[:4], row.weight * seconds))
    hours: defaultdict[tuple[str, str, str], defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    for own_team, user, chip, kind, seconds in sums:
        hours[own_team, user, chip][kind] += seconds / 3600
    return [Usage(*key, each["device"], each["waiting"], each["fault"]) for key, each in sorted(hours.items())]
