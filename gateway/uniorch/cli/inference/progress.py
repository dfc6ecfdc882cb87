"""The plan and the progress of a job of inference: a bar on a terminal, and plain lines in a log."""

from __future__ import annotations

import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from uniorch.cli.output.terminal import make_table, printable
from uniorch.cli.plan.text import chip_label
from uniorch.core.formats.units import format_bytes
from uniorch.core.job import Job
from uniorch.core.plan import Plan
from uniorch.core.status import JobEvent, JobStatus, LogLine
from uniorch.core.worker_protocol import InferenceReport, progress_line

LINE_SECONDS = 5.0
MAX_STAGES_SHOWN = 32


def show_inference_plan(console: Console, plan: Plan) -> None:
    chips = {device.id: chip_label(device) for device in plan.devices}

    def rows() -> Iterator[tuple[object, ...]]:
        for index, replica in enumerate(plan.replicas):
            assert replica.forward_only is not None
            at_once = f"{replica.forward_only.in_flight} x {replica.microbatch_size}"
            for position, stage in enumerate(replica.stages):
                own = ("", "") if position else (f"{replica.samples:,}", at_once)
                place = ", ".join(stage.devices), chips[stage.devices[0]], stage.precision
                yield "" if position else index, *place, *own, stage.layers, format_bytes(stage.memory_bytes)

    headers, stages = ("replica", "devices", "chip", "precision", "rows", "at once", "layers", "memory"), list(rows())
    console.print(make_table(headers, stages[:MAX_STAGES_SHOWN], left_columns=4))
    if len(stages) > MAX_STAGES_SHOWN:
        console.print(f"... and {len(stages) - MAX_STAGES_SHOWN:,} more stages.")
    if plan.left_out:
        console.print(f"Left out: {len(plan.left_out):,} devices, with which the job would be done no sooner.")
    console.print(f"Predicted: {plan.tokens_per_second:,.0f} tokens/s.")


class RowProgress:
    """Of a single prompt it shows only what is wrong, so that its answer stands alone."""

    def __init__(self, console: Console, job: Job, *, on_fleet: bool) -> None:
        self._console, self._on_fleet = console, on_fleet
        self._is_quiet = bool(job.inference and job.inference.prompt)
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
        self._bar = Progress(
            *columns, console=console, transient=True, disable=self._is_quiet or not console.is_terminal
        )
        self._task = self._bar.add_task("loading", total=None)
        self._told_at = 0.0

    def __enter__(self) -> RowProgress:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, event: JobEvent, before: JobStatus) -> None:
        if isinstance(event, LogLine):
            self._say(f"[{event.node}] {event.text}" if self._on_fleet else event.text)
        elif isinstance(event, JobStatus):
            self._status(event, before)
        elif isinstance(event, InferenceReport) and not self._is_quiet:
            rate = f"{event.tokens / max(event.seconds, 1e-9):,.0f} tokens/s"
            self._bar.update(self._task, completed=event.done, total=event.total, description=rate)
            is_due = self._bar.disable and time.monotonic() - self._told_at >= LINE_SECONDS
            if is_due or event.done == event.total:
                self._told_at = time.monotonic()
                self._say(progress_line(event))

    def _status(self, status: JobStatus, before: JobStatus) -> None:
        if status.state == "queued" and status.reason:
            self._say(f"job {status.id} {status.explanation}" if self._on_fleet else f"Waiting: {status.reason}")
        elif self._is_quiet:
            return
        elif status.state == "starting" and status.plan and status.attempt != before.attempt:
            show_inference_plan(self._console, status.plan)
        elif status.state == "running" and status.step and before.state != "running":
            self._say(f"Resuming after {status.step:,} of {status.steps:,} rows.")

    def _say(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)
