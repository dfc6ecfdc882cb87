"""TensorBoard's events of one attempt."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from uniorch.train.fence import HeldFolder

log = logging.getLogger(__name__)


class Board:
    """Appends to a file of its own, on the caller's thread, so that a fence or a full disk is met like anywhere else.

    The file begins by telling TensorBoard to forget what earlier attempts have said of later steps.
    """

    def __init__(self, output: HeldFolder, first_step: int) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event_type = event_pb2.Event
        self._records: Any = None
        self._path = output.path / "tensorboard" / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        try:
            with output.staged(self._path) as path:
                self._records = RecordWriter(path.open("wb"))
        except OSError as error:
            self._give_up(error)
        self._write({"file_version": "brain.Event:2"}, {"step": first_step, "session_log": {"status": "START"}})

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        self._write({"step": step, "summary": {"value": values}})

    def close(self) -> None:
        with suppress(OSError):
            if self._records:
                self._records.close()
        self._records = None

    def _write(self, *events: dict[str, Any]) -> None:
        if not self._records:
            return
        try:
            for event in events:
                self._records.write(self._event_type(wall_time=time.time(), **event).SerializeToString())
            self._records.flush()
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        log.warning("%s: %s; TensorBoard's curves end here, but metrics.jsonl goes on", self._path, error.strerror)
        self.close()
