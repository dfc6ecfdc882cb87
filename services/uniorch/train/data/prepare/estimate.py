"""Estimates the lengths of large data from a bounded number of its rows."""

from __future__ import annotations

import heapq
import io
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from uniorch.core.data.recipe import Part, Recipe
from uniorch.core.data.summary import Counts
from uniorch.core.errors import InputError
from uniorch.core.formats.data_kinds import compression_of, kind_of
from uniorch.core.job import Lengths
from uniorch.train.data.prepare.packing import SampleWriter
from uniorch.train.data.prepare.tokenizing import Tokenizing, checked_row
from uniorch.train.data.reading.columns import Columns
from uniorch.train.data.reading.records import Record, is_json_array, read_records
from uniorch.train.data.reading.streams import MAX_ROW_CHARACTERS, encoding_of
from uniorch.train.data.store import ENTRY

_FILES = 16
_ROWS = 1024
_WINDOWS = 256
_TOKENIZED_CHARACTERS = 2 << 20
_CHECKED_CHARACTERS = 2 << 20
# Of files in which one cannot jump to a row.
_SCANNED_CHARACTERS = 48 << 20


def estimate(recipe: Recipe) -> Lengths | None:
    """Raises for a bad row at the start of a source. A later one only ends the estimate: its line is not known."""
    columns = {
        field: [Columns.checked(recipe.job, field, part.source.columns) for part in parts]
        for field, parts in recipe.parts.items()
    }
    for field, parts in recipe.parts.items():
        for part, names in zip(parts, columns[field], strict=True):
            for record in _up_to(read_records(Path(part.files[0]), names, Counts()), _CHECKED_CHARACTERS):
                checked_row(record, names)
    parts, tokenizing = recipe.parts["data"], Tokenizing(recipe)
    entries, weights = [], []
    for part, names in zip(parts, columns["data"], strict=True):
        index = io.BytesIO()
        writer = SampleWriter(io.BytesIO(), index, recipe.job.sequence_length, Counts())
        try:
            records = list(_up_to(_spread(part, names, len(parts)), _TOKENIZED_CHARACTERS // len(parts)))
            writer.add(tokenizing.encode(records, names))
        except InputError:
            return None
        writer.finish()
        entries.append(np.frombuffer(index.getvalue(), ENTRY))
        size = sum(Path(file).stat().st_size for file in part.files)
        weights.append(np.full(len(entries[-1]), part.repeats * size / max(1, sum(each.size for each in records))))
    found, weight = np.concatenate(entries), np.concatenate(weights)
    if not found["tokens"].any():
        return None
    return Lengths(
        mean_tokens=np.average(found["tokens"], weights=weight),
        mean_squared_tokens=np.average(found["tokens"].astype(float) ** 2, weights=weight),
        mean_targets=np.average(found["targets"], weights=weight),
        most_tokens=int(found["tokens"].max()),
    )


def _up_to(records: Iterator[Record], characters: int) -> Iterator[Record]:
    for record in records:
        yield record
        if (characters := characters - record.size) <= 0:
            return


def _spread(part: Part, columns: Columns, sources: int) -> Iterator[Record]:
    """In random order, so that any start of them is spread too."""
    chance, found = random.Random(0), []
    files = [Path(file) for file in chance.sample(part.files, min(len(part.files), max(1, _FILES // sources)))]
    count = max(1, _ROWS // sources // len(files))
    for path in files:
        if _can_jump(path):
            found += _lines_across(path, count)
        else:
            scanned = _up_to(read_records(path, columns, Counts()), _SCANNED_CHARACTERS // sources // len(files))
            found += heapq.nsmallest(count, scanned, key=lambda _: chance.random())
    chance.shuffle(found)
    return iter(found)


def _can_jump(path: Path) -> bool:
    if kind_of(path) != "json" or compression_of(path) or is_json_array(path):
        return False
    return encoding_of(path).startswith("utf-8")


def _lines_across(path: Path, count: int) -> list[Record]:
    """Some of the lines that start within evenly spaced windows. A line's length has no part in its chance."""
    size, chance = path.stat().st_size, random.Random(0)
    window, found = max(1, min(size, _SCANNED_CHARACTERS // _FILES) // _WINDOWS), []
    with path.open("rb") as file:
        for start in range(0, size, max(window, size // _WINDOWS)):
            file.seek(start)
            file.readline(window)
            while file.tell() < start + window and (line := file.readline(MAX_ROW_CHARACTERS)):
                if text := line.decode("utf-8-sig", "replace").strip():
                    found.append(Record(str(path), text, len(text)))
    return chance.sample(found, min(count, len(found)))
