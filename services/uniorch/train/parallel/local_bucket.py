"""One bucket on one of its holders: its memory, its reduce-scatter and its all-gather."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from uniorch.core.data_plane.transfers import are_equal, part_edges
from uniorch.train.parallel.buckets import Bucket, Piece
from uniorch.train.parallel.rank_layout import Holders

# Releases before 2.13 have only the older names, and later ones warn about those.
_reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
_all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


@dataclass(eq=False)
class MirroredPart:
    """What another rank owns of a bucket, on the rank that keeps a copy. To an optimizer it is as an own part."""

    own_pieces: list[Piece]
    master: torch.Tensor
    own_gradients: torch.Tensor

    def split_own(self, part: torch.Tensor) -> list[torch.Tensor]:
        return split_into(part, self.own_pieces)


class LocalBucket:
    """A bucket that this rank holds. Of its own part it also has the ``master`` weights, in fp32.

    Both calls work in place. The weights arrive where the model uses them, if the bucket holds them. Those that lie
    apart, or in another type than they travel in, arrive in the gradients' memory, which is free between two steps.

    A ``twinned`` bucket has two holders, which mirror each other. Each needs the whole sum and updates all the weights,
    so one all-reduce takes the place of both calls.
    """

    def __init__(
        self, bucket: Bucket, holders: Holders, wire_dtype: torch.dtype, device: torch.device, *, twinned: bool = False
    ) -> None:
        self._bucket, self.roles, self.twinned = bucket, bucket.roles, twinned
        self.pieces, self.holders, self.wire_dtype = bucket.pieces, holders, wire_dtype
        self.names = {piece.name for piece in bucket.pieces}
        self._device = device
        self._edges = part_edges(bucket.elements, holders.shares)
        self._own = slice(self._edges[holders.index], self._edges[holders.index + 1])
        self.own_pieces = list(bucket.between(self._own.start, self._own.stop))
        self.weights_apart: list[torch.Tensor] = []
        self.gathering = False
        self._keeps_master = False
        self._work: Any = None

    def keep_master(self, own_values: Iterable[torch.Tensor]) -> None:
        """Without this copy, the fp32 weights that the bucket holds are their own master."""
        self.master = torch.zeros(self._own.stop - self._own.start, device=self._device)
        self._keeps_master = True
        for place, values in zip(self.split_own(self.master), own_values, strict=True):
            place.copy_(values)

    def hold_weights(self) -> list[torch.Tensor]:
        """The place of each piece's weights."""
        self._weights = self._divided(torch.zeros(self._edges[-1], dtype=self.wire_dtype, device=self._device))
        if not self._keeps_master:
            self.master = self._weights.own
        return split_into(self._weights.whole, self.pieces)

    def hold_gradients(self) -> list[torch.Tensor]:
        """The place of each piece's gradient, in fp32."""
        self._gradients = self._divided(torch.zeros(self._edges[-1], device=self._device))
        self.own_gradients = self._gradients.own
        if self.weights_apart:
            self._weights = self._divided(self._gradients.whole.view(self.wire_dtype)[: self._edges[-1]])
        return split_into(self._gradients.whole, self.pieces)

    def hold_twin_part(self) -> MirroredPart:
        """The other holder's part of a twinned bucket, in this bucket's own memory as far as that goes."""
        index = 1 - self.holders.index
        self._other = other = slice(self._edges[index], self._edges[index + 1])
        gradients = self._gradients.whole[other]
        self._twin_master = torch.zeros_like(gradients) if self._keeps_master else self._weights.whole[other]
        return MirroredPart(list(self._bucket.between(other.start, other.stop)), self._twin_master, gradients)

    def split_own(self, part: torch.Tensor) -> list[torch.Tensor]:
        """A view of the master, or of the own gradients, for each of ``own_pieces``."""
        return split_into(part, self.own_pieces)

    def clear_gradients(self) -> None:
        """Memory in which weights are still arriving is cleared once they have."""
        if not (self.gathering and self.weights_apart):
            self._gradients.whole.zero_()

    def start_reduce(self) -> Any:
        """Returns the work, or None for a lone holder."""
        if self.twinned:
            self._work = dist.all_reduce(self._gradients.whole, group=self.holders.group, async_op=True)
        else:
            self._work = self._gradients.start_reduce(self.holders.group)
        return self._work

    def wait_for_gradients(self) -> None:
        self._wait()

    def start_gather(self) -> None:
        if self._keeps_master:
            self._weights.own.copy_(self.master)
        self._work = self._weights.start_gather(self.holders.group)
        self.gathering = True

    def renew_from_masters(self) -> None:
        """In place of the gather of a twinned bucket, once both its parts are updated."""
        if self._keeps_master:
            self._weights.own.copy_(self.master)
            self._weights.whole[self._other].copy_(self._twin_master)
            self.gathering = True
            self.wait_for_weights()

    def wait_for_weights(self) -> None:
        if not self.gathering:
            return
        self._wait()
        self.gathering = False
        if self.weights_apart:
            for place, values in zip(self.weights_apart, split_into(self._weights.whole, self.pieces), strict=True):
                place.copy_(values)
            self.clear_gradients()

    def _wait(self) -> None:
        """On an accelerator, only the stream waits."""
        if self._work is not None:
            self._work.wait()
            self._work = None

    def _divided(self, whole: torch.Tensor) -> Divided:
        return Divided.of(whole, self._edges, self.holders)


class Divided(NamedTuple):
    """A bucket's worth of memory, this rank's part of it, and each holder's part unless they are equal."""

    whole: torch.Tensor
    own: torch.Tensor
    unequal_parts: list[torch.Tensor]

    @classmethod
    def of(cls, whole: torch.Tensor, edges: Sequence[int], holders: Holders) -> Divided:
        own = whole[edges[holders.index] : edges[holders.index + 1]]
        unequal = () if are_equal(holders.shares) else edges
        return cls(whole, own, [whole[start:stop] for start, stop in itertools.pairwise(unequal)])

    def start_reduce(self, group: Any) -> Any:
        """Sums the holders' values of each part into its owner's. Returns the work, or None for a lone holder."""
        if group and self.unequal_parts:
            return dist.reduce_scatter(self.own, self.unequal_parts, group=group, async_op=True)
        return _reduce_scatter_single(self.own, self.whole, group=group, async_op=True) if group else None

    def start_gather(self, group: Any) -> Any:
        """Gives all holders each owner's part. Returns the work, or None for a lone holder."""
        if group and self.unequal_parts:
            return dist.all_gather(self.unequal_parts, self.own, group, async_op=True)
        return _all_gather_single(self.whole, self.own, group, async_op=True) if group else None


def split_into(flat: torch.Tensor, pieces: Sequence[Piece]) -> list[torch.Tensor]:
    sizes = [piece.elements for piece in pieces]
    return [part.view(piece.sizes) for part, piece in zip(flat[: sum(sizes)].split(sizes), pieces, strict=False)]
