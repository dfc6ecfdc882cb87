"""Matches the pieces that ranks hold to those that ranks want, however differently the two are cut. Pure."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from uniorch.train.parallel.buckets import Bucket, Piece


class Pieces(NamedTuple):
    """What one rank holds or wants, and where it runs."""

    node: str
    pieces: Sequence[Piece]


class Move(NamedTuple):
    """A ``block`` that lies both within a piece that is ``held`` and within one that is ``wanted``."""

    block: Piece
    held: Piece
    wanted: Piece


@dataclass(frozen=True)
class Message:
    source: int
    target: int
    moves: list[Move]


class Holdings:
    """Who holds which pieces, by rank."""

    def __init__(self, held: Sequence[Pieces]) -> None:
        self._nodes = [each.node for each in held]
        self._copies: dict[str, list[tuple[int, Piece]]] = defaultdict(list)
        for rank, each in enumerate(held):
            for piece in each.pieces:
                self._copies[piece.name].append((rank, piece))
        self._corners = {
            name: (np.array([piece.offsets for _, piece in copies]), np.array([_ends(piece) for _, piece in copies]))
            for name, copies in self._copies.items()
        }

    def first_incomplete(self, shapes: Mapping[str, Sequence[int]]) -> str:
        """The name of a tensor that the ranks together do not hold whole, or "" if there is none."""
        for name, shape in shapes.items():
            whole = Piece.whole(name, shape)
            in_order = sorted(self._overlapping(whole), key=lambda copy: copy[1].offsets)
            if sum(move.block.elements for _, move in _cover(whole, in_order)) < whole.elements:
                return name
        return ""

    def messages(self, wanted: Sequence[Pieces], most_elements: int) -> list[Message]:
        """All that must move, in an order that every rank keeps to. What stays is a message from a rank to itself.

        A block comes from the rank itself if it can, then from its node, then from whoever has sent least so far.
        """
        sent: Counter[int] = Counter()
        by_pair: dict[tuple[int, int], list[Move]] = defaultdict(list)
        for target, (node, pieces) in enumerate(wanted):
            for piece in pieces:
                copies = self._overlapping(piece)
                copies.sort(key=lambda copy: (copy[0] != target, self._nodes[copy[0]] != node, sent[copy[0]]))
                for source, move in _cover(piece, copies):
                    by_pair[source, target].append(move)
                    sent[source] += move.block.elements if source != target else 0
        # Pairs take turns, so that all links are busy at once.
        turns = {
            (turn, (target - source) % len(wanted), source): Message(source, target, batch)
            for (source, target), moves in by_pair.items()
            for turn, batch in enumerate([moves] if source == target else _batches(moves, most_elements))
        }
        return [turns[key] for key in sorted(turns)]

    def _overlapping(self, piece: Piece) -> list[tuple[int, Piece]]:
        if piece.name not in self._corners:
            return []
        starts, ends = self._corners[piece.name]
        touching = ((starts < _ends(piece)) & (ends > piece.offsets)).all(axis=1)
        return [self._copies[piece.name][index] for index in np.flatnonzero(touching)]


def _cover(wanted: Piece, copies: Iterable[tuple[int, Piece]]) -> Iterator[tuple[int, Move]]:
    """Takes from each copy in turn what is still lacking."""
    lacking = [wanted]
    for rank, held in copies:
        left: list[Piece] = []
        for gap in lacking:
            if block := _common(gap, held):
                yield rank, Move(block, held, wanted)
                left += _around(block, gap)
            else:
                left.append(gap)
        if not (lacking := left):
            return


def _common(a: Piece, b: Piece) -> Piece | None:
    offsets = tuple(map(max, a.offsets, b.offsets))
    sizes = tuple(end - offset for end, offset in zip(map(min, _ends(a), _ends(b)), offsets, strict=True))
    return Piece(a.name, offsets, sizes) if all(size > 0 for size in sizes) else None


def _around(inner: Piece, outer: Piece) -> Iterator[Piece]:
    """The rest of ``outer``: what lies before and behind ``inner``, one dimension after another."""
    for dim, (start, end) in enumerate(zip(inner.offsets, _ends(inner), strict=True)):
        for low, high in ((outer.offsets[dim], start), (end, _ends(outer)[dim])):
            if low < high:
                offsets = (*inner.offsets[:dim], low, *outer.offsets[dim + 1 :])
                yield replace(outer, offsets=offsets, sizes=(*inner.sizes[:dim], high - low, *outer.sizes[dim + 1 :]))


def _batches(moves: Iterable[Move], most_elements: int) -> Iterator[list[Move]]:
    batch: list[Move] = []
    room = most_elements
    for move in moves:
        for start in range(0, move.block.elements, most_elements):
            for block in Bucket((move.block,), ()).between(start, start + most_elements):
                if block.elements > room:
                    yield batch
                    batch = []
                    room = most_elements
                batch.append(move._replace(block=block))
                room -= block.elements
    if batch:
        yield batch


def _ends(piece: Piece) -> tuple[int, ...]:
    return tuple(offset + size for offset, size in zip(piece.offsets, piece.sizes, strict=True))
