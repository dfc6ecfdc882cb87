"""Writes a rank's file of a checkpoint, and the metadata that makes torch's distributed checkpoint of all ranks' files.

Torch's own ``save`` needs collectives, which a thread beside the training must not call.
"""

from __future__ import annotations

import errno
import hashlib
import os
import pickle
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypedDict

import torch
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from uniorch.core.formats.checkpoints import StoredFile, describe_file
from uniorch.train.checkpoint.dcp import METADATA, SavedPiece
from uniorch.train.checkpoint.private_api import place_in_file


class Entry(TypedDict):
    """A piece, which takes ``length`` bytes from ``start`` in its file."""

    key: str
    dtype: str
    shape: Sequence[int]
    offsets: Sequence[int]
    sizes: Sequence[int]
    start: int
    length: int


class Shard(TypedDict):
    name: str
    file: StoredFile
    entries: list[Entry]


def write_shard(folder: Path, rank: int, pieces: Sequence[SavedPiece], check: Callable[[], None]) -> Shard:
    """Returns when the file is on the disk and has been read back. ``check`` may interrupt it by raising."""
    path, entries = folder / f"__{rank}_0.distcp", []
    disk = shutil.disk_usage(folder)
    if disk.total and disk.total - disk.used < sum(piece.values.nbytes for piece in pieces):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))  # Without first taking the last room from others.

    def write(sink: _Sink) -> None:
        for piece in pieces:
            check()
            start, values = sink.size, piece.values.detach()
            torch.save(_in_own_storage(values.cpu().contiguous()), sink)  # type: ignore[arg-type]
            sink.check()
            entries.append(
                Entry(
                    key=piece.key,
                    dtype=str(values.dtype).removeprefix("torch."),
                    shape=piece.shape,
                    offsets=piece.offsets,
                    sizes=tuple(values.shape),
                    start=start,
                    length=sink.size - start,
                )
            )

    return Shard(name=path.name, file=_write_verified(path, write), entries=entries)


def write_metadata(folder: Path, shards: Iterable[Shard]) -> StoredFile:
    tensors: dict[str, Any] = {}
    places = {}
    for shard in shards:
        for entry in shard["entries"]:
            key, properties = entry["key"], TensorProperties(getattr(torch, entry["dtype"]))
            chunks = tensors.setdefault(key, TensorStorageMetadata(properties, torch.Size(entry["shape"]), [])).chunks
            index = MetadataIndex(key, entry["offsets"], len(chunks))
            places[index] = place_in_file(shard["name"], entry["start"], entry["length"])
            chunks.append(ChunkStorageMetadata(torch.Size(entry["offsets"]), torch.Size(entry["sizes"])))
    metadata = Metadata(tensors, planner_data={}, storage_data=places)
    return _write_verified(folder / METADATA, lambda sink: pickle.dump(metadata, sink))


class _Sink:
    """Hashes what it writes. It holds an error back for ``check``, since torch would fail again while closing."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._error: OSError | None = None
        self.digest = hashlib.sha256()
        self.size = 0

    def write(self, data: Any) -> int:
        if self._error is None:
            try:
                self._file.write(data)
            except OSError as error:
                self._error = error
            self.digest.update(data)
        self.size += len(data)
        return len(data)

    def flush(self) -> None:
        pass

    def check(self) -> None:
        if self._error:
            raise self._error


def _write_verified(path: Path, write: Callable[[_Sink], None]) -> StoredFile:
    try:
        with path.open("wb", buffering=1 << 20) as file:
            write(sink := _Sink(file))
            sink.check()
            file.flush()
            os.fsync(file.fileno())
            with suppress(OSError):  # So that it is read back from the disk.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        written = StoredFile(bytes=sink.size, sha256=sink.digest.hexdigest())
        if describe_file(path) != written:
            raise OSError(errno.EIO, f"{path.name} reads back otherwise than it was written")
    except BaseException:
        with suppress(OSError):
            path.unlink()
        raise
    return written


def _in_own_storage(values: torch.Tensor) -> torch.Tensor:
    """The same memory. Of a view, torch would save all the storage that it lies in."""
    if not values.numel():
        return values.clone()
    start = values.storage_offset() * values.element_size()
    storage = values.untyped_storage()[start : start + values.nbytes]
    return values.new_empty(0).set_(storage, 0, values.shape, values.stride())
