import gzip
import io
import os
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from uniorch.core.errors import InputError
from uniorch.core.formats import archive
from uniorch.core.formats.units import parse_duration


def crafted(*members):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as file:
        for name, fields in members:
            member = tarfile.TarInfo(name)
            for key, value in fields.items():
                setattr(member, key, value)
            file.addfile(member, io.BytesIO(bytes(member.size)))
    return io.BytesIO(packed.getvalue())


def listed(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_a_folder_arrives_without_what_is_ignored(tmp_path):
    names = ["run.sh", "é b.py", "a.log", "keep.log", "runs/x", "sub/own", "sub/n", ".git/HEAD", "env/pyvenv.cfg", "z"]
    texts = {".gitignore": "\ufeff*.log\r\nruns/\r\n", ".uniorchignore": "!keep.log", "sub/.gitignore": "/own"}
    for name in [*names, *texts]:
        (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(texts.get(name, name))
    (tmp_path / "in/run.sh").chmod(0o4755)
    (tmp_path / "in/link").symlink_to("run.sh")
    (tmp_path / "in/loop").symlink_to(".")
    os.mkfifo(tmp_path / "in/pipe")
    packed = archive.pack(tmp_path / "in", ["z", ".*ignore"])
    (tmp_path / "in/run.sh").touch()
    assert archive.pack(tmp_path / "in", ["z", ".*ignore"]) == packed
    archive.unpack(io.BytesIO(packed), out := tmp_path / "out")
    assert listed(out) == ["keep.log", "link", "run.sh", "sub/n", "é b.py"]
    assert ((out / "link").read_text(), (out / "run.sh").stat().st_mode & 0o7777) == ("run.sh", 0o755)


@pytest.mark.parametrize(
    "members",
    [
        [("../outside", {"size": 1})],
        [("a/../../outside", {"size": 1})],
        [("{tmp}/outside", {"size": 1})],
        [("link", {"type": tarfile.SYMTYPE, "linkname": ".."}), ("link/outside", {"size": 1})],
        [("link", {"type": tarfile.LNKTYPE, "linkname": "../outside"})],
        [("null", {"type": tarfile.CHRTYPE})],
    ],
)
def test_an_archive_cannot_write_outside_its_folder(tmp_path, members):
    members = [(name.format(tmp=tmp_path), fields) for name, fields in members]
    for read in (archive.check, lambda file: archive.unpack(file, tmp_path / "out")):
        with pytest.raises(InputError, match="the archive's entry"):
            read(crafted(*members))
    assert listed(tmp_path) == []


def test_too_much_is_refused_at_both_ends(tmp_path):
    (tmp_path / "data").mkdir()
    with (tmp_path / "data/big").open("wb") as file:
        file.truncate(archive.MAX_FOLDER_BYTES + 1)
    with pytest.raises(InputError, match=r"limit of 100 MiB.*data \(100 MiB\).*uniorchignore"):
        archive.pack(tmp_path)
    bomb = tarfile.TarInfo("zeros")
    bomb.size = 1 << 32
    with pytest.raises(InputError, match="holds over 100 MiB"):
        archive.check(io.BytesIO(gzip.compress(bomb.tobuf() + bytes(4096))))


@given(st.binary(max_size=700), st.booleans())
def test_garbage_is_an_input_error(data, zipped):
    with pytest.raises(InputError):
        archive.check(io.BytesIO(gzip.compress(b"x" + data) if zipped else data))


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("45s", 45), ("1.5H", 5400), (" 1h 30min", 5400), ("2 days", 172_800), ("1:30:00", 5400), ("1-00:00:05", 86_405)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["90", "1:30", "0s", "", "-1h", "1 month"])
def test_an_ambiguous_duration_is_refused(text):
    with pytest.raises(ValueError, match="write it like"):
        parse_duration(text)
