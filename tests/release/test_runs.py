"""A run that a release left goes on exactly as it would have under that release."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.release.record import LAST_STEP, ROUNDING, SAVED_STEP, WORKPLACE, cluster_of
from tests.support.commands import uniorch
from tests.support.fleet import free_address
from tests.support.jobs import read_metrics, read_status, write_json


def assert_went_on_as_released(stored, name):
    expected = [json.loads(line) for line in (stored / f"{name}-metrics.jsonl").read_text().splitlines()]
    rows = read_metrics(run := stored / f"{name}-run")
    assert rows[:SAVED_STEP] == expected[:SAVED_STEP] and len(rows) == LAST_STEP
    for row, released in zip(rows, expected, strict=True):
        assert row.keys() >= released.keys()
        for key in ("step", "attempt", "tokens", "input_tokens"):
            assert row[key] == released[key], f"{key} of step {row['step']}"
        for key in ("lr", "loss", "grad_norm"):
            assert row[key] == pytest.approx(released[key], rel=ROUNDING), f"{key} of step {row['step']}"
    assert (read_status(run)["state"], read_status(run)["attempt"]) == ("succeeded", 2)


@pytest.mark.parametrize(("name", "tokens"), [("text", "removed"), ("mixed", "kept")])
def test_a_resumed_run_takes_the_samples_and_reaches_the_losses_that_the_release_did(stored, name, tokens):
    run = stored / f"{name}-run"
    assert any((run / "tokens").iterdir())
    if tokens == "removed":
        shutil.rmtree(run / "tokens")
    uniorch("train", stored / f"{name}.json", "--output", run, "--resume", *cluster_of(stored, name))
    assert_went_on_as_released(stored, name)


def test_a_released_plan_resumes_its_run_under_the_users_own_torchrun(stored):
    document = json.loads((stored / "rows-run/plan.json").read_text().replace(str(WORKPLACE), str(stored)))
    document["job"]["steps"] = LAST_STEP
    worker = ["-m", "uniorch.train.worker", "--plan", write_json(stored / "plan.json", document)]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-port", free_address().split(":")[1]]
    command = [*torchrun, *worker, "--output", stored / "rows-run", "--resume"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stdout + result.stderr
    assert_went_on_as_released(stored, "rows")


def test_a_released_checkpoint_still_refuses_other_data(stored):
    (stored / "text.txt").write_text("Quite another text, and long enough for a few samples.\n" * 9)
    arguments = ["--output", stored / "text-run", "--resume", "--cluster", stored / "cluster.json"]
    assert "changed" in uniorch("train", stored / "text.json", *arguments, expect=2).stderr


def test_a_released_checkpoint_exports_the_weights_that_the_release_exported(stored):
    uniorch("export", stored / "rows-run", "--to", stored / "export")
    ours, released = (load_file(stored / name / "model.safetensors") for name in ("export", "rows-export"))
    torch.testing.assert_close(ours, released, rtol=0, atol=0)
    embedding = AutoModelForCausalLM.from_pretrained(stored / "export").get_input_embeddings()
    assert torch.equal(embedding.weight, released["model.embed_tokens.weight"])
