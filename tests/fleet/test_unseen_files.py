"""A user whose folder neither the head nor its node can see."""

import asyncio
import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from tests.needs import need, need_root
from tests.support import tasks
from tests.support.answers import greedy, loaded, read_rows, write_prompts
from tests.support.commands import uniorch, wait_for
from tests.support.fleet import running
from tests.support.jobs import job_settings, ragged_rows, read_metrics, read_status, write_json, write_rows
from tests.support.ranks import train
from tests.support.reference import assert_same_curve
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.sdk import AsyncClient, InferenceReport, InputError, NotFoundError, generation_job
from uniorch.train.checkpoint.export import export

CONFIG = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "vocab_size": 300,
}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """To the services, ``desk`` is another folder, with another model in it."""
    need_root()
    need(subprocess.run(["unshare", "--mount", "true"]).returncode == 0, "needs mount namespaces")
    desk, decoy = tmp_path_factory.mktemp("desk"), tmp_path_factory.mktemp("decoy")
    for folder, layers in ((desk, 3), (decoy, 5)):
        (folder / "model").mkdir()
        write_json(folder / "model/config.json", {**CONFIG, "num_hidden_layers": layers})
    inside = ["unshare", "--mount", "sh", "-c", f'mount --bind {decoy} {desk} && exec "$@"', "-"]
    with running(tmp_path_factory.mktemp("fleet")) as fleet:
        place = ["--listen", fleet.address, "--state", fleet.state.path, "--cluster", fleet._cluster("local", [{}])]
        fleet._spawn("all", "all", *place, inside=inside)
        fleet._await(["all"])
        fleet.desk, fleet.decoy = desk, decoy
        yield fleet


def test_the_head_plans_for_the_users_model_and_not_for_its_own_at_that_path(fleet):
    async def plan():
        async with AsyncClient(state=fleet.state.path) as client:
            return await client.plan(
                {"model": str(fleet.desk / "model"), "global_batch_size": 2, "sequence_length": 16}
            )

    assert sum(stage.layers for stage in asyncio.run(plan()).replicas[0].stages) == 3


def test_a_detached_run_is_exported_and_goes_on_from_the_head_or_from_the_users_copy(fleet):
    desk, output = fleet.desk, fleet.desk / "run"
    (token := desk / "token").touch(0o600)
    token.write_text(fleet.token("ada", "red"))
    client = fleet.client(token.read_text())
    factory = Path(shutil.copy(tasks.__file__, desk))
    settings = {
        **tasks.task_settings(),
        "factory": f"{factory}:regression",
        "checkpoint_every": 1,
        "keep_checkpoints": 2,
    }
    write_json(desk / "job.json", {**settings, "steps": 3})
    connection = ["--address", fleet.address, "--token-file", token]
    result = uniorch("submit", desk / "job.json", "--output", output, "--request-id", "one", *connection)
    first = result.stdout.strip()
    assert "Sending files: 100%" in result.stderr
    wait_for(lambda: client.status(first).ended)
    assert client.status(first).state == "succeeded", client.why(first)
    assert not OutputFolder(output).checkpoint_steps()
    assert client.submit(desk / "job.json", output, request_id="one").id == first
    shutil.copytree(output, desk / "stolen")
    with pytest.raises(NotFoundError):
        fleet.client(fleet.token("bob", "blue")).fetch(desk / "stolen")

    assert "Exported step 3" in uniorch("export", output, "--to", desk / "exported").stdout
    assert OutputFolder(output).checkpoint_steps() == [2, 3]
    with pytest.raises(InputError, match="already holds a run"):
        client.submit(settings, output)

    uploads = sorted((fleet.state.path / "files/inputs").rglob("*"))
    assert client.wait(client.submit({**settings, "steps": 5}, output, resume=True).id).state == "succeeded"
    assert sorted((fleet.state.path / "files/inputs").rglob("*")) == uploads
    assert OutputFolder(output).checkpoint_steps() == [4, 5]

    second = read_status(output)["job_id"]
    assert client.fetch(desk / "copy", job_id=second).ended and read_metrics(desk / "copy") == read_metrics(output)
    client.fetch(output, drop=True)
    assert not list((fleet.state.path / "files/runs/red").iterdir())
    last = client.wait(client.submit({**settings, "steps": 7}, output, resume=True).id)
    assert (read_status(output)["job_id"], read_status(output)["state"]) == (last.id, "succeeded"), last.error
    assert_same_curve(read_metrics(output), tasks.plain_curve({**settings, "steps": 7}))
    assert OutputFolder(output).checkpoint_steps() == [6, 7]
    assert [path.name for path in fleet.decoy.iterdir()] == ["model"]
    audited = [json.loads(line)["method"] for line in (fleet.state.path / "audit.jsonl").read_text().splitlines()]
    assert {"PutFile", "SubmitJob", "DropKeptRun"} == set(audited)


def test_the_queue_generates_and_scores_with_the_best_checkpoint_of_a_run_that_only_the_user_has(fleet):
    desk, rows = fleet.desk / "inference", ragged_rows(4, seed=5)
    settings = job_settings(desk, layers=1, steps=3, eval_every=1, checkpoint_every=1, keep_checkpoints=1, lora={})
    settings |= {"eval_data": str(write_rows(desk / "held-out.jsonl", rows)), "optimizer": {"lr": 0.2}}
    best = min(train(settings, run := desk / "run", devices=1), key=lambda row: row["eval_loss"])
    assert OutputFolder(run).checkpoint_steps() == [best["step"], 3]
    export(OutputFolder(run), best["step"], desk / "best", torch.float32, adapter=False)
    prompts = write_prompts(desk / "prompts.jsonl", 5)

    client = fleet.client()
    job = client.submit(generation_job(run, desk / "prompts.jsonl", step="best", max_new_tokens=6), desk / "answered")
    reports = [event for event in client.watch(job.id) if isinstance(event, InferenceReport)]
    assert (client.status(job.id).state, reports[-1].done) == ("succeeded", 5), client.why(job.id)
    answers = [row["output_ids"] for row in read_rows(desk / "answered/answers.jsonl")]
    assert answers == greedy(loaded(desk / "best"), prompts, 6)

    scored = uniorch("eval", run, "--step", "best", "--queue", "--state", fleet.state.path, "--json")
    assert json.loads(scored.stdout)["loss"] == pytest.approx(best["eval_loss"], rel=1e-5)
