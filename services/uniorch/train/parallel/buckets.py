"""Cuts the weights into pieces that the same ranks hold, and gives each bucket of pieces one owner.

Replicas may cut the model differently, so the ranks that hold one part of a weight need not hold the next. A piece is
a box within one weight that every holder holds whole. Its gradient is summed over its holders at its owner, which
alone keeps its optimizer state and then sends the new values back. That also covers tied weights. Pure.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from uniorch.core.plan import bucket_elements


@dataclass(frozen=True)
class Holding:
    """What a rank holds of one weight: all of it, or the ``spans`` (start, stop) of dimension ``dim``, side by side.

    ``order`` is the weight's place in the whole model, and ``shape`` its whole shape.
    """

    name: str
    order: int
    shape: tuple[int, ...]
    dim: int | None = None
    spans: tuple[tuple[int, int], ...] = ()

    def local_start(self, start: int) -> int | None:
        """Where index ``start`` of ``dim`` lies in the rank's tensor, if it does."""
        if self.dim is None:
            return start
        before = 0
        for low, high in self.spans:
            if low <= start < high:
                return before + start - low
            before += high - low
        return None


@dataclass(frozen=True)
class Piece:
    name: str
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.sizes)


@dataclass(frozen=True)
class Bucket:
    pieces: tuple[Piece, ...]
    holders: tuple[int, ...]
    owner: int

    @property
    def elements(self) -> int:
        return sum(piece.elements for piece in self.pieces)


def make_buckets(holdings: Sequence[Sequence[Holding]], shares: Sequence[float]) -> list[Bucket]:
    """``holdings`` and ``shares`` are by rank. Buckets come in the order in which a backward pass completes them."""
    by_weight: dict[tuple[int, str], dict[int, Holding]] = defaultdict(dict)
    for rank, held in enumerate(holdings):
        for holding in held:
            by_weight[-holding.order, holding.name][rank] = holding
    boxes = [box for _, held in sorted(by_weight.items()) for box in _boxes(held) if box[0].elements]
    totals: Counter[tuple[int, ...]] = Counter()
    for piece, holders in boxes:
        totals[holders] += piece.elements

    filled: list[tuple[int, tuple[int, ...], list[Piece]]] = []
    open_pieces: dict[tuple[int, ...], list[Piece]] = defaultdict(list)
    sizes: Counter[tuple[int, ...]] = Counter()
    last_added: dict[tuple[int, ...], int] = {}
    for position, (box, holders) in enumerate(boxes):
        limit = bucket_elements(totals[holders], len(holders))
        for piece in _rows(box, limit):
            if open_pieces[holders] and sizes[holders] + piece.elements > limit:
                filled.append((last_added[holders], holders, open_pieces.pop(holders)))
                sizes[holders] = 0
            open_pieces[holders].append(piece)
            sizes[holders] += piece.elements
            last_added[holders] = position
    filled.extend((last_added[holders], holders, pieces) for holders, pieces in open_pieces.items())

    loads: Counter[tuple[tuple[int, ...], int]] = Counter()
    buckets = []
    for _, holders, pieces in sorted(filled, key=lambda entry: entry[:2]):
        size = sum(piece.elements for piece in pieces)
        _, owner = min(((loads[holders, rank] + size / 2) / shares[rank], rank) for rank in holders)
        loads[holders, owner] += size
        buckets.append(Bucket(tuple(pieces), holders, owner))
    return buckets


def _boxes(held: dict[int, Holding]) -> Iterator[tuple[Piece, tuple[int, ...]]]:
    """One weight, cut wherever any holder cuts it."""
    first = next(iter(held.values()))
    origin = (0,) * len(first.shape)
    dim = next((holding.dim for holding in held.values() if holding.dim is not None), None)
    if dim is None:
        yield Piece(first.name, origin, first.shape), tuple(held)
        return
    cuts = {0, first.shape[dim], *(edge for holding in held.values() for span in holding.spans for edge in span)}
    for start, stop in itertools.pairwise(sorted(cuts)):
        holders = tuple(rank for rank, holding in held.items() if holding.local_start(start) is not None)
        yield Piece(first.name, _with(origin, dim, start), _with(first.shape, dim, stop - start)), holders


def _rows(box: Piece, limit: int) -> Iterator[Piece]:
    if box.elements <= limit:
        yield box
        return
    step = max(1, limit * box.sizes[0] // box.elements)
    for start in range(0, box.sizes[0], step):
        rows = min(step, box.sizes[0] - start)
        yield Piece(box.name, _with(box.offsets, 0, box.offsets[0] + start), _with(box.sizes, 0, rows))


def _with(values: tuple[int, ...], index: int, value: int) -> tuple[int, ...]:
    return (*values[:index], value, *values[index + 1 :])
