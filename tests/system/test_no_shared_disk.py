"""A fleet on loopback in which a mount namespace hides the user's folder from one node."""

import shutil

from transformers import AutoModelForCausalLM

from tests.needs import need, need_root
from tests.support.commands import descendants, uniorch
from tests.support.fleet import running
from tests.support.jobs import job_settings, read_metrics, read_status
from tests.support.reference import assert_same_curve, assert_same_weights, train_plainly
from uniorch.sdk import LogLine, Saved, StepReport


def seeing(other, in_place_of, cache):
    """Runs a command that finds ``other`` under the path of another folder, and has a cache of its own."""
    script = 'mount --bind "$1" "$2" && shift 2 && exec "$@"'
    return "unshare", "--mount", "sh", "-c", script, "-", other, in_place_of, "env", f"XDG_CACHE_HOME={cache}"


def test_a_node_with_other_files_leads_a_job_and_is_lost_and_the_run_is_whole_without_it(tmp_path):
    need_root()
    need(shutil.which("unshare"), "needs unshare")
    desk, decoy, cache = tmp_path / "desk", tmp_path / "decoy", tmp_path / "cache"
    optimizer = {"name": "sgd", "lr": 0.005, "momentum": 0.9}
    settings = job_settings(desk, layers=1, steps=120, checkpoint_every=10, keep_checkpoints=2, optimizer=optimizer)
    settings["layout"] = {"dp": 2}
    shutil.copytree(desk / "model", decoy / "model")
    weights = decoy / "model/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-64] + bytes(64))
    output, lines = desk / "out", []
    with running(tmp_path, "gateway", "tccl", "hhem") as fleet:
        fleet.join(far=1, inside=seeing(decoy, desk, cache))
        fleet.join(near=1)
        client = fleet.client()
        job = client.submit(settings, output)
        saved_step, before = 0, None
        for event in client.watch(job.id):
            if isinstance(event, LogLine):
                lines.append((event.node, event.text))
            elif isinstance(event, Saved):
                saved_step = event.step
            elif isinstance(event, StepReport) and saved_step and event.step % 10 > 3 and not before:
                before = read_status(output)
                assert len(list(output.glob(f"checkpoints/step-{saved_step:08d}/*.distcp"))) == 2
                for process in descendants(fleet.processes["far"]):
                    process.kill()
                fleet.kill("far")
        status = client.status(job.id)
    assert status.state == "succeeded", (status.error, lines)
    assert [worker["host"] for worker in before["workers"]] == ["far", "near"]
    assert [worker.pid for worker in status.workers] == [before["workers"][1]["pid"]]
    assert {node for node, text in lines if "uses a copy" in text or "through the head" in text} == {"far"}
    model, expected = train_plainly(settings)
    assert [row["step"] for row in read_metrics(output)] == list(range(1, 121))
    assert_same_curve(read_metrics(output), expected)
    assert not [path for path in output.rglob("*.json") if str(cache) in path.read_text()]
    assert {path.name for path in decoy.iterdir()} == {"model"}
    uniorch("export", output, "--to", tmp_path / "trained")
    assert_same_weights(AutoModelForCausalLM.from_pretrained(tmp_path / "trained"), model, tolerance=1e-4)
