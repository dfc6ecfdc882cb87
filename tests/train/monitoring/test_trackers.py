"""Weights & Biases and MLflow get a run's curves through their own clients, offline."""

import json
import logging
import os
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.jobs import read_metrics, read_status
from tests.support.ranks import run_ranks
from tests.support.tasks import task_settings

SECRET = "s3cret-of-the-tracker"


def with_environment(variables, _rank):
    os.environ.update(variables)


def test_both_get_every_step_and_a_resumed_run_goes_on_with_the_same_curves(tmp_path, monkeypatch):
    variables = {"WANDB_API_KEY": SECRET, "MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_DISABLE_TELEMETRY": "true"}
    variables |= {f"WANDB_{name}_DIR": str(tmp_path / "wandb") for name in ("CACHE", "CONFIG", "DATA")}
    trackers = {"wandb": {"project": "tides", "mode": "offline"}, "mlflow": {"tracking_uri": str(tmp_path / "mlruns")}}
    for steps in (2, 4):
        settings = {**task_settings(), **trackers, "steps": steps, "name": "first"}
        run_ranks(settings, tmp_path / "out", devices=1, resume=steps > 2, prepare=partial(with_environment, variables))
    losses = {row["step"]: row["loss"] for row in read_metrics(tmp_path / "out")}

    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    from mlflow import MlflowClient

    client = MlflowClient(str(tmp_path / "mlruns"))
    [run] = client.search_runs([client.get_experiment_by_name("uniorch").experiment_id])
    assert (run.info.run_name, run.info.status, run.data.params["optimizer.name"]) == (
        "first",
        "FINISHED",
        settings["optimizer"]["name"],
    )
    assert {each.step: each.value for each in client.get_metric_history(run.info.run_id, "loss")} == losses

    files = sorted((tmp_path / "out").glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    stored = b"".join(file.read_bytes() for file in files)
    assert b"tides" in stored and all(json.dumps(loss).encode()[:12] in stored for loss in losses.values())
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


class Broken(BaseHTTPRequestHandler):
    """Quotes the caller's token in its error."""

    def do_GET(self):
        self.server.tokens.append(token := self.headers.get("Authorization", ""))
        self.send_response(403)
        self.end_headers()
        self.wfile.write(f"no use for {token}".encode())

    def log_message(self, *_):
        pass


def logging_warnings(_rank):
    os.environ["MLFLOW_TRACKING_TOKEN"] = SECRET
    lines = []
    logging.getLogger("uniorch").addHandler(handler := logging.Handler())
    handler.emit = lambda record: lines.append(record.getMessage())
    return lambda: lines


def test_an_outage_costs_a_warning_that_holds_no_key(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Broken) as server:
        server.tokens = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {**task_settings(), "mlflow": {"tracking_uri": f"http://127.0.0.1:{server.server_port}"}}
        [warnings] = run_ranks(settings, tmp_path / "out", devices=1, prepare=logging_warnings)
        server.shutdown()
    assert read_status(tmp_path / "out")["state"] == "succeeded"
    assert SECRET in server.tokens[0]
    assert "no use for Bearer ***" in warnings[0] and "metrics.jsonl has all" in warnings[-1]
    assert SECRET not in "".join(warnings) + (tmp_path / "out/plan.json").read_text()
