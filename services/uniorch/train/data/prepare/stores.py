"""Makes a job's stores, ``data`` and ``eval_data``, from all of its rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from uniorch.core.data.recipe import Part, Recipe
from uniorch.core.data.summary import Counts, Epoch, Summary
from uniorch.core.errors import InputError
from uniorch.core.formats.files import link_or_copy, sync, write_json
from uniorch.train.data.prepare.mixing import held_out, write_epoch
from uniorch.train.data.prepare.packing import SampleWriter
from uniorch.train.data.prepare.tokenizing import PromptTokenizing, Tokenizing
from uniorch.train.data.reading.columns import Columns, PromptColumns
from uniorch.train.data.reading.records import Record, read_records
from uniorch.train.data.store import INDEX, LENGTHS, TOKENS

_AS_READ = "index-as-read"


class Stores:
    """Writes into ``folder``. ``on_progress`` is told the share of the files' bytes that is read, and the tokens."""

    def __init__(self, recipe: Recipe, folder: Path, on_progress: Callable[[float, int], None]) -> None:
        self._recipe, self._job, self._folder, self._on_progress = recipe, recipe.job, folder, on_progress
        self._counts: dict[str, list[Counts]] = {field: [] for field in recipe.parts}
        self._total_bytes = max(1, sum(file.stat().st_size for file in recipe.files))
        self._read_bytes = 0

    def write(self, key: str) -> None:
        """The summary comes last, once all else is on the disk."""
        with (PromptTokenizing if self._job.generates else Tokenizing)(self._recipe) as tokenizing:
            for field in self._recipe.parts:
                self._tokenize(field, tokenizing)
        epochs = dict(self._epochs())
        for field in self._recipe.parts:
            (self._folder / field / _AS_READ).unlink()
        files = sorted(self._folder.glob("*/*"))
        for file in files:
            sync(file)
        sizes = {str(file.relative_to(self._folder)): file.stat().st_size for file in files}
        Summary(key, self._counts, epochs, sizes).write(self._folder)

    def _tokenize(self, field: str, tokenizing: Tokenizing) -> None:
        (folder := self._folder / field).mkdir(parents=True)
        with (folder / TOKENS).open("wb") as tokens, (folder / _AS_READ).open("wb") as index:
            for part in self._recipe.parts[field]:
                columns = (PromptColumns if self._job.generates else Columns).checked(
                    self._job, field, part.source.columns
                )
                self._counts[field].append(counts := Counts())
                writer = SampleWriter(tokens, index, self._job.sequence_length, counts)
                for batch in tokenizing.batches(self._records(part, columns, counts), columns):
                    writer.add(batch)
                    so_far = sum(each.tokens for some in self._counts.values() for each in some)
                    self._on_progress(self._read_bytes / self._total_bytes, so_far)
                writer.finish()
                _check_targets(part, counts)

    def _records(self, part: Part, columns: Columns, counts: Counts) -> Iterator[Record]:
        """Characters stand in for bytes, so within a compressed file the progress runs ahead, and then waits."""
        for path in map(Path, part.files):
            end = self._read_bytes + path.stat().st_size
            record = None
            for record in read_records(path, columns, counts):
                self._read_bytes = min(end, self._read_bytes + record.size)
                yield record
            if record is None:
                counts.empty_files += 1
            self._read_bytes = end

    def _epochs(self) -> Iterator[tuple[str, Epoch]]:
        """Samples are held out before any is repeated, so that none is on both sides."""
        for field, parts in self._recipe.parts.items():
            samples = sum(each.samples for each in self._counts[field])
            kept = np.ones(samples, dtype=bool)
            if fraction := self._job.eval_fraction:
                count = max(1, round(fraction * samples))
                if count >= samples:
                    raise self._job.error(
                        "eval_fraction", f"would hold out all {samples:,} samples; lower it, or add rows"
                    )
                kept = ~held_out(count, [each.samples for each in self._counts[field]])
                (self._folder / "eval_data").mkdir()
                link_or_copy(self._folder / field / TOKENS, self._folder / "eval_data" / TOKENS)
                yield "eval_data", self._epoch(field, "eval_data", [1.0] * len(parts), ~kept)
            yield field, self._epoch(field, field, [part.repeats for part in parts], kept)

    def _epoch(self, field: str, store: str, repeats: list[float], kept: np.ndarray) -> Epoch:
        sizes = [each.samples for each in self._counts[field]]
        epoch = write_epoch(self._folder / field / _AS_READ, sizes, repeats, kept, self._folder / store / INDEX)
        if not epoch.targets:
            side = "held-out" if store == "eval_data" else "remaining"
            raise self._job.error("eval_fraction", f"none of the {side} samples has a target; change it, or add rows")
        write_json(self._folder / store / LENGTHS, epoch.lengths.model_dump())
        return epoch


def _check_targets(part: Part, counts: Counts) -> None:
    if counts.rows == counts.empty_rows:
        raise InputError(f"{part.source.path}: holds no data; add text or rows")
    if not counts.targets:
        remedy = "raise sequence_length" if counts.rows_cut else "rows need two tokens and a label, reply or completion"
        raise InputError(f"{part.source.path}: no row has a target token to learn from; {remedy}")
