"""A run's home: its one real folder, which the head reads and writes for those who do not see it."""

from __future__ import annotations

import hashlib
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from uniorch.core.errors import InputError, LimitError, NotFoundError
from uniorch.core.formats.files import sync
from uniorch.core.transfer.names import checked_name
from uniorch.hhem.files.digests import Digests, opened
from uniorch.rpc.uploads import CHUNK_BYTES, Assembly, is_digest
from uniorch.v1 import files_pb2 as pb

MAX_LISTED_FILES = 50_000

_PART = ".uniorch-part-"
_FOLDER = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW


class Home:
    """The operations on a home. They block, and follow no link: the folder may belong to a user.

    ``path`` has no link in it. A ``fence`` is called just before a change shows, and raises if its attempt is over.
    """

    def __init__(self, path: Path, digests: Digests, assembly: Assembly) -> None:
        self.path, self._digests, self._assembly = path, digests, assembly

    def listing(self, names: Iterable[str], *, digests: bool) -> pb.RunListing:
        found: dict[str, pb.RunFile] = {}
        for top in names:
            for name, path in self._walk(top):
                with suppress(OSError), opened(path, os.O_NOFOLLOW) as descriptor:  # Not one that has just gone.
                    status = os.fstat(descriptor)
                    digest = self._digests.of(descriptor, status) if digests else ""
                    found[name] = pb.RunFile(name=name, bytes=status.st_size, sha256=digest)
                if len(found) > MAX_LISTED_FILES:
                    raise LimitError(f"a run may have {MAX_LISTED_FILES:,} files; lower keep_checkpoints")
        return pb.RunListing(files=[found[name] for name in sorted(found)])

    def read(self, name: str, offset_bytes: int) -> bytes:
        try:
            with self._at(checked_name(name)) as path, opened(path, os.O_NOFOLLOW) as descriptor:
                return os.pread(descriptor, CHUNK_BYTES, max(0, offset_bytes))
        except (FileNotFoundError, NotADirectoryError):
            raise NotFoundError(f"the run has no file {name}; list its files again") from None

    def write(self, piece: pb.WriteRunRequest, admit: Callable[[int], None], fence: Callable[[], None]) -> int:
        """Returns where the next piece starts. ``admit`` is told the size of what is about to be added."""
        name = checked_name(piece.name)
        with self._assembly.turn((self.path, name)):
            if piece.append:
                return self._append(name, piece, admit, fence)
            if not is_digest(piece.sha256):
                raise InputError("sha256: should be the file's SHA-256 in lower-case hex")
            with suppress(OSError), self._at(name) as path:
                if self._digests.known(status := path.lstat()) == piece.sha256:
                    return status.st_size
            key = hashlib.sha256(f"{name}\0{piece.sha256}\0{piece.total_bytes}".encode()).hexdigest()
            with self._at(f"{_PART}{piece.call.attempt}-{key}", create=True) as partial:

                def finish() -> None:
                    fence()
                    with self._at(name, create=True) as path:
                        partial.replace(path)
                        sync(path.parent)
                        self._digests.note(path.lstat(), piece.sha256)

                if not partial.exists():
                    admit(piece.total_bytes)
                return self._assembly.add((self.path, partial.name), partial, piece.sha256, piece, finish)

    def rename(self, name: str, to: str, fence: Callable[[], None]) -> None:
        name, to = checked_name(name), checked_name(to)
        if f"{name}/".startswith(f"{to}/") or to.startswith(f"{name}/"):
            raise InputError(f"{name} cannot be renamed to {to}, since one holds the other")
        with self._assembly.turn(self.path):
            if not self._exists(name):
                if not self._exists(to):
                    raise NotFoundError(f"the run has no {name} to rename")
                return
            fence()
            with self._at(name) as source, self._at(to, create=True) as target:
                replaced = _set_aside(target) if target.is_dir() or source.is_dir() else None
                source.replace(target)
                sync(target.parent)
                _remove(replaced)

    def remove(self, name: str, fence: Callable[[], None]) -> None:
        with suppress(FileNotFoundError, NotADirectoryError), self._at(checked_name(name)) as path:
            fence()
            _remove(_set_aside(path))  # So that nothing is ever seen half deleted.

    def drop_partial_files(self, but_of_attempt: int | None = None) -> None:
        with suppress(OSError), self._at(_PART) as path:
            for partial in path.parent.glob(f"{_PART}*"):
                if not partial.name.startswith(f"{_PART}{but_of_attempt}-"):
                    _remove(partial)

    def touch(self, name: str) -> None:
        with self._at(name, create=True) as path, opened(path, os.O_CREAT | os.O_NOFOLLOW):
            pass

    def _append(
        self, name: str, piece: pb.WriteRunRequest, admit: Callable[[int], None], fence: Callable[[], None]
    ) -> int:
        admit(len(piece.data))
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
        with self._at(name, create=True) as path, opened(path, flags) as descriptor:
            if os.fstat(descriptor).st_size == piece.offset_bytes:
                fence()
                os.write(descriptor, piece.data)
            return os.fstat(descriptor).st_size

    def _exists(self, name: str) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError), self._at(name) as path:
            return os.path.lexists(path)
        return False

    def _walk(self, top: str) -> Iterator[tuple[str, Path]]:
        """Each file's name, and a path to it that holds until the next."""
        with suppress(FileNotFoundError, NotADirectoryError), self._at(checked_name(top) if top else ".") as path:
            if top and not stat.S_ISDIR(path.lstat().st_mode):
                yield top, path
                return
            start = str(path) if top else f"{path}/."
            for folder, folders, names, descriptor in os.fwalk(start):
                folders[:] = [name for name in folders if not name.startswith(_PART)]
                for name in names:
                    whole = Path(top, folder.removeprefix(start).lstrip("/"), name).as_posix()
                    if not name.startswith(_PART) and whole.isprintable():
                        yield whole, Path(f"/proc/self/fd/{descriptor}", name)

    @contextmanager
    def _at(self, name: str, *, create: bool = False) -> Iterator[Path]:
        """A path whose folder is held open, so that nobody can swap that for a link meanwhile."""
        *folders, last = *self.path.parts[1:], *name.split("/")
        descriptor = os.open("/", _FOLDER)
        try:
            for folder in folders:
                try:
                    inner = os.open(folder, _FOLDER, dir_fd=descriptor)
                except FileNotFoundError:
                    if not create:
                        raise
                    with suppress(FileExistsError):
                        os.mkdir(folder, dir_fd=descriptor)
                    sync(Path(f"/proc/self/fd/{descriptor}"))
                    inner = os.open(folder, _FOLDER, dir_fd=descriptor)
                os.close(descriptor)
                descriptor = inner
            yield Path(f"/proc/self/fd/{descriptor}", last)
        finally:
            os.close(descriptor)


def _set_aside(path: Path) -> Path | None:
    with suppress(FileNotFoundError):
        return path.rename(path.with_name(f"{_PART}{secrets.token_hex(8)}"))
    return None


def _remove(path: Path | None) -> None:
    if path is not None:
        try:
            path.unlink(missing_ok=True)
        except OSError:
            shutil.rmtree(path, ignore_errors=True)
