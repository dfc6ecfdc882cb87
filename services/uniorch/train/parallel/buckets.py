"""Cuts the weights into pieces that the same ranks hold, and gathers whole layers of those into buckets.

Replicas may cut the model differently, so the ranks that hold one part of a weight need not hold the next. A piece is
a block of one weight that every holder holds whole. A bucket's pieces lie end to end, and each holder owns one stretch
of them: it gets their summed gradient, and alone keeps their optimizer state. That also covers tied weights. Pure.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from uniorch.core.data_plane.transfers import cut_buckets

_NUMBERED_MODULE = re.compile(r"(.*?\.)??\d+\.")


@dataclass(frozen=True)
class ShardSpec:
    """A rank's shard of one weight: all of it, or the ``spans`` (start, stop) of dimension ``dim``, side by side.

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

    @classmethod
    def whole(cls, name: str, shape: Sequence[int]) -> Piece:
        return cls(name, (0,) * len(shape), tuple(shape))

    @property
    def elements(self) -> int:
        return math.prod(self.sizes)

    @property
    def slices(self) -> tuple[slice, ...]:
        """Its place in the whole weight."""
        return tuple(slice(offset, offset + size) for offset, size in zip(self.offsets, self.sizes, strict=True))


@dataclass(frozen=True)
class Bucket:
    """What one reduce-scatter sums and one all-gather spreads. ``roles`` index the specs that it was made from."""

    pieces: tuple[Piece, ...]
    roles: tuple[int, ...]

    @property
    def elements(self) -> int:
        return sum(piece.elements for piece in self.pieces)

    def between(self, start: int, stop: int) -> Iterator[Piece]:
        """The blocks that lie from element ``start`` to ``stop`` of the bucket, in their order."""
        before = 0
        for piece in self.pieces:
            yield from _blocks(piece, max(0, start - before), min(piece.elements, stop - before))
            before += piece.elements


def make_buckets(specs: Sequence[Sequence[ShardSpec]], copies: Sequence[int]) -> list[Bucket]:
    """``copies[role]`` ranks hold ``specs[role]``. Buckets come in the order in which a backward pass ends them."""
    by_weight: dict[tuple[int, str], dict[int, ShardSpec]] = defaultdict(dict)
    for role, held in enumerate(specs):
        for spec in held:
            by_weight[-spec.order, spec.name][role] = spec
    by_roles: dict[tuple[int, ...], list[Piece]] = defaultdict(list)
    for _, holdings in sorted(by_weight.items()):
        for piece, roles in common_pieces(holdings):
            if piece.elements:
                by_roles[roles].append(piece)
    model_elements = sum(piece.elements for pieces in by_roles.values() for piece in pieces)

    buckets = []
    for roles, pieces in by_roles.items():
        layers = [list(run) for _, run in itertools.groupby(pieces, _layer_of)]
        sizes = [sum(piece.elements for piece in layer) for layer in layers]
        for run in cut_buckets(sizes, model_elements, sum(copies[role] for role in roles)):
            buckets.append(Bucket(tuple(piece for index in run for piece in layers[index]), roles))
    turn = {name: backwards for backwards, name in by_weight}
    return sorted(buckets, key=lambda bucket: (turn[bucket.pieces[-1].name], bucket.roles))


def _layer_of(piece: Piece) -> str:
    """The outermost module that is one of a list, such as "model.layers.3.", or else the weight's own module."""
    numbered = _NUMBERED_MODULE.match(piece.name)
    return numbered[0] if numbered else piece.name.rpartition(".")[0]


def common_pieces(held: dict[int, ShardSpec]) -> Iterator[tuple[Piece, tuple[int, ...]]]:
    """One weight, cut wherever any holder cuts it."""
    first = next(iter(held.values()))
    origin = (0,) * len(first.shape)
    dim = next((spec.dim for spec in held.values() if spec.dim is not None), None)
    if dim is None:
        yield Piece(first.name, origin, first.shape), tuple(held)
        return
    cuts = {0, first.shape[dim], *(edge for spec in held.values() for span in spec.spans for edge in span)}
    for start, stop in itertools.pairwise(sorted(cuts)):
        holders = tuple(rank for rank, spec in held.items() if spec.local_start(start) is not None)
        yield Piece(first.name, _with(origin, dim, start), _with(first.shape, dim, stop - start)), holders


def _blocks(piece: Piece, start: int, stop: int, dim: int = 0) -> Iterator[Piece]:
    """A stretch of the flattened piece as blocks: the end of a row, whole rows, and the beginning of a row."""
    if stop - start == piece.elements:
        yield piece
        return
    while start < stop:
        width = piece.elements // piece.sizes[dim]
        row, inside = divmod(start, width)
        rows = 1 if inside else max(1, (stop - start) // width)
        block = Piece(piece.name, _with(piece.offsets, dim, piece.offsets[dim] + row), _with(piece.sizes, dim, rows))
        end = min(stop, (row + rows) * width)
        yield from _blocks(block, inside, end - row * width, dim + 1)
        start = end


def _with(values: tuple[int, ...], index: int, value: int) -> tuple[int, ...]:
    return (*values[:index], value, *values[index + 1 :])
