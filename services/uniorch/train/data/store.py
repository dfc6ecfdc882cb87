"""Tokenized samples on disk. Neither writing nor reading them takes memory that grows with their number.

A store is a folder. ``tokens`` holds 32-bit integers, and ``index`` says where in it each sample of an epoch lies.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from uniorch.core.formats.files import read_json
from uniorch.core.job import Lengths
from uniorch.train.data.rows import IGNORED

TOKENS, INDEX, LENGTHS = "tokens", "index", "lengths.json"
TOKEN = np.dtype("<i4")
# The first two are places in bytes. They are equal for a sample whose labels are its tokens, such as plain text.
ENTRY = np.dtype([("input_ids", "<i8"), ("labels", "<i8"), ("tokens", "<i4"), ("targets", "<i4")])


@dataclass(frozen=True)
class Sample:
    """A sample's tokens and labels. ``labels`` are unshifted, as Hugging Face has them."""

    input_ids: np.ndarray
    labels: np.ndarray

    @property
    def targets(self) -> int:
        """The first label is never predicted."""
        return int(np.count_nonzero(self.labels[1:] != IGNORED))


class SampleStore:
    """A store's samples. They are read with pread, since the pages of a mapped file would count as our memory."""

    def __init__(self, folder: Path) -> None:
        self.lengths = Lengths.model_validate(read_json(folder / LENGTHS))
        self._tokens, self._index = (os.open(folder / name, os.O_RDONLY) for name in (TOKENS, INDEX))
        self._count = os.fstat(self._index).st_size // ENTRY.itemsize

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Sample:
        [(*places, tokens, _)] = self._entries([index]).tolist()
        return Sample(*(np.frombuffer(os.pread(self._tokens, tokens * TOKEN.itemsize, at), TOKEN) for at in places))

    def sizes(self, indices: Sequence[int]) -> np.ndarray:
        """The tokens and the targets of each sample, as an array of shape (n, 2). No token is read."""
        entries = self._entries(indices)
        return np.stack([entries["tokens"], entries["targets"]], axis=1).astype(np.int64)

    def close(self) -> None:
        os.close(self._tokens)
        os.close(self._index)

    def _entries(self, indices: Sequence[int]) -> np.ndarray:
        if outside := [index for index in indices if not 0 <= index < self._count]:
            raise IndexError(outside[0])
        size = ENTRY.itemsize
        return np.frombuffer(b"".join(os.pread(self._index, size, int(index) * size) for index in indices), ENTRY)
