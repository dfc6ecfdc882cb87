"""Moves blocks from the pieces that ranks hold into those that they want, through a bounded amount of host memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from uniorch.train.parallel.buckets import Piece
from uniorch.train.parallel.interruption import advance
from uniorch.train.recovery.buffers import Packed
from uniorch.train.recovery.matching import Message

# With AdamW a message is at most 24 MiB, and a rank has this many on their way.
MESSAGE_ELEMENTS, MESSAGES_IN_FLIGHT = 1 << 21, 8
_HOST = torch.device("cpu")

Blocks = dict[Piece, list[torch.Tensor]]


@torch.no_grad()
def deliver(messages: Sequence[Message], held: Blocks, wanted: Blocks, group: Any) -> None:
    """All ranks go through their messages in one order, so the earliest one that is unfinished can always end."""
    rank = dist.get_rank()
    in_flight: deque[tuple[Any, Packed, list[torch.Tensor]]] = deque()

    def finish_oldest() -> None:
        work, packed, places = in_flight.popleft()
        work.wait()
        for place, values in zip(places, packed.places, strict=False):
            place.copy_(values)

    for message in messages:
        advance()
        moves = message.moves
        sources = (
            [each for move in moves for each in _views(held, move.held, move.block)] if message.source == rank else []
        )
        places = (
            [each for move in moves for each in _views(wanted, move.wanted, move.block)]
            if message.target == rank
            else []
        )
        if message.source == message.target:
            for place, values in zip(places, sources, strict=True):
                place.copy_(values)
            continue
        if len(in_flight) == MESSAGES_IN_FLIGHT:
            finish_oldest()
        packed = Packed(sources or places, _HOST)
        if sources:
            packed.fill(sources)
            in_flight.append((dist.isend(packed.flat, message.target, group), packed, []))
        else:
            in_flight.append((dist.irecv(packed.flat, message.source, group), packed, places))
    while in_flight:
        finish_oldest()


def _views(blocks: Blocks, piece: Piece, block: Piece) -> list[torch.Tensor]:
    """``block`` within each of the tensors of ``piece``."""
    starts = (inner - outer for inner, outer in zip(block.offsets, piece.offsets, strict=True))
    where = tuple(slice(start, start + size) for start, size in zip(starts, block.sizes, strict=True))
    return [values[where] for values in blocks[piece]]
