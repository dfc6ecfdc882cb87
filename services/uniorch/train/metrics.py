"""What rank 0 writes into the output folder while a job runs."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from uniorch.core.job import Job
from uniorch.core.status import State, Worker
from uniorch.core.worker_protocol import Assignment, StepReport, plan_document
from uniorch.train.fence import HeldFolder
from uniorch.train.monitoring.board import Board
from uniorch.train.monitoring.rows import RowFile
from uniorch.train.monitoring.trackers import Trackers

# Each curve costs rank 0 time in every step.
MAX_BOARD_DEVICES = 64
_CURVES = ("loss", "eval_loss", "grad_norm", "lr", "step_seconds")

log = logging.getLogger(__name__)


class MetricsWriter:
    """Writes metrics.jsonl, status.json, plan.json and the curves. A full disk delays them, but ends nothing.

    ``attempt`` counts the starts in this folder that got as far as training, so a resumed run has the next.
    """

    def __init__(
        self, assignment: Assignment, output: HeldFolder, workers: Sequence[Worker], *, resuming: bool
    ) -> None:
        self._assignment, self._output = assignment, output
        self._status: dict[str, Any] = {
            "job_id": assignment.job_id,
            "attempt": output.read_status().get("attempt", 0) if resuming else 0,
            "workers": [asdict(worker) for worker in workers],
        }
        self._rows = RowFile(output)
        self._board: Board | None = None
        self._trackers: Trackers | None = None
        self._state: State = "starting"
        self._unwritten_plan: dict[str, Any] | None = None
        if output.metrics.exists():
            self._rows.open()
        self.set_state("starting")

    def begin(self, step: int) -> int:
        """Rows beyond ``step`` are dropped, since those steps run again. Returns the last step that has a row."""
        self._rows.open()
        last = self._rows.cut(step)
        if self._assignment.job.tensorboard:
            self._board = Board(self._output, last + 1)
        if (job := self._assignment.job).wandb or job.mlflow:
            self._trackers = None if self._assignment.fork else Trackers(job, self._output)
        self._status["attempt"] += 1
        self.set_state("running")
        return last

    def save_plan(self, job: Job) -> None:
        self._unwritten_plan = plan_document(job, self._assignment.plan)
        with suppress(OSError):
            self._write_plan()

    def add(self, report: StepReport, **details: float) -> None:
        row = {
            key: value
            for key, value in vars(report).items()
            if key not in ("kind", "ranks", "disturbed") and value is not None
        }
        row |= details
        if not report.traced:
            del row["traced"]
        row["busy_seconds"] = [round(rank.busy_seconds, 4) for rank in report.ranks]
        row["waiting_seconds"] = [round(rank.waiting_seconds(report.step_seconds), 4) for rank in report.ranks]
        if any(rank.mfu_source for rank in report.ranks):
            row["mfu"] = [None if rank.mfu is None else float(f"{rank.mfu:.4g}") for rank in report.ranks]
            row["mfu_source"] = [rank.mfu_source or None for rank in report.ranks]
        if any(rank.peak_memory_bytes for rank in report.ranks):
            row["peak_memory_bytes"] = [rank.peak_memory_bytes or None for rank in report.ranks]
        self.add_row(row)

    def add_row(self, row: dict[str, Any]) -> None:
        self._rows.add({**row, "attempt": self._status["attempt"]})
        with suppress(OSError):
            self._write_plan()
        if self._board:
            self._board.add(row["step"], self._curves(row))
        if self._trackers:
            self._trackers.add(row["step"], self._curves(row))

    def set_state(self, state: State, **details: Any) -> None:
        """A run has not succeeded while some of its files are missing."""
        self._state = state
        if state == "succeeded":
            self._write_plan()
            self._rows.finish()
        elif state in ("cancelled", "failed") and self._rows.is_open:
            with suppress(OSError):
                self._rows.finish()
        try:
            self._output.write_status({"state": state, **self._status, **details})
        except OSError as error:
            if state not in ("starting", "running") or not self._output.status.exists():
                raise
            log.warning("%s: %s; it is out of date, but training goes on", self._output.status, error.strerror)

    def close(self, *, failed: bool = False) -> None:
        """``failed`` says that the worker is about to end with an error of its own."""
        self._rows.close()
        if self._trackers:
            self._trackers.close("failed" if failed else self._state, wait=failed or self._state != "running")
        if self._board:
            self._board.close()

    def _write_plan(self) -> None:
        if self._unwritten_plan:
            self._output.write_json(self._output.saved_plan, self._unwritten_plan)
            self._unwritten_plan = None

    def _curves(self, row: dict[str, Any]) -> dict[str, float]:
        curves = {key: row[key] for key in _CURVES if key in row}
        if row["step_seconds"]:
            curves["tokens_per_second"] = row["input_tokens"] / row["step_seconds"]
        for key in row.keys() & {"mfu", "peak_memory_bytes"}:
            for device, value in zip(self._assignment.plan.devices[:MAX_BOARD_DEVICES], row[key], strict=False):
                if value is not None:
                    curves[f"{key}/{device.id}"] = value
        return curves
