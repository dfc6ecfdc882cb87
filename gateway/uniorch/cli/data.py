"""``uniorch data``, and what the other commands do with a job's data before they ask for devices."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

from uniorch.cli.output.terminal import make_console, make_table, print_json, printable
from uniorch.cli.packages import require
from uniorch.core.data.files import check_data_exists
from uniorch.core.data.preparation import PACKAGES, can_prepare, estimate_lengths, prepared
from uniorch.core.data.recipe import Recipe
from uniorch.core.data.subprocess_call import OnProgress, call
from uniorch.core.data.summary import Counts, Summary, read_summary
from uniorch.core.errors import InputError, UniOrchError
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.job import Job

LINE_SECONDS = 10.0
# The first pair that the shown text does not hold itself marks the targets.
_MARKS = (("«", "»"), ("⟦", "⟧"), ("⟪", "⟫"), ("【", "】"))

log = logging.getLogger(__name__)


def run_data(job_path: Path, overrides: Sequence[str], show: int, *, as_json: bool) -> None:
    job = Job.from_file(job_path, overrides)
    if job.factory:
        raise job.error("factory", "supplies its own data; 'uniorch data' is for a job with model and data")
    check_data_exists(job)
    require(*PACKAGES)
    recipe = Recipe.of(job)
    with _progress() as on_progress, prepared(recipe, on_progress) as (folder, summary):
        shown = call("show", {"recipe": recipe.document(), "folder": str(folder), "count": show}) if show else []
    report = _report(recipe, summary, shown)
    if as_json:
        print_json(report)
    else:
        _print_report(make_console(), job, report)
    for warning in report["warnings"]:
        log.warning("%s", printable(warning))


def with_prepared_data(job: Job, run: OutputFolder) -> Job:
    """For ``train``: puts all the samples into the cache. Where only the workers have the packages, they do that."""
    check_data_exists(job)
    if not job.data or not can_prepare():
        return job
    recipe = Recipe.of(job, run)
    recipe.check_unchanged(run)
    if summary := read_summary(run.tokens, recipe.key):
        return job.with_lengths(summary.epochs[job.samples_field].lengths)
    with _progress() as on_progress, prepared(recipe, on_progress, spare=True) as (_, summary):
        return job.with_lengths(summary.epochs[job.samples_field].lengths)


def with_lengths_to_submit(job: Job) -> Job:
    """For ``submit``: refuses a bad row that it sees. Data or a model that is not here may be on the fleet's disks."""
    check_data_exists(job, elsewhere=True)
    try:
        recipe = Recipe.of(job, download=False) if job.model else None
    except InputError:
        return job
    lengths = recipe and estimate_lengths(recipe)
    return job.with_lengths(lengths) if lengths else job


def with_lengths_to_plan(job: Job) -> Job:
    """For ``plan``, which needs no data."""
    if not job.data:
        return job
    try:
        lengths = estimate_lengths(Recipe.of(job, download=False))
    except UniOrchError as error:
        log.warning("the plan assumes full rows, since the data cannot be read: %s", printable(str(error)))
        return job
    return job.with_lengths(lengths) if lengths else job


@contextmanager
def _progress() -> Iterator[OnProgress]:
    """A bar on a terminal, and now and then a line in a log. Both go to standard error."""
    console, told_at = Console(stderr=True), time.monotonic()
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Reading the data", total=1.0)

        def update(done: float, tokens: int) -> None:
            nonlocal told_at
            bar.update(task, completed=done, description=f"Tokenizing: {tokens:,} tokens")
            if not console.is_terminal and time.monotonic() - told_at >= LINE_SECONDS:
                told_at = time.monotonic()
                console.print(f"Tokenizing: {done:.0%}, {tokens:,} tokens")

        yield update


def _report(recipe: Recipe, summary: Summary, shown: list[dict[str, Any]]) -> dict[str, Any]:
    """``samples``, ``tokens`` and ``targets`` are those of an epoch. The other counts are of the rows as read."""

    def store(field: str) -> dict[str, Any]:
        epoch, counts = summary.epochs[field], summary.counts.get(field, [])
        parts = recipe.parts.get(field, ())
        names = [name for name, value in asdict(Counts()).items() if isinstance(value, int) and counts]
        return {
            **{name: sum(getattr(each, name) for each in counts) for name in names},
            "samples": epoch.samples,
            "tokens": epoch.tokens,
            "targets": epoch.targets,
            "lengths": {**epoch.spread, "mean": epoch.tokens / epoch.samples},
            "sources": [
                {
                    "path": part.source.path,
                    "files": len(part.files),
                    "weight": part.source.weight,
                    **asdict(each),
                    "samples_in_epoch": samples,
                }
                for part, each, samples in zip(parts, counts, epoch.samples_by_source, strict=False)
            ],
        }

    job = recipe.job.with_lengths(summary.lengths)
    whole_text = "".join(run["text"] for sample in shown for run in sample["runs"])
    opening, closing = next((pair for pair in _MARKS if not set(pair) & set(whole_text)), _MARKS[-1])
    for sample in shown:
        sample["text"] = "".join(
            f"{opening}{run['text']}{closing}" if run["target"] else run["text"] for run in sample["runs"]
        )
    return {
        **store("data"),
        "steps_per_epoch": math.ceil(summary.epochs["data"].samples / job.global_batch_size),
        "steps": job.steps,
        "held_out": store("eval_data") if "eval_data" in summary.epochs else None,
        "warnings": list(recipe.warnings(summary)),
        "marks": [opening, closing],
        "shown": shown,
    }


def _print_report(console: Console, job: Job, report: dict[str, Any]) -> None:
    def say(text: str | Text = "") -> None:
        console.print(text, soft_wrap=True)

    stores = {"training": report, **({"held out": report["held_out"]} if report["held_out"] else {})}
    keys = ("rows", "samples", "tokens", "targets", "rows_cut", "rows_without_target")
    rows = [[each["path"], f"{each['weight']:g}", *(f"{each[key]:,}" for key in keys)] for each in report["sources"]]
    for each in report["held_out"]["sources"] if report["held_out"] else ():
        rows.append([f"{each['path']} (held out)", "", *(f"{each[key]:,}" for key in keys)])
    console.print(make_table(("source", "weight", *keys[:4], "rows cut", "no target"), rows))
    say()
    spread = ("min", "median", "p90", "p99", "max")
    rows = [
        [name, *(f"{store[key]:,}" for key in keys[1:4]), *(f"{store['lengths'][key]:,}" for key in spread)]
        for name, store in stores.items()
    ]
    console.print(make_table(("an epoch", *keys[1:4], "length: min", *spread[1:]), rows))
    epochs = report["steps"] * job.global_batch_size / report["samples"]
    say(
        f"\nAn epoch is {report['steps_per_epoch']:,} steps of {job.global_batch_size:,} samples. "
        f"The job takes {report['steps']:,} steps, or {epochs:,.2f} epochs."
    )
    opening, closing = report["marks"]
    for number, sample in enumerate(report["shown"], start=1):
        say(f"\nSample {number}: {len(sample['input_ids']):,} tokens, with its targets between {opening} and {closing}")
        runs = ((printable(run["text"]), run["target"]) for run in sample["runs"])
        say(Text.assemble(*((f"{opening}{text}{closing}", "green") if target else text for text, target in runs)))
