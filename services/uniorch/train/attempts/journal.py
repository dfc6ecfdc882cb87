"""The latest steps as every rank knows them, so that their rows outlive rank 0."""

from __future__ import annotations

from collections import deque
from dataclasses import replace
from typing import NamedTuple

from uniorch.core.worker_protocol import StepReport
from uniorch.train.parallel.host_group import to_first_rank

# With a shared folder only the last row can be lost. Without one, rows wait on rank 0's node while the head is away.
MAX_ENTRIES = 20_000


class Entry(NamedTuple):
    """A committed step. ``loss_scale`` is None unless it is dynamic."""

    report: StepReport
    loss_scale: float | None


class Journal:
    def __init__(self) -> None:
        self._entries: deque[Entry] = deque(maxlen=MAX_ENTRIES)

    def note(self, entry: Entry) -> None:
        """It replaces an earlier entry of the same step."""
        self.forget_after(entry.report.step - 1)
        self._entries.append(entry._replace(report=replace(entry.report, ranks=(), disturbed=True)))

    def complete(self, entry: Entry) -> None:
        """Notes the last committed step, unless this rank got as far itself."""
        if not self._entries or self._entries[-1].report.step < entry.report.step:
            self.note(entry)

    def forget_after(self, step: int) -> None:
        while self._entries and self._entries[-1].report.step > step:
            self._entries.pop()

    def gather_after(self, step: int) -> dict[int, Entry]:
        """Collective. Rank 0 gets what any rank knows of the later steps, with its evaluation if one has that."""
        found: dict[int, Entry] = {}
        for entries in to_first_rank([entry for entry in self._entries if entry.report.step > step]):
            for entry in entries:
                if entry.report.step not in found or entry.report.eval_loss is not None:
                    found[entry.report.step] = entry
        return found
