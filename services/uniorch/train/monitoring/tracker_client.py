"""``python -m uniorch.train.monitoring.tracker_client``: passes the rows on its input to a tracker's own client.

The first line describes the run. It is a process of its own, so that no outage, hang or import reaches the worker.
"""

from __future__ import annotations

import json
import os
import queue
import sys
import threading
import time
from typing import Any, Protocol

from uniorch.core.host.python_env import ANSWER_PREFIX

RETRY_SECONDS = (1.0, 5.0, 30.0)
MAX_WAITING_ROWS = 100_000
_ROWS_AT_ONCE = 100
_RUN_TAG = "uniorch.run"

Row = dict[str, Any]


class Client(Protocol):
    def log(self, rows: list[Row]) -> None: ...
    def finish(self, state: str) -> None: ...


class WandbClient:
    """Steps are a metric of their own, since a run that falls back to a checkpoint takes some again."""

    def __init__(self, run: Row) -> None:
        import wandb

        self._run = wandb.init(
            **{key: value for key, value in run["settings"].items() if value},
            id=run["id"],
            resume="allow",
            name=run["name"] or None,
            config=run["config"],
            dir=os.environ.get("WANDB_DIR") or run["folder"],
            settings=wandb.Settings(console="off", silent=True, symlink=False, disable_git=True),
        )
        self._run.define_metric("*", step_metric="step")

    def log(self, rows: list[Row]) -> None:
        for row in rows:
            self._run.log({**row["curves"], "step": row["step"]})

    def finish(self, state: str) -> None:
        self._run.finish(exit_code=int(state == "failed"))


class MlflowClient:
    def __init__(self, run: Row) -> None:
        import mlflow
        from mlflow.entities import Param

        settings = run["settings"]
        self._client = client = mlflow.MlflowClient(settings["tracking_uri"])
        name = settings["experiment"] or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "uniorch"
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
        if earlier := client.search_runs([experiment], f"tags.`{_RUN_TAG}` = '{run['id']}'", max_results=1):
            self._id = earlier[0].info.run_id
            client.update_run(self._id, "RUNNING")
        else:
            self._id = client.create_run(experiment, tags={_RUN_TAG: run["id"]}, run_name=run["name"]).info.run_id
            parameters = [Param(key, str(value)[:500]) for key, value in run["config"].items()]
            client.log_batch(self._id, params=parameters)

    def log(self, rows: list[Row]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(key, value, int(row["time"] * 1000), row["step"])
            for row in rows
            for key, value in row["curves"].items()
        ]
        self._client.log_batch(self._id, metrics=metrics)

    def finish(self, state: str) -> None:
        self._client.set_terminated(self._id, {"succeeded": "FINISHED", "failed": "FAILED"}.get(state, "KILLED"))


def say(text: str) -> None:
    print(ANSWER_PREFIX + " ".join(text.split()), flush=True)


def read_rows(waiting: queue.Queue[Row]) -> None:
    """The last one has the run's ``state``."""
    state, is_full = "", False
    for line in sys.stdin:
        row = json.loads(line)
        if "state" in row:
            state = row["state"]
        elif waiting.qsize() < MAX_WAITING_ROWS:
            waiting.put(row)
        elif not is_full:
            is_full = True
            say(f"{MAX_WAITING_ROWS:,} rows wait for it, so later ones are left out")
    waiting.put({"state": state})


def main() -> int:
    run, waiting = json.loads(sys.stdin.readline()), queue.Queue[Row]()
    threading.Thread(target=read_rows, args=(waiting,), daemon=True).start()
    kind = WandbClient if run["tracker"] == "wandb" else MlflowClient
    client: Client | None = None
    rows: list[Row] = []
    state, failures = None, 0
    while True:
        while state is None and len(rows) < _ROWS_AT_ONCE and not (waiting.empty() and (rows or client is None)):
            if "state" in (row := waiting.get()):
                state = row["state"]
            else:
                rows.append(row)
        try:
            client = client or kind(run)
            if rows:
                client.log(rows)
            rows = []
            if state is not None:
                client.finish(state)
                return 0
        except Exception as error:  # Each client raises its own, and its HTTP library's.
            if not failures:
                say(f"it does not take the metrics, and is tried again ({type(error).__name__}: {error})")
            elif state is not None:
                return 1
            deadline = time.monotonic() + RETRY_SECONDS[min(failures, len(RETRY_SECONDS) - 1)]
            while (
                state is None and time.monotonic() < deadline and not (waiting.queue and "state" in waiting.queue[-1])
            ):
                time.sleep(0.1)
            failures += 1
        else:
            if failures:
                say("it takes the metrics again")
            failures = 0


if __name__ == "__main__":
    sys.exit(main())
