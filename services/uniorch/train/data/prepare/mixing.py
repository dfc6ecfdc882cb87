"""Makes an epoch from the sources' samples: holds some out, and repeats the others by their source's weight."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from uniorch.core.data.summary import Epoch
from uniorch.train.data.store import ENTRY

_CHUNK_SAMPLES = 1 << 16
_QUANTILES = {"min": 0.0, "median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}


def held_out(count: int, sizes: Sequence[int]) -> np.ndarray:
    """A mask of ``count`` samples, of which each source gives its share."""
    shares = np.diff(np.cumsum([0, *sizes]) * count // sum(sizes))
    return np.concatenate([_draw(int(share), size) for share, size in zip(shares, sizes, strict=True)])


def _draw(count: int, among: int) -> np.ndarray:
    """A mask of ``count`` places. It does not depend on the job's seed, so that runs can be compared."""
    mask = np.zeros(among, dtype=bool)
    mask[:count] = True
    # RandomState, unlike Generator, promises the same numbers in every NumPy release.
    np.random.RandomState([count, among]).shuffle(mask)
    return mask


def write_epoch(read: Path, sizes: Sequence[int], repeats: Sequence[float], kept: np.ndarray, index: Path) -> Epoch:
    """Copies the ``kept`` entries of ``read``, which holds ``sizes`` of them for each source, into ``index``."""
    by_source, targets, start = [], 0, 0
    lengths = np.zeros(1, dtype=np.int64)
    with index.open("wb") as file:
        for size, times in zip(sizes, repeats, strict=True):
            by_source.append(0)
            for mask in _passes(kept[start : start + size], times):
                for entries in _entries(read, start, mask):
                    file.write(entries.tobytes())
                    by_source[-1] += len(entries)
                    targets += int(entries["targets"].sum(dtype=np.int64))
                    found = np.bincount(entries["tokens"], minlength=len(lengths))
                    lengths = found + np.pad(lengths, (0, len(found) - len(lengths)))
            start += size
    samples, tokens, up_to = sum(by_source), np.arange(len(lengths)), np.cumsum(lengths)
    return Epoch(
        samples=samples,
        tokens=int(lengths @ tokens),
        targets=targets,
        mean_squared_tokens=float(lengths @ tokens.astype(float) ** 2) / samples,
        spread={name: int(up_to.searchsorted(max(1, math.ceil(q * samples)))) for name, q in _QUANTILES.items()},
        samples_by_source=tuple(by_source),
    )


def _passes(kept: np.ndarray, times: float) -> Iterator[np.ndarray]:
    """All the kept samples for each whole time, and then a part of them for the fraction."""
    for _ in range(int(times)):
        yield kept
    among = int(np.count_nonzero(kept))
    if more := round(times % 1 * among):
        part = np.zeros(len(kept), dtype=bool)
        part[kept] = _draw(more, among)
        yield part


def _entries(read: Path, start: int, mask: np.ndarray) -> Iterator[np.ndarray]:
    for first in range(0, len(mask), _CHUNK_SAMPLES):
        chunk = mask[first : first + _CHUNK_SAMPLES]
        yield np.fromfile(read, ENTRY, len(chunk), offset=(start + first) * ENTRY.itemsize)[chunk]
