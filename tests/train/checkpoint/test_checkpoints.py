"""Checkpoints outlive their layout, and a failure while saving."""

import errno
import itertools
import json
import os

import pytest

from tests.support.jobs import job_settings, make_model, ragged_rows, read_metrics, read_status, replica, write_rows
from tests.support.ranks import exported_model, run_ranks, train
from tests.support.reference import assert_same_curve, assert_same_weights, train_plainly
from tests.support.tasks import plain_curve, task_settings
from tests.train.checkpoint.one_rank import flip_a_bit
from uniorch.core.errors import InputError, UniOrchError
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.train.fence import HeldFolder

ONE, TWO = [replica(8, (4, 0))], [replica(5, (4, 0)), replica(3, (4, 1))]
ADAMW = {"name": "adamw", "lr": 3e-3}


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_t10_a_run_moves_between_layouts_with_the_same_samples_and_loss(tmp_path, kind):
    settings = job_settings(tmp_path, kind, shuffle=True, optimizer=ADAMW)
    expected = train({**settings, "steps": 8, "layout": ONE}, tmp_path / "straight")
    layouts = [{"dp": 2, "pp": 2}, [replica(8, (1, 0), (2, 1), (1, 2))], {"dp": 2, "tp": 2}, ONE]
    for turn, layout in enumerate(layouts):
        metrics = train({**settings, "steps": 2 * turn + 2, "layout": layout}, tmp_path / "moved", resume=turn > 0)
    assert_same_curve(metrics, expected)
    assert [row["tokens"] for row in metrics] == [row["tokens"] for row in expected]
    assert [(row["step"], row["attempt"]) for row in metrics] == [(step + 1, step // 2 + 1) for step in range(8)]
    assert_same_weights(exported_model(tmp_path / "moved"), exported_model(tmp_path / "straight"), tolerance=2e-3)


def test_dropout_repeats_after_a_resume(tmp_path):
    model = make_model(tmp_path / "dropping", "gpt2", resid_pdrop=0.2, attn_pdrop=0.2)
    settings = job_settings(tmp_path, model=str(model), layout=TWO)
    train({**settings, "steps": 2}, tmp_path / "out")
    assert_same_curve(train(settings, tmp_path / "out", resume=True), train(settings, tmp_path / "straight"), 1e-6)


def fill_the_disk_after_the_first_save(rank):
    from uniorch.train.checkpoint import saver

    write, calls = saver.write_shard, itertools.count(1)

    def failing(*arguments):
        if rank == 1 and next(calls) > 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(*arguments)

    saver.write_shard, saver.WRITE_PAUSES_SECONDS, saver.LAST_CHECKPOINT_SECONDS = failing, (0.01,), 0.1


def test_t11_only_the_last_checkpoint_fails_a_job_whose_disk_is_full_and_the_one_before_stays(tmp_path):
    settings, output = job_settings(tmp_path, layout=TWO, checkpoint_every=2, optimizer=ADAMW), tmp_path / "out"
    with pytest.raises(UniOrchError, match=r"step-00000005: .* not be written \(rank 1: No space left on device"):
        train(settings, output, prepare=fill_the_disk_after_the_first_save)
    assert (OutputFolder(output).checkpoint_steps(), len(read_metrics(output))) == ([2], 5)
    assert read_status(output)["state"] == "failed"
    assert not list(output.glob(".*/**/*.distcp"))
    assert_same_curve(train(settings, output, resume=True), train_plainly(settings)[1])


def see_another_folder(rank):
    from uniorch.train import claim

    if rank == 1:
        claim.HeldFolder = lambda path, holder: HeldFolder(path.with_name("local-disk"), holder)


def test_t11_an_unshared_folder_is_refused_before_the_first_step(tmp_path):
    with pytest.raises(InputError, match="does not see the same folder"):
        run_ranks(job_settings(tmp_path, layout=TWO), tmp_path / "out", prepare=see_another_folder)
    assert not read_metrics(tmp_path / "out")


def test_the_last_checkpoints_are_kept_and_a_resume_falls_back_to_the_newest_intact_one(tmp_path):
    settings = {**task_settings(), "steps": 6, "checkpoint_every": 1, "keep_checkpoints": 4}
    run = OutputFolder(tmp_path / "out")
    train(settings, run.path, devices=2)
    assert sorted(path.name for path in run.checkpoints.iterdir()) == [f"step-0000000{step}" for step in (3, 4, 5, 6)]
    flip_a_bit(run.checkpoint(6) / "__1_0.distcp")
    flip_a_bit(run.checkpoint(5) / "manifest.json")
    (run.checkpoint(4) / "__0_0.distcp").unlink()
    settings |= {"steps": 8, "checkpoint_every": 5, "checkpoint_minutes": 1e-9, "keep_checkpoints": 2}
    metrics = train(settings, run.path, devices=2, resume=True)
    assert [row["attempt"] for row in metrics] == [1] * 3 + [2] * 5
    assert_same_curve(metrics, plain_curve(settings))
    assert sorted(path.name for path in run.checkpoints.iterdir()) == ["step-00000007", "step-00000008"]


@pytest.fixture
def finished(tmp_path):
    settings = job_settings(tmp_path, layout=ONE, steps=2)
    train(settings, tmp_path / "out")
    return {**settings, "steps": 4}, tmp_path / "out"


def test_a_resume_that_would_change_the_run_is_refused_and_loses_nothing(tmp_path, finished):
    settings, output = finished
    before = {path: path.read_bytes() for path in output.rglob("*") if path.is_file() and path.name != "status.json"}
    before = {path: content for path, content in before.items() if not path.parent.match(".uniorch-attempt-*")}
    for change, message in [
        ({"seed": 1}, "seed: was 0 at the checkpoint"),
        ({"optimizer": ADAMW}, "optimizer.name: was sgd"),
        ({"data": str(write_rows(tmp_path / "new.jsonl", ragged_rows(9)))}, "data: the file has changed"),
        ({"steps": 1}, "steps: the run is already at step 2"),
        ({"model": str(make_model(tmp_path / "wider", hidden_size=64))}, "use the model it came from"),
        ({"model": str(make_model(tmp_path / "flatter", layers=3)), "layout": None}, "use the model it came from"),
    ]:
        with pytest.raises(InputError, match=message):
            train({**settings, **change}, output, resume=True, devices=1)
    with pytest.raises(InputError, match="already holds a run"):
        train(settings, output)
    assert all(path.read_bytes() == content for path, content in before.items())
    assert len(train(settings, output, resume=True)) == 4


def test_a_damaged_or_newer_checkpoint_is_named(finished):
    settings, output = finished
    folder = OutputFolder(output).checkpoint(2)
    os.truncate(next(folder.glob("*.distcp")), 100)
    with pytest.raises(InputError, match=r"step-00000002: this checkpoint is damaged .* no earlier one is intact"):
        train(settings, output, resume=True)
    assert len(read_metrics(output)) == 2
    manifest = folder / "manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format_version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        train(settings, output, resume=True)
