"""The file of how fast each type of job runs: Gavel's JSON, or CSV with a header."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from uniorch.core.errors import InputError
from uniorch.core.formats.files import read_json, read_text
from uniorch.hhem.simulation.trace import MAX_TRACE_BYTES, csv_rows, read_number, type_key

# Steps a second of the whole job, by type of job, chip and number of devices.
Throughputs = dict[str, dict[str, dict[int, float]]]

_COLUMNS = ("chip", "job_type", "gpus", "steps_per_second")
_GAVEL_KEY = re.compile(r"""\(\s*u?(['"])(.*)\1\s*,\s*(\d+)\s*\)""")
_SLOWEST = 1e-9


def read_throughputs(path: Path) -> Throughputs:
    text = read_text(path, MAX_TRACE_BYTES)
    is_json = text.lstrip().startswith(("{", "[")) or path.suffix.lower() == ".json"
    table: Throughputs = {}
    for place, row in _gavel_rows(path) if is_json else csv_rows(path, text, _COLUMNS):
        speeds = table.setdefault(type_key(row["job_type"]), {}).setdefault(type_key(row["chip"]), {})
        count = int(read_number(place, "gpus", row["gpus"], least=1, whole=True))
        speed = read_number(place, "steps_per_second", row["steps_per_second"])
        speed = speed if speed >= _SLOWEST else 0.0
        if speeds.setdefault(count, speed) != speed:
            raise InputError(f"{place}: this chip, job type and count already have another speed; keep one of the two")
    if not table:
        raise InputError(f"{path}: holds no speeds; see docs/policies.md for the forms of this file")
    return table


def _gavel_rows(path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    for chip, entries in read_json(path).items():
        if not isinstance(entries, dict):
            raise InputError(f"{path}: {chip:.60}: should hold an object of jobs; see docs/policies.md for the form")
        for key, entry in entries.items():
            place = f"{path}: {chip:.60}: {key:.80}"
            # Gavel's older files name a job without a count, which is then one.
            found = _GAVEL_KEY.fullmatch(key.strip())
            job_type, count = (found[2], found[3]) if found else (key, "1")
            speed = entry.get("null") if isinstance(entry, dict) else entry
            yield place, {"chip": chip, "job_type": job_type, "gpus": count, "steps_per_second": str(speed)}
