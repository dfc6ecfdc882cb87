"""No change to a checkpoint's files goes unnoticed, and none costs more than that checkpoint."""

import errno
import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.train.checkpoint.one_rank import contents, flip_a_bit, writing
from uniorch.core.errors import InputError, UnavailableError
from uniorch.core.formats.checkpoints import DamagedError, manifest_of
from uniorch.train.checkpoint.dcp import SavedTensors
from uniorch.train.checkpoint.export import export
from uniorch.train.claim import find_checkpoint

pytestmark = pytest.mark.usefixtures("one_rank")

SHARD = "__0_0.distcp"
HARMS = {"flipped": flip_a_bit, "cut": lambda path: os.truncate(path, path.stat().st_size // 2), "gone": Path.unlink}


def as_version_1(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["files"], manifest["sha256"]
    (folder / "manifest.json").write_text(json.dumps({**manifest, "format_version": 1}))


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize(("name", "version"), [(SHARD, 2), (".metadata", 2), ("manifest.json", 2), (SHARD, 1)])
def test_export_and_a_retry_fall_back_with_a_warning(tmp_path, caplog, name, version, harm):
    with writing(tmp_path / "run") as writer:
        writer.save(1, 2)
    run = writer.output
    if version == 1:
        as_version_1(run.checkpoint(1))
        as_version_1(run.checkpoint(2))
    HARMS[harm](run.checkpoint(2) / name)
    with pytest.raises(InputError, match=r"--step: .*step-00000002: this checkpoint is damaged"):
        export(run, 2, tmp_path / "export", torch.float32, adapter=False)
    assert export(run, 0, tmp_path / "export", torch.float32, adapter=False) == 1
    assert load_file(tmp_path / "export/model.safetensors")["w"].unique().tolist() == [1]
    with writing(run.path, 2) as writer:
        assert find_checkpoint(writer.assignment, writer.claim).step == 1
    assert [name in message and "falling back" in message for message in caplog.messages] == [True, True]
    assert run.checkpoint_steps(incomplete=True) == [1]


def test_any_flipped_bit_in_a_manifest_is_noticed_or_changes_nothing(tmp_path):
    with writing(tmp_path) as writer:
        writer.save(1)
    path = (folder := writer.output.checkpoint(1)) / "manifest.json"
    written, content = manifest_of(folder), path.read_bytes()
    for at, byte in enumerate(content):
        path.write_bytes(content[:at] + bytes([byte ^ 1 << at % 8]) + content[at + 1 :])
        try:
            assert manifest_of(folder) == written
        except DamagedError:
            pass
        except InputError:
            assert content[:at].endswith(b'"format_version": ')


def test_damaged_checkpoints_do_not_count_among_those_that_are_kept(tmp_path, caplog):
    with writing(tmp_path, keep=2) as writer:
        writer.save(1, 2)
        flip_a_bit(writer.output.checkpoint(2) / SHARD)
        writer.save(3)
        assert writer.output.checkpoint_steps() == [1, 3]
        assert "step-00000002: this checkpoint is damaged" in caplog.text
        writer.save(4)
    assert sorted(path.name for path in writer.output.checkpoints.iterdir()) == ["step-00000003", "step-00000004"]


def test_when_all_are_damaged_a_resume_is_refused_and_a_retry_says_that_it_begins_anew(tmp_path, caplog):
    for name in ("resumed", "retried"):
        with writing(tmp_path / name) as writer:
            writer.save(1)
        flip_a_bit(writer.output.checkpoint(1) / SHARD)
    before = contents(tmp_path / "resumed/checkpoints")
    with writing(tmp_path / "resumed", job_id="next", resume=True) as writer:
        with pytest.raises(InputError, match="no earlier one is intact"):
            find_checkpoint(writer.assignment, writer.claim)
        with pytest.raises(InputError, match="every checkpoint is damaged"):
            export(writer.output, 0, tmp_path / "export", torch.float32, adapter=False)
    assert contents(tmp_path / "resumed/checkpoints") == before
    with writing(tmp_path / "retried", 2) as writer:
        assert find_checkpoint(writer.assignment, writer.claim) is None
    assert "falling back to step 0" in caplog.text


def test_an_error_in_reading_is_tried_again_and_is_no_damage(tmp_path, monkeypatch, caplog):
    with writing(tmp_path) as writer:
        writer.save(1, 2)
        errors, plain_open = [], Path.open

        def failing(path, *arguments, **options):
            if path.name == SHARD and errors:
                raise errors.pop()
            return plain_open(path, *arguments, **options)

        monkeypatch.setattr(Path, "open", failing)
        errors += [OSError(errno.ESTALE, "Stale file handle")] * 2
        assert find_checkpoint(writer.assignment, writer.claim).step == 2
        errors += [OSError(errno.EIO, "Input/output error")] * 2
        assert SavedTensors(writer.output.checkpoint(2)).tensor("weight/w").unique().tolist() == [2]
        assert not errors
        errors += [OSError(errno.EIO, "Input/output error")] * 3
        with pytest.raises(UnavailableError, match=r"cannot be read \(Input/output error"):
            find_checkpoint(writer.assignment, writer.claim)
    assert (writer.output.checkpoint_steps(), caplog.text) == ([1, 2], "")
