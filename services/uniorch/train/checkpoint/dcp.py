"""Loads pieces of tensors through torch's distributed checkpoint, which matches any cut to any other."""

from __future__ import annotations

import io
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from uniorch.core.errors import InputError, UniOrchError
from uniorch.core.formats.checkpoints import DamagedError, patiently
from uniorch.train.files import home

METADATA = ".metadata"

T = TypeVar("T")


@dataclass(frozen=True)
class SavedPiece:
    """A piece of the checkpoint's tensor ``key``, whose whole shape is ``shape``. ``values`` lie at ``offsets``."""

    key: str
    shape: tuple[int, ...]
    offsets: tuple[int, ...]
    values: torch.Tensor

    @classmethod
    def whole(cls, key: str, values: torch.Tensor) -> SavedPiece:
        return cls(key, tuple(values.shape), (0,) * values.dim(), values)

    @property
    def chunk(self) -> ChunkStorageMetadata:
        return ChunkStorageMetadata(torch.Size(self.offsets), self.values.size())


class SavedTensors:
    """The tensors of one checkpoint. Reading needs no process group."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        home().bring(folder / METADATA)
        try:
            self._metadata = self._read(dcp.FileSystemReader(folder).read_metadata)
            entries = self._metadata.state_dict_metadata.items()
        except UniOrchError:
            raise
        except Exception as error:  # A damaged pickle can fail in any way.
            raise DamagedError(folder, f"{METADATA}: {error!s:.200}") from None
        self.entries = {key: entry for key, entry in entries if isinstance(entry, TensorStorageMetadata)}

    def load(self, pieces: Iterable[SavedPiece]) -> None:
        """Fills the pieces' values."""
        by_key: dict[str, list[SavedPiece]] = defaultdict(list)
        for piece in pieces:
            if piece.key not in self.entries or tuple(self.entries[piece.key].size) != piece.shape:
                raise InputError(
                    f"{self._folder}: holds no {piece.key} of shape {piece.shape}; use the model it came from"
                )
            by_key[piece.key].append(piece)
        reads = [
            read
            for key, found in by_key.items()
            for read in create_read_items_for_chunk_list(key, self.entries[key], [piece.chunk for piece in found])
        ]
        reader = dcp.FileSystemReader(self._folder)
        reader.set_up_storage_reader(self._metadata, True)
        loader = _Loader(piece for found in by_key.values() for piece in found)
        names = {self._metadata.storage_data[read.storage_index].relative_path for read in reads}
        home().bring(*(self._folder / name for name in sorted(names)))
        with torch.no_grad():
            self._read(lambda: reader.read_data(LoadPlan(reads), loader).wait())

    def tensor(self, key: str) -> torch.Tensor:
        values = torch.empty(self.entries[key].size, dtype=self.entries[key].properties.dtype)
        self.load([SavedPiece.whole(key, values)])
        return values

    def verify_archives(self, reader: int = 0, readers: int = 1) -> None:
        """For version 1, which has no checksums of its own. Each piece is a zip archive with CRCs that torch ignores.

        Several ``readers`` share the pieces.
        """
        for place in list(self._metadata.storage_data.values())[reader::readers]:
            home().bring(path := self._folder / place.relative_path)
            try:
                content = self._read(partial(_bytes_at, path, place.offset, place.length))
                intact = len(content) == place.length and zipfile.ZipFile(io.BytesIO(content)).testzip() is None
            except UniOrchError:
                raise
            except Exception:
                intact = False
            if not intact:
                raise DamagedError(self._folder, f"{path.name} is missing, cut short or changed")

    def _read(self, read: Callable[[], T]) -> T:
        def unwrapped() -> T:
            try:
                return read()
            except (RuntimeError, SystemError) as error:  # Torch's zip reader wraps what the file raises.
                raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None

        return patiently(self._folder, unwrapped)


def _bytes_at(path: Path, offset: int, length: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length)


class _Loader(dcp.DefaultLoadPlanner):
    def __init__(self, pieces: Iterable[SavedPiece]) -> None:
        super().__init__()
        self._pieces = {(piece.key, piece.offsets): piece for piece in pieces}

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        return self._pieces[index.fqn, tuple(index.offset or ())].values
