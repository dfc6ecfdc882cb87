"""Archives that arrive in pieces, kept by team. The head and the agents store them alike."""

from __future__ import annotations

import asyncio
import hashlib
import re
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from uniorch.core.caller import TEAM_NAME
from uniorch.core.errors import InputError, LimitError, UniOrchError
from uniorch.core.formats import archive
from uniorch.core.formats.files import sync
from uniorch.core.formats.units import format_bytes
from uniorch.v1 import job_pb2

CHUNK_BYTES = 2 << 20
MAX_TEAM_BYTES = 4 << 30
MAX_TEAM_FILES = 20_000
# An archive that no job needs is kept this long, for the submission that follows it.
KEEP_SECONDS = 3600.0


def chunk_of(data: bytes, digest: str, team: str, offset_bytes: int | None) -> job_pb2.UploadChunk:
    """Without an offset, the empty piece that asks how much the receiver has."""
    piece = b"" if offset_bytes is None else data[offset_bytes : offset_bytes + CHUNK_BYTES]
    return job_pb2.UploadChunk(id=digest, total_bytes=len(data), offset_bytes=offset_bytes, data=piece, team=team)


class Uploads:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writing = asyncio.Lock()

    def path(self, team: str, digest: str) -> Path:
        if not (re.fullmatch(TEAM_NAME, team) and re.fullmatch("[0-9a-f]{64}", digest)):
            raise InputError("an upload's id is its SHA-256 in lower-case hex, and its team a team's name")
        return self._folder / team / f"{digest}.tar.gz"

    async def put(self, team: str, chunk: job_pb2.UploadChunk) -> job_pb2.UploadProgress:
        path = self.path(team, chunk.id)
        if not 0 < chunk.total_bytes <= archive.MAX_ARCHIVE_BYTES:
            raise LimitError(f"an upload holds a folder of at most {format_bytes(archive.MAX_FOLDER_BYTES)}; send less")
        if chunk.offset_bytes + len(chunk.data) > chunk.total_bytes:
            raise InputError("the piece ends beyond total_bytes; send the archive again")
        async with self._writing:
            try:
                return job_pb2.UploadProgress(received_bytes=await asyncio.to_thread(_append, path, chunk))
            except OSError as error:
                raise UniOrchError(f"the upload cannot be stored ({error.strerror}); free some space") from None

    def sweep(self, needed: Collection[Path] = ()) -> None:
        for path in self._folder.glob("*/*"):
            with suppress(OSError):
                if path not in needed and time.time() - path.stat().st_mtime > KEEP_SECONDS:
                    path.unlink()


def _append(path: Path, chunk: job_pb2.UploadChunk) -> int:
    """A piece that does not start where the last ended changes nothing, and the answer says where to go on."""
    if path.exists():
        path.touch()
        return chunk.total_bytes
    partial = path.with_suffix(".partial")
    if not partial.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        sizes = [each.stat().st_size for each in path.parent.iterdir()]
        if sum(sizes) + chunk.total_bytes > MAX_TEAM_BYTES or len(sizes) >= MAX_TEAM_FILES:
            raise LimitError(
                f"a team keeps at most {format_bytes(MAX_TEAM_BYTES)} in {MAX_TEAM_FILES:,} uploads; "
                "each goes within two hours of its job's end"
            )
    with partial.open("ab") as file:
        if file.tell() == chunk.offset_bytes:
            file.write(chunk.data)
        if file.tell() < chunk.total_bytes:
            return file.tell()
    try:
        if hashlib.sha256(partial.read_bytes()).hexdigest() != chunk.id:
            raise InputError("the upload does not match its id; send it again")
        with partial.open("rb") as whole:
            archive.check(whole)
        sync(partial)
        partial.rename(path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)
    return chunk.total_bytes
