"""Live progress: a panel on a terminal, and plain lines in a log."""

from __future__ import annotations

import statistics
import time
from collections import deque

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from uniorch.cli.output.terminal import make_table, printable
from uniorch.cli.plan.text import chip_label, show_plan
from uniorch.core.formats.units import format_bytes, format_duration
from uniorch.core.job import Job
from uniorch.core.plan import Plan
from uniorch.core.status import JobStatus
from uniorch.core.worker_protocol import StepReport

MAX_DEVICES_SHOWN = 16
REDRAW_SECONDS = 0.5
LINE_SECONDS = 1.0


class Progress:
    def __init__(self, console: Console, job: Job) -> None:
        self._console, self._job = console, job
        self._recent: deque[StepReport] = deque(maxlen=10)
        self._shown_at = 0.0
        self._live = Live(console=console, auto_refresh=False) if console.is_terminal else None

    def __enter__(self) -> Progress:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def begin(self, plan: Plan) -> None:
        self._follow(plan)
        show_plan(self._console, plan)

    def status(self, status: JobStatus, before: JobStatus) -> None:
        """What happens in place, the head tells in the job's log."""
        if status.state == "queued" and status.attempt:
            self.say(f"Restarting from the last checkpoint: {status.reason}")
        elif status.state == "queued" and status.reason:
            self.say(f"Waiting: {status.reason}")
        elif status.state == "starting" and status.plan and (status.in_place or before.state == "running"):
            self._follow(status.plan)
        elif status.state == "starting" and status.plan and status.attempt != before.attempt:
            self.begin(status.plan)
            self.say("Loading the model and data.")
        elif status.state == "running" and status.step and not status.in_place:
            self.say(f"Resuming after step {status.step}.")

    def say(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)

    def step(self, report: StepReport) -> None:
        self._recent.append(report)
        if report.eval_loss is not None:
            self.say(f"step {report.step}: held-out loss {report.eval_loss:.4f}")
        due = time.monotonic() - self._shown_at >= (REDRAW_SECONDS if self._live else LINE_SECONDS)
        # The last report of an attempt may come after the next has begun.
        late = (len(report.ranks), len(report.samples)) != (len(self._plan.devices), len(self._plan.replicas))
        if late or not (due or report.step == self._job.steps):
            return
        self._shown_at = time.monotonic()
        columns = self._columns(report)
        if self._live:
            bar = ProgressBar(self._job.steps, report.step, width=min(60, self._console.width))
            table = make_table(list(columns), zip(*columns.values(), strict=False), left_columns=2)
            self._live.update(Group(Text(), Text(self._headline(report)), bar, Text(), table), refresh=True)
        else:
            names = columns.pop("device")
            del columns["chip"]
            labelled = [[cell and f" {key} {cell}" for cell in column] for key, column in columns.items()]
            self.say(" | ".join([self._headline(report), *map("".join, zip(names, *labelled, strict=False))]))

    def _follow(self, plan: Plan) -> None:
        self._plan = plan
        self._replica_of = {device: index for index, each in enumerate(plan.replicas) for device in each.devices}
        self._recent.clear()

    def _headline(self, report: StepReport) -> str:
        seconds = statistics.median(each.step_seconds for each in self._recent)
        rate = statistics.mean(each.input_tokens for each in self._recent) / seconds
        return (
            f"step {report.step}/{self._job.steps}  loss {report.loss:.4f}  "
            f"{rate:,.0f} {'samples' if self._job.factory else 'tokens'}/s  "
            f"{format_duration(seconds * (self._job.steps - report.step))} left"
        )

    def _columns(self, report: StepReport) -> dict[str, list[str]]:
        """A cell for each device, by heading. A figure that no device has gets no column."""
        devices, ranks = self._plan.devices[:MAX_DEVICES_SHOWN], report.ranks[:MAX_DEVICES_SHOWN]
        columns = {
            "device": [device.id for device in devices],
            "chip": [chip_label(device) for device in devices],
            "share": [f"{report.samples[self._replica_of[device.id]]}/{sum(report.samples)}" for device in devices],
            "waiting": [f"{rank.waiting_seconds(report.step_seconds):.2f} s" for rank in ranks],
            "MFU": ["" if rank.mfu is None else f"{rank.mfu:.1%} of {rank.mfu_source}" for rank in ranks],
            "peak memory": [format_bytes(rank.peak_memory_bytes) if rank.peak_memory_bytes else "" for rank in ranks],
        }
        return {heading: cells for heading, cells in columns.items() if any(cells)}
