"""``uniorch plan`` and ``uniorch profile``, and the loop that closes while a job runs."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import started, uniorch, wait_for
from tests.support.jobs import cpu_cluster, job_settings, make_model, ragged_rows, read_metrics, read_status, write_json
from tests.support.reference import assert_same_curve, train_plainly
from uniorch.hal.throttle import DutyCycle

FLEET = Path(__file__).parents[2] / "examples/fleet"
WITHOUT_TORCH = """
import sys
from importlib import metadata
version = metadata.version
metadata.version = lambda name: version("no-such-package" if name == "torch" else name)
sys.modules["torch"] = sys.modules["transformers"] = None
from uniorch.cli.main import main
main()
"""


@pytest.mark.parametrize("model", ["glm-130b", "bloom-176b"])
def test_the_examples_are_planned_explained_and_drawn(tmp_path, model):
    arguments = ["plan", FLEET / f"{model}.yaml", "--cluster", FLEET / "cluster.yaml"]
    shown = uniorch(*arguments, "--plot", tmp_path / "plan.png").stdout
    for words in ("ascend-910b3", "bf16", "datasheet", "bubble", "best single chip type", "best even split"):
        assert words in shown
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


def test_a_plan_needs_no_torch_and_prints_one_document(tmp_path):
    nodes = [
        {"name": "local", "devices": [{"chip": "cpu"}, {"chip": "cpu", "throttle": 0.33}]},
        {"name": "dgx", "count": 32, "devices": [{"chip": "a100-80gb", "count": 8}], "network_gbps": 1600},
    ]
    cluster = write_json(tmp_path / "cluster.json", {"nodes": nodes})
    command = [sys.executable, "-c", WITHOUT_TORCH, "plan", FLEET / "glm-130b.yaml", "--cluster", cluster, "--json"]
    plan = json.loads(subprocess.check_output(command))
    assert plan["tokens_per_second"] == pytest.approx(4224 * 2048 / plan["step_seconds"])
    assert sum(replica["samples"] for replica in plan["replicas"]) == 4224
    assert {sum(stage["layers"] for stage in replica["stages"]) for replica in plan["replicas"]} == {70}
    assert all(0 < stage["memory_bytes"] <= 80 << 30 for replica in plan["replicas"] for stage in replica["stages"])
    assert {"local/0", "local/1"} <= {each["device"] for each in plan["left_out"]}


def test_profiled_layers_are_planned_with(tmp_path):
    settings, cluster = job_settings(tmp_path, layout={"dp": 2}), cpu_cluster(tmp_path, {}, {"throttle": 0.2})
    job = write_json(tmp_path / "job.json", settings)
    uniorch("profile", job, "--cluster", cluster, "--to", tmp_path / "times.json")
    write_json(job, {**settings, "layer_times": "times.json"})
    replicas = json.loads(uniorch("plan", job, "--cluster", cluster, "--json").stdout)["replicas"]
    fast, slow = (replica["stages"][0] for replica in replicas)
    assert fast["source"] == slow["source"] == "profiled"
    assert slow["backward_seconds"] + slow["forward_seconds"] > fast["backward_seconds"] + fast["forward_seconds"]
    write_json(job, {**settings, "layer_times": "times.json", "sequence_length": 8})
    assert "profile again" in uniorch("plan", job, "--cluster", cluster, expect=2).stderr


def slow_down(process, output, until):
    """Rank 1, from outside, after the devices were measured as equal."""
    wait_for(lambda: len(read_metrics(output)) >= 3)
    slowing = DutyCycle(read_status(output)["workers"][1]["pid"], 0.2)
    while process.poll() is None and not until():
        signal.sigtimedwait([], min(0.05, slowing.tick()))
    slowing.release()


def wide_job(folder, layers, **changes):
    model = make_model(folder / "wide", layers=layers, hidden_size=256, intermediate_size=768, num_key_value_heads=1)
    optimizer = {"name": "sgd", "lr": 0.02}
    rows = [row for row in ragged_rows(256, 32) if len(row["input_ids"]) > 24]
    return job_settings(folder, model=str(model), rows=rows, optimizer=optimizer, sequence_length=32, **changes)


def test_samples_follow_a_slowdown_and_the_next_plan_has_learnt(tmp_path):
    settings, output = wide_job(tmp_path, 1, steps=25, global_batch_size=96), tmp_path / "out"
    arguments = [write_json(tmp_path / "job.json", settings), "--cluster", cpu_cluster(tmp_path, {}, {})]
    with started("train", *arguments, "--output", output, env={"XDG_CACHE_HOME": str(tmp_path)}) as process:
        slow_down(process, output, until=lambda: False)
        assert process.wait() == 0, process.stdout.read()
    metrics = read_metrics(output)
    assert metrics[0]["samples"] == [48, 48]
    assert metrics[-1]["samples"][0] > 60
    assert_same_curve(metrics, train_plainly(settings)[1])
    plan = json.loads(uniorch("plan", *arguments, "--json", env={"XDG_CACHE_HOME": str(tmp_path)}).stdout)
    assert plan["replicas"][0]["stages"][0]["source"] == "learnt"


def test_layers_move_away_from_a_slowed_stage_and_the_loss_does_not_notice(tmp_path):
    """Neither device has the memory for the whole model, and one key/value head rules out tensor parallel, so
    the planner builds a pipeline. Mirrors would take the room that the layers move to."""
    settings, output = wide_job(tmp_path, 12, steps=100_000, recovery="checkpoint"), tmp_path / "out"
    cluster = cpu_cluster(tmp_path, *[{"memory_gb": 0.455}] * 2)
    with started(
        "train", write_json(tmp_path / "job.json", settings), "--cluster", cluster, "--output", output
    ) as process:

        def layers_by_device():
            [replica] = json.loads((output / "plan.json").read_text())["replicas"]
            return {stage["devices"][0]: stage["layers"] for stage in replica["stages"]}

        wait_for(lambda: read_metrics(output))
        before = layers_by_device()
        slow_down(process, output, until=lambda: read_status(output)["state"] != "running")
        wait_for(lambda: sum(row["attempt"] == 2 for row in read_metrics(output)) >= 2)
        after = layers_by_device()
        process.terminate()
        assert "the layers move to" in process.communicate(timeout=60)[0]
    assert after["local/1"] < before["local/1"]
    metrics = read_metrics(output)
    assert [row["step"] for row in metrics] == list(range(1, len(metrics) + 1))
    assert_same_curve(metrics, train_plainly({**settings, "steps": len(metrics)})[1])
