"""Tokenized samples on disk. Neither writing nor reading them takes memory that grows with their number."""

from __future__ import annotations

import hashlib
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from uniorch.core.errors import InputError
from uniorch.core.formats.data_rows import IGNORED, read_rows
from uniorch.core.formats.files import explained, read_json, write_json
from uniorch.core.job import Lengths
from uniorch.train.data.line_encoder import Encoder

FORMAT_VERSION = 2
_TOKEN = np.dtype("<i4")
_OFFSET = np.dtype("<i8")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sample:
    """``labels`` are unshifted, as Hugging Face has them."""

    input_ids: np.ndarray
    labels: np.ndarray

    @property
    def targets(self) -> int:
        """The first label is never predicted."""
        return int((self.labels[1:] != IGNORED).sum())


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with explained(path), path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def write_samples(
    source: Path, folder: Path, key: str, sequence_length: int, vocabulary: int, load_tokenizer: Callable[[], Any]
) -> None:
    """Checks and tokenizes all of ``source``, unless ``folder`` already holds the result for ``key``."""
    marker = {"format_version": FORMAT_VERSION, "key": key}
    with suppress(InputError):
        if read_json(folder / "complete.json") == marker:
            return
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "complete.json").unlink(missing_ok=True)
    encoder, count, any_target = Encoder(source, sequence_length, vocabulary, load_tokenizer), 0, False
    with (
        (folder / "tokens").open("wb") as tokens,
        (folder / "offsets").open("wb") as offsets,
        (folder / "sizes").open("wb") as sizes,
    ):
        offsets.write(bytes(_OFFSET.itemsize))
        for ids, labels in encoder.samples(read_rows(source)):
            tokens.write(np.array(ids + labels, dtype=_TOKEN).tobytes())
            offsets.write(tokens.tell().to_bytes(_OFFSET.itemsize, "little"))
            sizes.write(np.array([len(ids), sum(label != IGNORED for label in labels[1:])], dtype=_TOKEN).tobytes())
            count += 1
            any_target = any_target or any(label != IGNORED for label in labels[1:])
        for file in (tokens, offsets, sizes):
            file.flush()
            os.fsync(file.fileno())
    if not any_target:
        remedy = (
            "raise sequence_length" if encoder.truncated else "rows need two tokens and a label, reply or completion"
        )
        raise InputError(f"{source}: no row has a target token to learn from; {remedy}")
    if encoder.truncated:
        log.warning(
            "%s: %d of %d rows were cut to sequence_length %d", source, encoder.truncated, count, sequence_length
        )
    write_json(folder / "complete.json", marker)


class SampleStore:
    """Reads with pread, since the pages of a mapped file would count as this process's memory."""

    def __init__(self, folder: Path) -> None:
        self._tokens, self._offsets = (os.open(folder / name, os.O_RDONLY) for name in ("tokens", "offsets"))
        self._count = os.fstat(self._offsets).st_size // _OFFSET.itemsize - 1
        self._sizes = np.fromfile(folder / "sizes", _TOKEN).reshape(-1, 2).astype(np.int64)
        tokens, targets = self._sizes.T
        self.lengths = Lengths(
            samples=self._count,
            mean_tokens=float(tokens.mean()),
            mean_squared_tokens=float((tokens**2).mean()),
            mean_targets=float(targets.mean()),
            most_tokens=int(tokens.max()),
        )

    def sizes(self, indices: Sequence[int]) -> np.ndarray:
        """The tokens and the targets of each sample, as an array of shape (n, 2). No token is read."""
        return self._sizes[list(indices)]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Sample:
        if not 0 <= index < self._count:
            raise IndexError(index)
        start, end = np.frombuffer(os.pread(self._offsets, 2 * _OFFSET.itemsize, index * _OFFSET.itemsize), _OFFSET)
        return Sample(*np.frombuffer(os.pread(self._tokens, end - start, start), _TOKEN).reshape(2, -1))

    def close(self) -> None:
        os.close(self._tokens)
        os.close(self._offsets)
