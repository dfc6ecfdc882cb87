"""The key/value cache of one micro-batch on one stage.

Rows of like length share a shelf: a tensor with a slot for each, which one call of attention reads in place. So no
pass copies a row's past, and little is padding. A row that outgrows its slot moves to the next shelf.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch

from uniorch.core.job_keys.inference import SPARE_SLOTS, slot_tokens
from uniorch.train.data.batch import upload
from uniorch.train.model.packing import AttendToPast, PackedMask


@dataclass
class _Shelf:
    """``rows`` fill its first slots. ``tensors`` are the keys and the values of each call of attention in a pass.

    Each is (slots, heads, tokens, width). What lies beyond a row's length is masked, and so only has to be finite.
    """

    tokens: int
    rows: list[int] = field(default_factory=list)
    slots: int = 0
    tensors: list[torch.Tensor] = field(default_factory=list)

    def tensor(self, index: int, like: torch.Tensor) -> torch.Tensor:
        """``like`` is (..., heads, tokens, width)."""
        if index == len(self.tensors):
            self.tensors.append(like.new_zeros(self.slots, like.shape[-3], self.tokens, like.shape[-1]))
        return self.tensors[index]

    def keep(self, rows: Collection[int], lengths: Mapping[int, int]) -> None:
        """The last of these rows fill the gaps that the others leave."""
        staying = [slot for slot, row in enumerate(self.rows) if row in rows]
        gaps = [slot for slot, row in enumerate(self.rows[: len(staying)]) if row not in rows]
        for gap, slot in zip(gaps, staying[::-1], strict=False):
            row = self.rows[gap] = self.rows[slot]
            for tensor in self.tensors:
                tensor[gap, :, : lengths[row]] = tensor[slot, :, : lengths[row]]
        del self.rows[len(staying) :]

    def make_room(self, rows: int) -> None:
        if rows <= self.slots <= rows * (1 + SPARE_SLOTS):
            return
        self.slots, filled = int(rows * (1 + SPARE_SLOTS / 2)), len(self.rows)
        for index, old in enumerate(self.tensors):
            self.tensors[index] = new = old.new_empty(self.slots, *old.shape[1:])
            new[:filled] = old[:filled]
            new[filled:] = 0


class KeyValueCache:
    """Its rows' places follow from the calls alone, so all ranks of a replica agree on them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._shelves: dict[int, _Shelf] = {}
        self._lengths: dict[int, int] = {}

    def begin_pass(self, continued: Collection[int], started: Mapping[int, int]) -> CachedPass:
        """One more token for each ``continued`` row, and rows of the ``started`` lengths. Others are dropped."""
        lengths = {row: self._lengths[row] for row in continued}
        arriving: dict[int, dict[int, list[torch.Tensor]]] = {}
        for shelf in self._shelves.values():
            outgrown = {row: slot for slot, row in enumerate(shelf.rows) if lengths.get(row) == shelf.tokens}
            for row, slot in outgrown.items():
                past = [tensor[slot].clone() for tensor in shelf.tensors]
                arriving.setdefault(slot_tokens(shelf.tokens + 1), {})[row] = past
            shelf.keep(lengths.keys() - outgrown.keys(), lengths)
        for row, length in started.items():
            arriving.setdefault(slot_tokens(length + 1), {})[row] = []
        places, shelves = {}, self._shelves | {tokens: _Shelf(tokens) for tokens in arriving.keys() - self._shelves}
        for tokens, shelf in shelves.items():
            shelf.make_room(len(shelf.rows) + len(arriving.get(tokens, ())))
            for row, past in arriving.pop(tokens, {}).items():
                places[row] = shelf, len(shelf.rows)
                for index, values in enumerate(past):
                    shelf.tensor(index, values)[len(shelf.rows), :, : values.shape[1]] = values
                shelf.rows.append(row)
        self._shelves = {tokens: shelf for tokens, shelf in sorted(shelves.items()) if shelf.rows}
        self._lengths = {row: length + 1 for row, length in lengths.items()} | dict(started)
        parts = [
            _Part(each, {r: lengths[r] for r in each.rows if r in lengths}, self._device)
            for each in self._shelves.values()
        ]
        return CachedPass([part for part in parts if part.positions], [(*places[row], n) for row, n in started.items()])


@dataclass
class _Part:
    """The rows of a shelf that get a token, each at its position. They are in its first slots."""

    shelf: _Shelf
    positions: dict[int, int]
    device: torch.device
    _masks: dict[object, tuple[slice, torch.Tensor]] = field(default_factory=dict)

    @cached_property
    def places(self) -> torch.Tensor:
        """Their slots, and their positions."""
        return upload(torch.tensor([range(len(self.positions)), list(self.positions.values())]), self.device)

    def visible(self, mask: PackedMask, dtype: torch.dtype) -> tuple[slice, torch.Tensor]:
        """The keys that any of them sees, and the additive mask over those."""
        if (key := (mask.sees, dtype)) not in self._masks:
            positions, window = self.positions.values(), mask.rows.window if mask.rows else 0
            seen = slice(max(0, min(positions) - window + 1) if window else 0, max(positions) + 1)
            queries = self.places[1].view(-1, 1, 1, 1)
            keys = torch.arange(seen.start, seen.stop, device=self.device).view(1, 1, 1, -1)
            first = torch.zeros_like(queries[:1])
            hidden = ~(mask.sees(first, first, queries, keys) & (keys <= queries))
            self._masks[key] = seen, hidden.to(dtype).masked_fill_(hidden, torch.finfo(dtype).min)
        return self._masks[key]


class CachedPass:
    """One pass over a packed row: first a token for each of the ``rows``, at its position, and then the new rows."""

    def __init__(self, parts: Sequence[_Part], started: Sequence[tuple[_Shelf, int, int]]) -> None:
        self.rows = [row for part in parts for row in part.positions]
        self.positions: Sequence[int] = [position for part in parts for position in part.positions.values()]
        self._parts, self._started = parts, started
        self._calls = 0

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: PackedMask, call: AttendToPast
    ) -> list[torch.Tensor]:
        indices, start, outputs = (2 * self._calls, 2 * self._calls + 1), 0, []
        self._calls += 1
        for part in self._parts:
            count, (slots, positions) = len(part.positions), part.places
            seen, visible = part.visible(mask, query.dtype)
            pasts = []
            for index, new in zip(indices, (key, value), strict=True):
                stored = part.shelf.tensor(index, new)
                stored[slots, :, positions] = new[0, :, start : start + count].transpose(0, 1)
                pasts.append(stored[:count, :, seen])
            output = call(query[:, :, start : start + count].transpose(0, 2), pasts[0], pasts[1], visible)
            outputs.append(output.transpose(0, 1))
            start += count
        for shelf, slot, length in self._started:
            for index, new in zip(indices, (key, value), strict=True):
                shelf.tensor(index, new)[slot, :, :length] = new[0, :, start : start + length]
            start += length
        return outputs
