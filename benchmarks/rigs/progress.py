"""Follows a run's metrics from outside, and notes when each row appears."""

import json
import time
from contextlib import suppress


class StuckError(Exception):
    """What was waited for did not come."""


class Progress:
    """``rows`` holds every row that was ever seen, with its time ``at``. A step that is done again is in it twice."""

    def __init__(self, output, poll_seconds=0.02):
        self.output, self.rows, self._poll_seconds = output, [], poll_seconds
        self._lines, self._version = set(), None

    def look(self):
        with suppress(FileNotFoundError), (self.output / "metrics.jsonl").open() as metrics:
            if (version := (self.output / "metrics.jsonl").stat()[1:]) != self._version:
                self._version = version
                lines = [line for line in metrics if line.endswith("\n") and line not in self._lines]
                self._lines.update(lines)
                self.rows += [{**json.loads(line), "at": time.monotonic()} for line in lines]

    def until(self, condition, patience_seconds=300):
        deadline = time.monotonic() + patience_seconds
        while time.monotonic() < deadline:
            self.look()
            if found := condition():
                return found
            time.sleep(self._poll_seconds)
        raise StuckError(f"{self.output} got nowhere in {patience_seconds} s")

    def next_row(self, wanted=bool, patience_seconds=300):
        """The first such row from now on."""
        self.look()
        seen = len(self.rows)
        return self.until(lambda: next(filter(wanted, self.rows[seen:]), None), patience_seconds)

    def pass_time(self, seconds):
        end = time.monotonic() + seconds
        self.until(lambda: time.monotonic() >= end, seconds + 60)
