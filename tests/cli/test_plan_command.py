"""``uniorch plan`` and ``uniorch profile``, and the loop that closes while a job runs."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.commands import started, uniorch, wait_for
from tests.support.jobs import cpu_cluster, job_settings, make_model, ragged_rows, read_metrics, read_status, write_json
from tests.support.reference import assert_same_curve, train_plainly
from tests.support.tasks import plain_curve, task_settings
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
    slowing, deadline = DutyCycle(read_status(output)["workers"][1]["pid"], 0.2), time.monotonic() + 90
    try:
        while process.poll() is None and not until():
            assert time.monotonic() < deadline, "timed out"
            signal.sigtimedwait([], min(0.05, slowing.tick()))
    finally:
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


def moved(folder, settings, devices, slow, *, in_place):
    """The stage of rank 1 before and after the move that ``slow`` causes, the metrics and the log."""
    job, cluster, output = write_json(folder / "job.json", settings), cpu_cluster(folder, *devices), folder / "out"

    def rank_one():
        plan, worker = json.loads((output / "plan.json").read_text()), read_status(output)["workers"][1]
        stages = (stage for replica in plan["replicas"] for stage in replica["stages"])
        assert plan["recovery"] == "peers"
        return {stage["devices"][0]: stage for stage in stages}, worker

    with started("train", job, "--cluster", cluster, "--output", output) as process:
        wait_for(lambda: read_metrics(output))
        before, worker = rank_one()
        slow(process, output, until=lambda: read_status(output)["attempt"] > 1)
        wait_for(lambda: sum(row["attempt"] == 2 for row in read_metrics(output)) >= 2)
        after, _ = rank_one()
        assert (worker["pid"] in [each["pid"] for each in read_status(output)["workers"]]) == in_place
        process.terminate()
        shown = process.communicate(timeout=60)[0]
    metrics = read_metrics(output)
    assert [row["step"] for row in metrics] == list(range(1, len(metrics) + 1))
    return before[worker["device"]], after[worker["device"]], metrics, shown


def test_layers_move_by_a_checkpoint_where_a_handover_has_no_room(tmp_path):
    """No device has the memory for a replica, and one key/value head rules out tensor parallel.

    On two devices, a stage with its mirror is as large as a replica, so the measured speeds would choose between them.
    """
    settings = wide_job(tmp_path, 12, steps=100_000, sharding="optimizer")
    before, after, metrics, shown = moved(tmp_path, settings, [{"memory_gb": 0.445}] * 3, slow_down, in_place=False)
    assert "the layers move to" in shown and after["layers"] < before["layers"]
    assert_same_curve(metrics, train_plainly({**settings, "steps": len(metrics)})[1])


def test_layers_move_in_place_where_it_has(tmp_path):
    """Adapters are little state to hand over. They learn nothing here, so the loss is that of the plain model."""
    settings = wide_job(tmp_path, 12, steps=100_000, sharding="optimizer", lora={"rank": 4})
    settings["optimizer"]["lr"] = 0.0
    before, after, metrics, shown = moved(tmp_path, settings, [{"memory_gb": 0.419}] * 2, slow_down, in_place=True)
    assert "the layers move to" in shown and after["layers"] < before["layers"]
    plain = train_plainly({**settings, "steps": len(metrics)})[1]
    assert [row["loss"] for row in metrics] == pytest.approx([row["loss"] for row in plain], rel=1e-5)


def test_the_optimizers_shares_move_in_place_away_from_a_slowed_replica(tmp_path):
    def slow(process, output, until):
        (tmp_path / "slow").write_text(str(read_status(output)["workers"][1]["pid"]))
        wait_for(until)

    settings = {**task_settings(slow=str(tmp_path / "slow")), "steps": 100_000, "scheduling": {"devices": 3}}
    settings["factory"] = settings["factory"].replace(":regression", ":sluggish")
    before, after, metrics, shown = moved(tmp_path, settings, [{}] * 3, slow, in_place=True)
    assert "the shares of the work move" in shown and after["optimizer_share"] < before["optimizer_share"]
    assert_same_curve(metrics, plain_curve({**settings, "steps": len(metrics)}))
