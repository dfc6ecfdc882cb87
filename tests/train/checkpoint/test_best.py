"""The checkpoint of the lowest held-out loss outlives the rotation."""

import math

import pytest

from tests.train.checkpoint.one_rank import flip_a_bit, writing
from uniorch.core.errors import InputError
from uniorch.core.formats.checkpoints.best import named_step
from uniorch.core.formats.run_folder import OutputFolder


def save(writer, losses):
    for step, loss in losses.items():
        manifest = writer.step(step)
        writer.metrics.add_row({"step": step, "eval_loss": loss})
        writer.saver.save(manifest)
        writer.saver.wait()


def test_the_best_stays_beside_the_newest_until_a_better_one_comes_or_it_is_damaged(tmp_path, one_rank, caplog):
    run = OutputFolder(tmp_path / "run")
    with writing(run.path, keep=2) as writer:
        writer.save(1)
        with pytest.raises(InputError, match="has a held-out loss"):
            named_step(run, "best")
        save(writer, {2: 3.0, 3: 1.0, 4: math.nan, 5: 2.0, 6: 2.5})
        assert (run.checkpoint_steps(), named_step(run, " Best")) == ([3, 5, 6], 3)
        save(writer, {7: 0.5, 8: 0.9, 9: 0.7})
        assert (run.checkpoint_steps(), named_step(run, "best")) == ([7, 8, 9], 7)
        flip_a_bit(next(run.checkpoint(7).glob("*.distcp")))
        save(writer, {10: 4.0, 11: 4.0})
    assert (run.checkpoint_steps(), named_step(run, "best")) == ([9, 10, 11], 9)
    assert "step 7 had a lower held-out loss" in caplog.text
