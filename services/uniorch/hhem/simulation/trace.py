"""Trace files: Gavel's two tab-separated forms, and CSV with a header."""

from __future__ import annotations

import csv
import difflib
import io
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from uniorch.core.errors import InputError, suggest
from uniorch.core.formats.files import read_text
from uniorch.core.formats.schema import normalise_key

MAX_TRACE_BYTES = 32 << 20
MAX_JOBS = 20_000
MAX_NUMBER = 1e15

_REQUIRED = ("job_type", "steps", "gpus", "arrival_seconds")
_OPTIONAL = ("id", "weight", "priority", "sync_seconds")
# The fields that matter in Gavel's forms, by the number of fields in a line.
_GAVEL = {
    10: {"job_type": 0, "steps": 5, "gpus": 6, "weight": 7, "arrival_seconds": 9},
    7: {"job_type": 0, "steps": 4, "arrival_seconds": 5, "gpus": 6},
}


@dataclass(frozen=True)
class TraceJob:
    id: str
    job_type: str
    steps: float
    gpus: int
    arrival_seconds: float
    weight: float = 1.0
    priority: int = 0
    sync_seconds: float = 0.0
    # The file and line, for messages.
    place: str = ""


def type_key(name: str) -> str:
    """A job's or chip's name without regard to letter case and spacing."""
    return " ".join(name.split()).lower()


def read_number(place: str, field: str, text: object, *, least: float = 0, whole: bool = False) -> float:
    try:
        number = math.nan if isinstance(text, bool) else float(text)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not least <= number <= MAX_NUMBER or (whole and number % 1):
        wanted = f"a {'whole ' if whole else ''}number from {least:g} to {MAX_NUMBER:g}"
        raise InputError(f"{place}: {field}: found {text!r:.60}; write {wanted}")
    return number


def read_trace(path: Path) -> list[TraceJob]:
    """The jobs, in order of arrival."""
    text = read_text(path, MAX_TRACE_BYTES)
    lines = [(number, line) for number, line in enumerate(io.StringIO(text, newline=None), 1) if _counts(line)]
    if len(lines) > MAX_JOBS + 1:
        raise InputError(f"{path}: has more than {MAX_JOBS:,} jobs; simulate a part of it")
    gavel = bool(lines) and "\t" in lines[0][1] and not set(_REQUIRED) & set(map(_column, lines[0][1].split("\t")))
    jobs: dict[str, TraceJob] = {}
    for place, row in _gavel_rows(path, lines) if gavel else csv_rows(path, text, _REQUIRED, _OPTIONAL):
        job = TraceJob(
            id=row.get("id") or str(len(jobs)),
            job_type=row["job_type"],
            steps=read_number(place, "steps", row["steps"], least=1),
            gpus=int(read_number(place, "gpus", row["gpus"], least=1, whole=True)),
            arrival_seconds=read_number(place, "arrival_seconds", row["arrival_seconds"]),
            weight=read_number(place, "weight", row.get("weight") or 1, least=1e-6),
            priority=int(read_number(place, "priority", row.get("priority") or 0, least=-MAX_NUMBER, whole=True)),
            sync_seconds=read_number(place, "sync_seconds", row.get("sync_seconds") or 0),
            place=place,
        )
        if jobs.setdefault(job.id, job) is not job:
            raise InputError(f"{place}: id: '{job.id}' is also that of {jobs[job.id].place}; give each job its own")
    if not jobs:
        raise InputError(f"{path}: holds no jobs; see docs/policies.md for the forms of a trace")
    return sorted(jobs.values(), key=lambda job: job.arrival_seconds)


def _counts(line: str) -> bool:
    return bool(line.strip()) and not line.lstrip().startswith("#")


def _column(name: str) -> str:
    return normalise_key("_".join(name.strip().strip('"').split()))


def _gavel_rows(path: Path, lines: list[tuple[int, str]]) -> Iterator[tuple[str, dict[str, str]]]:
    for number, line in lines:
        fields = line.strip().split("\t")
        if len(fields) not in _GAVEL:
            raise InputError(
                f"{path}:{number}: has {len(fields)} tab-separated fields, but Gavel's traces have 10 or 7; "
                f"mend the line, or write a CSV file with the header {','.join(_REQUIRED)}"
            )
        yield f"{path}:{number}", {name: fields[index].strip() for name, index in _GAVEL[len(fields)].items()}


def csv_rows(
    path: Path, text: str, required: tuple[str, ...], optional: tuple[str, ...] = ()
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row's place and cells. Commas, semicolons and tabs all separate; the header decides which."""
    lines = [line if _counts(line) else "\n" for line in io.StringIO(text, newline=None)]
    lines = ["\n" if index == 0 and line.lower().startswith("sep=") else line for index, line in enumerate(lines)]
    delimiter = max(",;\t", key=next(filter(_counts, lines), "").count)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    try:
        for cells in reader:
            place, cells = f"{path}:{reader.line_num}", [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not header:
                header = _check_header(place, list(map(_column, cells)), required, optional)
            elif len(cells) > len(header):
                raise InputError(f"{place}: has {len(cells)} cells for {len(header)} columns; quote text with commas")
            elif cells:
                row = dict(zip(header, cells, strict=False))
                if empty := [name for name in required if not row.get(name)]:
                    raise InputError(f"{place}: {empty[0]}: is empty; fill it in")
                if delimiter != ",":
                    known = (name for name in required + optional if name in row)
                    row = {name: _decimal_point(place, name, row[name], delimiter) for name in known}
                yield place, row
    except csv.Error as error:
        raise InputError(f"{path}:{reader.line_num}: not valid CSV ({error}); check the quotes") from None


def _decimal_point(place: str, name: str, cell: str, delimiter: str) -> str:
    """The cell with a decimal point. With semicolons come a decimal comma, and a point between thousands."""
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell) and (delimiter == ";" or "," in cell):
        raise InputError(f"{place}: {name}: '{cell}' could be thousands or a fraction; drop the mark, or add a final 0")
    return cell.replace(",", ".") if re.fullmatch(r"\d+,\d+", cell) else cell


def _check_header(place: str, header: list[str], required: tuple[str, ...], optional: tuple[str, ...]) -> list[str]:
    if not set(header) & set(required):
        raise InputError(f"{place}: expected the header {','.join(required)}; see docs/policies.md for the forms")
    for name in header:
        # Other columns are the user's own, unless they look like a misspelling.
        if name not in required + optional and difflib.get_close_matches(name, required + optional, cutoff=0.8):
            raise InputError(f"{place}: unknown column '{name:.60}'; {suggest(name, required + optional)}")
        if name and header.count(name) > 1:
            raise InputError(f"{place}: the column '{name}' is given twice; keep one of the two")
    if missing := [name for name in required if name not in header]:
        raise InputError(f"{place}: the column '{missing[0]}' is missing; add it")
    return header
