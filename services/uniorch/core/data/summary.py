"""What preparing a job's data found: its counts, and the warnings that follow from them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from uniorch.core.errors import InputError
from uniorch.core.formats.files import read_json, write_json
from uniorch.core.job import Lengths

SUMMARY = "summary.json"


@dataclass
class Counts:
    """Of one source as it was read: before any sample is held out, or repeated for its weight."""

    rows: int = 0
    samples: int = 0
    tokens: int = 0
    targets: int = 0
    rows_cut: int = 0
    tokens_cut: int = 0
    rows_without_target: int = 0
    turns_without_target: int = 0
    empty_rows: int = 0
    heading_rows: int = 0
    empty_files: int = 0
    chat_rows: int = 0
    # The rows that each of the encoder's notes is about.
    notes: dict[str, int] = field(default_factory=dict)
    # The tokens that end answers, but at which the model does not stop yet.
    new_stops: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Epoch:
    """The samples of one pass over a store. ``spread`` has the tokens of a sample: min, median, p90, p99 and max."""

    samples: int
    tokens: int
    targets: int
    mean_squared_tokens: float
    spread: dict[str, int]
    samples_by_source: tuple[int, ...]

    @property
    def lengths(self) -> Lengths:
        return Lengths(
            samples=self.samples,
            mean_tokens=self.tokens / self.samples,
            mean_squared_tokens=self.mean_squared_tokens,
            mean_targets=self.targets / self.samples,
            most_tokens=self.spread["max"],
        )


@dataclass(frozen=True)
class Summary:
    """Marks a folder of prepared data as complete. ``counts`` and ``epochs`` are by field: data and eval_data."""

    key: str
    counts: dict[str, list[Counts]]
    epochs: dict[str, Epoch]
    file_bytes: dict[str, int]

    @property
    def lengths(self) -> Lengths:
        return self.epochs["data"].lengths

    def write(self, folder: Path) -> None:
        write_json(folder / SUMMARY, asdict(self), durable=True)


_SUMMARY = TypeAdapter(Summary)


def read_summary(folder: Path, key: str | None = None) -> Summary | None:
    """None unless the folder is complete, and was made for ``key`` if one is given."""
    with suppress(InputError, ValidationError, OSError):
        summary = _SUMMARY.validate_python(read_json(folder / SUMMARY))
        if key in (None, summary.key) and all(
            (folder / name).stat().st_size == size for name, size in summary.file_bytes.items()
        ):
            return summary
    return None


def source_warnings(name: str, counts: Counts, left_out: Sequence[str], sequence_length: int) -> Iterator[str]:
    """A line for each thing in a source that is not trained on."""
    of_rows = f"of {counts.rows:,} rows"
    if counts.rows_cut:
        yield (
            f"{name}: {counts.rows_cut:,} {of_rows} were cut to sequence_length {sequence_length}, "
            f"and lost {counts.tokens_cut:,} tokens"
        )
    if counts.rows_without_target:
        yield f"{name}: {counts.rows_without_target:,} {of_rows} have no target, so they do not count"
    if counts.turns_without_target:
        yield f"{name}: {counts.turns_without_target:,} assistant turns have no target, as the template writes them"
    for note, rows in counts.notes.items():
        yield f"{name}: in {rows:,} {of_rows} {note}"
    if counts.empty_rows:
        yield f"{name}: {counts.empty_rows:,} {of_rows} are empty, and were skipped"
    if counts.heading_rows:
        yield f"{name}: {counts.heading_rows:,} rows are titles or repeat the header, and were skipped"
    if counts.empty_files:
        yield f"{name}: {counts.empty_files:,} files hold no row"
    if left_out:
        some = ", ".join(Path(path).name for path in left_out[:3]) + (", ..." if len(left_out) > 3 else "")
        yield f"{name}: {len(left_out):,} files of another split or an unknown kind are not read ({some})"
