"""Rank 0's end of Weights & Biases and MLflow. Nothing that they do stops or slows the training."""

from __future__ import annotations

import json
import logging
import os
import queue
import re
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from uniorch.core.errors import InputError
from uniorch.core.formats.files import read_json
from uniorch.core.host.folders import cache_folder
from uniorch.core.host.python_env import ANSWER_PREFIX
from uniorch.core.job import TRACKERS, Job
from uniorch.train.fence import HeldFolder

# How long a client gets for its last rows.
LAST_ROWS_SECONDS = 30.0
MAX_UNREAD_ROWS = 10_000

_SECRET_VARIABLE = re.compile(r"(WANDB|MLFLOW|DATABRICKS|AWS).*(KEY|TOKEN|PASSWORD|SECRET).*")
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@|\b(wandb_v1_\w+|[0-9a-f]{40})\b")
_QUIET = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1"}
# A factory's arguments may hold anything.
_NOT_SHOWN = {"factory_args", "layout", "lengths", "source", "inference", *TRACKERS}

log = logging.getLogger(__name__)


class Tracker:
    """The process with one tracker's client, for one attempt. Of its output, only its own remarks reach the log."""

    def __init__(self, name: str, job: Job, output: HeldFolder) -> None:
        self._name = name
        self._lines: queue.Queue[str] = queue.Queue()
        self._is_behind = False
        folder = cache_folder() if output.home.is_remote else output.path
        self._process = subprocess.Popen(
            [sys.executable, "-m", "uniorch.train.monitoring.tracker_client"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**_QUIET, **os.environ},
            cwd="/",
            text=True,
            errors="replace",
            start_new_session=True,
        )
        run = {"tracker": name, "id": _run_id(output), "name": job.name, "folder": str(folder.absolute())}
        config = dict(_flattened(job.model_dump(mode="json", exclude=_NOT_SHOWN, exclude_none=True)))
        self._put({**run, "settings": getattr(job, name).model_dump(mode="json"), "config": config})
        threading.Thread(target=self._feed, name=name, daemon=True).start()
        self._listener = threading.Thread(target=self._listen, name=name, daemon=True)
        self._listener.start()

    def add(self, step: int, curves: Mapping[str, float]) -> None:
        if self._lines.qsize() < MAX_UNREAD_ROWS:
            self._put({"step": step, "time": time.time(), "curves": curves})
        elif not self._is_behind:
            self._is_behind = True
            self._warn("its client does not keep up, so some rows are left out")

    def end(self, state: str) -> None:
        """Returns at once."""
        self._put({"state": state})
        self._lines.put("")

    def wait(self, deadline: float) -> None:
        """Ends the client at the latest then."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0.0, deadline - time.monotonic()))
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
        self._listener.join(1)
        if self._process.wait():
            self._warn("it may lack some of the metrics; metrics.jsonl has all")

    def _put(self, message: Mapping[str, Any]) -> None:
        self._lines.put(json.dumps(message) + "\n")

    def _feed(self) -> None:
        assert self._process.stdin is not None
        with suppress(OSError), self._process.stdin as pipe:
            while line := self._lines.get():
                pipe.write(line)
                pipe.flush()

    def _listen(self) -> None:
        for line in self._process.stdout or ():
            if line.startswith(ANSWER_PREFIX):
                self._warn(without_secrets(line.removeprefix(ANSWER_PREFIX).strip())[:400])

    def _warn(self, text: str) -> None:
        log.warning("%s: %s", self._name, text)


class Trackers:
    """Those that a job asks for."""

    def __init__(self, job: Job, output: HeldFolder) -> None:
        self._trackers = []
        for name in (name for name in TRACKERS if getattr(job, name)):
            try:
                self._trackers.append(Tracker(name, job, output))
            except OSError as error:
                log.warning("%s: its client cannot start (%s); metrics.jsonl has the metrics", name, error)

    def add(self, step: int, curves: Mapping[str, float]) -> None:
        for tracker in self._trackers:
            tracker.add(step, curves)

    def close(self, state: str, *, wait: bool) -> None:
        """A recovery must not ``wait``."""
        trackers, self._trackers = self._trackers, []
        deadline = time.monotonic() + LAST_ROWS_SECONDS
        for tracker in trackers:
            tracker.end(state)
        for tracker in trackers:
            if wait:
                tracker.wait(deadline)
            else:
                threading.Thread(target=tracker.wait, args=(deadline,), daemon=True).start()


def without_secrets(text: str) -> str:
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.fullmatch(name) and value.strip():
            text = text.replace(value.strip(), "***")
    return _CREDENTIALS.sub("***", text)


def _run_id(output: HeldFolder) -> str:
    """It stays in the folder, so that a resumed run goes on with the same curves."""
    with suppress(InputError):
        if re.fullmatch(r"[0-9a-f]{16}", known := str(read_json(output.tracking).get("id"))):
            return known
    run_id = secrets.token_hex(8)
    with suppress(OSError):
        output.write_json(output.tracking, {"id": run_id})
    return run_id


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if key in ("optimizer", "lora", "scheduling"):
            yield from _flattened(value, f"{key}.")
        else:
            yield prefix + key, value
