"""One attempt at a time writes to an output folder, and a job keeps the data that it began with."""

import shutil
from contextlib import ExitStack

import pytest

from tests.support.commands import wait_for
from tests.support.jobs import job_settings, read_metrics, read_status
from tests.train.checkpoint.one_rank import assignment_for, contents, writing
from uniorch.core.data.summary import Summary
from uniorch.core.errors import InputError, StaleAttemptError, UniOrchError
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.train.claim import claim_output

pytestmark = pytest.mark.usefixtures("one_rank")


def assert_shut_out(writer, folder):
    before, output = contents(folder), writer.output
    for write in (
        lambda: writer.step(9),
        lambda: writer.metrics.begin(0),
        lambda: writer.metrics.set_state("succeeded"),
        lambda: writer.metrics.save_plan(writer.assignment.job),
        lambda: output.remove(output.checkpoint(1)),
        output.drop_scratch,
        lambda: ExitStack().enter_context(writing(folder)),
    ):
        with pytest.raises(StaleAttemptError):
            write()
    assert contents(folder) == before


def test_a_newer_attempt_takes_over_from_a_frozen_one_which_can_never_write_again(tmp_path, monkeypatch):
    with writing(tmp_path, keep=1) as frozen:
        frozen.save(1)
        manifest = frozen.step(2)
        frozen.step(3)
        with writing(tmp_path, 2, start=2) as newer:
            newer.step(3)
            with pytest.raises(InputError, match="another job is writing here"):
                ExitStack().enter_context(writing(tmp_path, 5, job_id="other", resume=True))
            wait_for(lambda: len(list(newer.output.staging.iterdir())) == 1)
            assert_shut_out(frozen, tmp_path)
            frozen.output.mark("job", "failed", attempt=1)
        # It may also have frozen just after it had found that it still held the folder.
        before = contents(tmp_path)
        monkeypatch.setattr(type(frozen.output), "check", lambda _: None)
        frozen.step(4)
        frozen.metrics.save_plan(frozen.assignment.job.model_copy(update={"seed": 7}))
        frozen.output.remove(frozen.output.checkpoint(1))
        frozen.saver.save(manifest)
        assert frozen.saver.wait()
        assert contents(tmp_path) == before
    assert [(row["step"], row["attempt"]) for row in read_metrics(tmp_path)] == [(1, 1), (2, 1), (3, 2)]
    assert (read_status(tmp_path)["state"], read_status(tmp_path)["attempt"]) == ("running", 2)


def test_the_end_of_a_job_shuts_out_its_last_attempt(tmp_path):
    with writing(tmp_path) as frozen:
        frozen.save(1)
        OutputFolder(tmp_path).mark("job", "cancelled", attempt=1)
        assert_shut_out(frozen, tmp_path)
    assert read_status(tmp_path)["state"] == "cancelled"


def test_an_attempt_goes_on_after_the_last_whole_row(tmp_path):
    with writing(tmp_path) as writer:
        writer.save(1, 2)
    with writer.output.metrics.open("a") as file:
        file.write('\0\0\n{"step": 3')
    with writing(tmp_path, 2, start=5) as writer:
        assert writer.metrics.begin(5) == 2
        writer.step(3)
        writer.output.metrics.unlink()
        writer.metrics.set_state("succeeded")
    assert [row["step"] for row in read_metrics(tmp_path)] == [1, 2, 3]


def test_a_deleted_folder_fails_the_job_and_is_not_made_again(tmp_path):
    with writing(folder := tmp_path / "out") as writer:
        manifest = writer.step(1)
        shutil.rmtree(folder)
        for go_on in (
            lambda: writer.step(2),
            lambda: writer.saver.save_last(manifest),
            lambda: writer.metrics.set_state("succeeded"),
            lambda: ExitStack().enter_context(writing(folder, 2)),
        ):
            with pytest.raises(UniOrchError, match="the output folder was deleted"):
                go_on()
    assert not folder.exists()


def test_a_job_keeps_its_data_while_the_tokens_are_on_disk_but_a_new_job_reads_it_again(tmp_path):
    settings, folder = job_settings(tmp_path, layers=1), tmp_path / "out"
    later = [assignment_for(folder, attempt, settings=settings) for attempt in (2, 3, 4)]
    resumed = assignment_for(folder, job_id="next", settings=settings, resume=True)
    with writing(folder, settings=settings) as first:
        first.save(1)
        first.output.tokens.mkdir()
        Summary(key := first.claim.recipe.key, {}, {}, {}).write(first.output.tokens)
    data = first.claim.recipe.files[0]
    appended = data.read_text() + '{"input_ids": [1, 2, 3]}\n'
    for assignment, change in zip(later, (lambda: data.write_text(appended), data.unlink), strict=False):
        change()
        with claim_output(assignment) as claim:
            assert (claim.recipe.key, claim.identity) == (key, first.claim.identity)
    data.write_text(appended)
    first.output.tokens.rename(folder / "elsewhere")
    with pytest.raises(InputError, match="data: the file has changed"), claim_output(later[2]):
        pass
    (folder / "elsewhere").rename(first.output.tokens)
    with pytest.raises(InputError, match="data: the file has changed"), claim_output(resumed):
        pass
