"""A script's working folder as a .tar.gz archive that holds only plain files."""

from __future__ import annotations

import gzip
import io
import os
import shutil
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO

from pathspec import GitIgnoreSpec

from uniorch.core.errors import InputError
from uniorch.core.formats.files import explained, read_text
from uniorch.core.formats.units import format_bytes

MAX_FOLDER_BYTES = 100 << 20
MAX_FILES = 20_000
# With each file's header, padding and long name.
MAX_ARCHIVE_BYTES = MAX_FOLDER_BYTES + MAX_FILES * 3072
IGNORE_FILES = (".gitignore", ".uniorchignore")

Rules = list[tuple[Path, GitIgnoreSpec]]


def pack(folder: Path, exclude: Sequence[str] = ()) -> bytes:
    """The same files always give the same bytes. A link to a file is packed as that file."""
    if not folder.is_dir():
        raise InputError(f"{folder}: is not a folder; name the one that holds the script")
    files, sizes, total = [], Counter[str](), 0
    for path in _files(folder, [(folder, _rules([".git", "__pycache__", *exclude], "exclude"))]):
        files.append(path)
        sizes[path.relative_to(folder).parts[0]] += (size := path.stat().st_size)
        total += size
        if total > MAX_FOLDER_BYTES or len(files) > MAX_FILES:
            largest = ", ".join(f"{name} ({format_bytes(size)})" for name, size in sizes.most_common(3))
            raise InputError(
                f"{folder}: exceeds the upload limit of {format_bytes(MAX_FOLDER_BYTES)} and {MAX_FILES:,} files; the "
                f"largest parts so far are {largest}; list what the script does not need in .uniorchignore"
            )
    packed = io.BytesIO()
    with gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=3, mtime=0) as zipped:  # noqa: SIM117
        with tarfile.open(fileobj=zipped, mode="w|") as archive:
            for path in files:
                with explained(path):
                    data, member = path.read_bytes(), tarfile.TarInfo(path.relative_to(folder).as_posix())
                    member.size, member.mode = len(data), 0o755 if path.stat().st_mode & 0o100 else 0o644
                archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def check(file: IO[bytes]) -> None:
    with _reading(file) as members:
        for _ in members:
            pass


def unpack(file: IO[bytes], folder: Path) -> None:
    """Into a new folder, which appears whole or not at all. No link is made, so none can lead out of it."""
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(mode=0o700, parents=True)
    with _reading(file) as members:
        for member, content in members:
            (partial / member.name).parent.mkdir(parents=True, exist_ok=True)
            with (partial / member.name).open("wb") as target:
                shutil.copyfileobj(content, target)
            (partial / member.name).chmod(0o755 if member.mode & 0o100 else 0o644)
    partial.rename(folder)


def _rules(lines: Sequence[str], source: object) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(lines)
    except ValueError as error:
        raise InputError(f"{source}: {error}; write patterns as in a .gitignore file") from None


def _files(folder: Path, rules: Rules) -> Iterator[Path]:
    """A later pattern, or one in a deeper folder, overrules an earlier one."""
    own = [folder / name for name in IGNORE_FILES if (folder / name).is_file()]
    rules = rules + [(folder, _rules(read_text(path).splitlines(), path)) for path in own]
    with explained(folder):
        entries = sorted(folder.iterdir())
    for path in entries:
        is_folder = path.is_dir() and not path.is_symlink()
        verdicts = (
            spec.check_file(os.path.relpath(path, root) + ("/" if is_folder else "")).include
            for root, spec in rules[::-1]
        )
        if next((verdict for verdict in verdicts if verdict is not None), False):
            continue
        if is_folder and not (path / "pyvenv.cfg").exists():
            yield from _files(path, rules)
        elif path.is_file():
            yield path


class _Bounded(io.RawIOBase):
    """Ends a small archive that would unpack without end, whether in its files or in its headers."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._left = gzip.GzipFile(fileobj=file, mode="rb"), MAX_ARCHIVE_BYTES

    def read(self, size: int = -1) -> bytes:
        self._left -= len(data := self._file.read(size))
        if self._left < 0:
            raise _too_large()
        return data


@contextmanager
def _reading(file: IO[bytes]) -> Iterator[Iterator[tuple[tarfile.TarInfo, IO[bytes]]]]:
    def members(archive: tarfile.TarFile) -> Iterator[tuple[tarfile.TarInfo, IO[bytes]]]:
        total = 0
        for count, member in enumerate(archive, start=1):
            path, total = PurePosixPath(member.name), total + member.size
            if path.is_absolute() or ".." in path.parts or "\0" in member.name:
                raise InputError(f"the archive's entry {member.name!r:.200} lies outside its folder; pack it anew")
            if not (member.isdir() or (member.isfile() and path.parts)):
                raise InputError(f"the archive's entry {member.name!r:.200} is a link or a device; pack only files")
            if total > MAX_FOLDER_BYTES or count > MAX_FILES or member.size < 0:
                raise _too_large()
            if content := archive.extractfile(member):
                yield member, content

    try:
        with tarfile.open(fileobj=_Bounded(file), mode="r|") as archive:
            yield members(archive)
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError) as error:
        raise InputError(f"the upload is not a whole .tar.gz archive ({error}); send it again") from None


def _too_large() -> InputError:
    return InputError(f"the archive holds over {format_bytes(MAX_FOLDER_BYTES)} or {MAX_FILES:,} files; send less")
