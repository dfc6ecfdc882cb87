"""Checkpoints are written beside the training, and neither a slow nor a full disk ends it."""

import errno
import os
import threading
from concurrent import futures

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.support.commands import wait_for
from tests.support.jobs import read_metrics, read_status
from tests.train.checkpoint.one_rank import contents, fill, writing
from uniorch.core.errors import UniOrchError
from uniorch.core.formats.checkpoints import verify
from uniorch.train.checkpoint import clock, saver
from uniorch.train.monitoring.rows import RESERVE_BYTES

pytestmark = pytest.mark.usefixtures("one_rank")


@pytest.fixture
def disk_answers(monkeypatch):
    """No shard is written until this is set."""
    answers, write = threading.Event(), saver.write_shard
    monkeypatch.setattr(saver, "write_shard", lambda *arguments: answers.wait(60) and write(*arguments))
    yield answers
    answers.set()


def assert_holds(output, step):
    """As torch's own reader sees it."""
    verify(output.checkpoint(step))
    dcp.load(state := {"weight/w": torch.empty(40, 500)}, checkpoint_id=output.checkpoint(step))
    assert state["weight/w"].unique().tolist() == [step]


def test_training_goes_on_while_the_state_of_the_saved_step_is_written(tmp_path, disk_answers):
    with writing(tmp_path) as writer:
        writer.saver.save(writer.step(1))
        writer.step(2)
        assert (writer.saver.busy, writer.saved, writer.output.checkpoint_steps()) == (True, [], [])
        disk_answers.set()
        writer.saver.save(writer.step(3))
        writer.saver.save_last(writer.step(4))
        assert (writer.saver.busy, writer.saved) == (False, [1, 3, 4])
    for step in writer.saved:
        assert_holds(writer.output, step)


def test_without_room_for_a_snapshot_the_update_waits(tmp_path, disk_answers, caplog):
    with writing(tmp_path, room_bytes=1000) as writer, futures.ThreadPoolExecutor() as pool:
        writer.saver.save(writer.step(1))
        update = pool.submit(writer.step, 2)
        assert not futures.wait([update], 0.2).done
        disk_answers.set()
        update.result()
        writer.saver.wait()
    assert_holds(writer.output, 1)
    assert "its updates wait" in caplog.text


def test_a_save_that_a_regroup_interrupts_blocks_nobody_and_is_made_up_for(tmp_path, disk_answers):
    with writing(tmp_path) as first:
        first.saver.save(first.step(1))
        assert not first.clock.is_due(900)
    with writing(tmp_path, 2, start=1, clock=first.clock) as second:
        disk_answers.set()
        wait_for(lambda: not first.saver.busy)
        assert (first.saved, first.output.checkpoint_steps(incomplete=True), second.saver.saved_step) == ([], [], 0)
        assert second.clock.is_due(900)
        second.save(2)
        assert not second.clock.is_due(900)
    second.clock.set(2, unsaved_seconds=901)
    with writing(tmp_path, 3, start=2, clock=second.clock) as third:
        assert (third.clock.is_due(900), third.clock.is_due(0)) == (True, False)


def test_an_error_in_the_next_step_does_not_cost_the_checkpoint(tmp_path, disk_answers):
    def diverge():
        with writing(tmp_path) as writer:
            writer.saver.save(writer.step(1))
            threading.Timer(0.1, disk_answers.set).start()
            raise UniOrchError("the loss is not finite")

    with pytest.raises(UniOrchError, match="not finite"):
        diverge()
    verify(tmp_path / "checkpoints/step-00000001")


def test_a_passing_error_in_writing_costs_nothing(tmp_path, monkeypatch, caplog):
    errors, sync = [OSError(errno.EIO, "Input/output error")] * 2, os.fsync

    def failing(descriptor):
        if errors:
            raise errors.pop()
        sync(descriptor)

    with writing(tmp_path) as writer:
        monkeypatch.setattr("os.fsync", failing)
        writer.save(1)
    assert (errors, caplog.text) == ([], "")
    assert_holds(writer.output, 1)


def test_a_full_disk_loses_no_row_and_no_earlier_checkpoint_and_has_a_true_status(small_disk, monkeypatch, caplog):
    monkeypatch.setattr(clock, "RETRY_SECONDS", 0.0)
    monkeypatch.setattr(saver, "LAST_CHECKPOINT_SECONDS", 0.05)
    folder = small_disk / "out"
    with writing(folder, keep=1) as writer:
        writer.save(1)
        before, filler = contents(writer.output.checkpoints), fill(small_disk)
        writer.save(2)
        assert "step 2 could not be written (rank 0: No space left" in caplog.text
        assert writer.clock.is_due(900)
    with writing(folder, 2, start=2, keep=1) as writer:
        for step in range(3, 300):
            writer.step(step)
        assert (len(read_metrics(folder)), read_status(folder)["attempt"]) == (299, 2)
        writer.metrics.add_row({"step": 300, "more than was reserved": "x" * RESERVE_BYTES})
        fill(small_disk)
        with pytest.raises(UniOrchError, match=r"could not be written .*No space left"):
            writer.saver.save_last(writer.step(301))
        assert (len(read_metrics(folder)), contents(writer.output.checkpoints)) == (299, before)
        writer.output.mark("job", "failed", error="long " * 2000)
        assert read_status(folder)["state"] == "failed"

        monkeypatch.setattr(saver, "LAST_CHECKPOINT_SECONDS", 60.0)
        threading.Timer(0.1, filler.unlink).start()
        writer.saver.save_last(writer.step(302))
        writer.metrics.set_state("succeeded")
    assert [row["step"] for row in read_metrics(folder)] == list(range(1, 303))
    assert (writer.output.checkpoint_steps(), read_status(folder)["state"]) == ([302], "succeeded")
