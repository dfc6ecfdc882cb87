"""The accounts of ``uniorch usage``, as a table, JSON or CSV."""

from __future__ import annotations

import csv
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from uniorch.cli.output.terminal import make_console, make_table, print_json
from uniorch.core.errors import InputError, suggest
from uniorch.core.formats.units import parse_duration
from uniorch.core.status import Usage

KEYS = ("team", "user", "chip")
FIGURES = ("device_hours", "waiting_hours", "fault_hours")


def keys_of(text: str) -> list[str]:
    keys = list(dict.fromkeys(text.lower().replace(",", " ").split()))
    for key in keys or [""]:
        if key not in KEYS:
            raise InputError(f"--by: there is no '{key:.40}'; {suggest(key, KEYS)}")
    return keys


def period_of(since: str | None, until: str | None) -> dict[str, float]:
    period = {"since": _moment("--since", since) if since else 0.0}
    period["until"] = _moment("--until", until) if until else time.time()
    if period["since"] >= period["until"]:
        raise InputError("--since: should come before --until, which without the flag is now")
    return period


def summed(usage: Iterable[Usage], keys: Sequence[str]) -> list[dict[str, Any]]:
    rows: dict[tuple[str, ...], dict[str, Any]] = {}
    for each in usage:
        names = {key: getattr(each, key) for key in keys}
        row = rows.setdefault(tuple(names.values()), {**names, **dict.fromkeys(FIGURES, 0.0)})
        for figure in FIGURES:
            row[figure] += getattr(each, figure)
    return [rows[key] for key in sorted(rows)]


def show(
    rows: Sequence[dict[str, Any]], keys: Sequence[str], period: dict[str, float], *, as_json: bool, as_csv: bool
) -> None:
    if as_json:
        print_json({**period, "usage": rows})
    elif as_csv:
        writer = csv.writer(sys.stdout)
        writer.writerow([*keys, *FIGURES])
        writer.writerows([*(as_text(row[key]) for key in keys), *(f"{row[f]:.6f}" for f in FIGURES)] for row in rows)
    elif rows:
        total = {
            **dict.fromkeys(keys, ""),
            keys[0]: "all",
            **{each: sum(row[each] for row in rows) for each in FIGURES},
        }
        cells = ([*(row[key] for key in keys), *(f"{row[f]:,.3f}" for f in FIGURES)] for row in (*rows, total))
        headers = (*keys, "device-hours", "hours waited", "hours lost to faults")
        make_console().print(make_table(headers, cells, left_columns=len(keys)))
    else:
        print("No job ran or waited in that period.")


def as_text(name: str) -> str:
    """A spreadsheet would take =A1 for a formula, and 007 or TRUE for a value."""
    is_plain = not name or (name[0].isalpha() and name.lower() not in ("true", "false"))
    return name if is_plain else f"'{name}"


def _moment(flag: str, text: str) -> float:
    """In this machine's time zone, unless it names another."""
    with suppress(ValueError, OverflowError, OSError):
        return max(1.0, datetime.fromisoformat(text.strip().upper().replace("Z", "+00:00")).timestamp())
    with suppress(ValueError):
        return max(1.0, time.time() - parse_duration(text))
    raise InputError(f"{flag}: '{text:.40}' is no time; write it like 2026-03-01, 2026-03-01T08:00 or 30d")
