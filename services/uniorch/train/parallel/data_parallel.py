"""Data parallelism: gradients are reduced to their owners, and the updated parameters broadcast from them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from uniorch.train.parallel.buckets import Bucket, Piece, ShardSpec, make_buckets
from uniorch.train.parallel.rank_layout import RankLayout, from_all_ranks

# Bounds the memory of the buffers that a bucket needs when it cannot travel in place.
MAX_BROADCASTS_IN_FLIGHT = 8


@dataclass(frozen=True)
class Shard:
    """A trained parameter, in fp32. A ``replicated`` one gets the gradient of tensor rank 0, where it counts."""

    spec: ShardSpec
    parameter: nn.Parameter
    replicated: bool = False

    def view(self, local: torch.Tensor, piece: Piece) -> torch.Tensor:
        """``piece`` within a tensor that is shaped like the parameter."""
        for dim, (offset, size) in enumerate(zip(piece.offsets, piece.sizes, strict=True)):
            start = self.spec.local_start(offset) if dim == self.spec.dim else offset
            assert start is not None
            local = local.narrow(dim, start, size)
        return local


def whole_shards(model: nn.Module) -> list[Shard]:
    return [
        Shard(ShardSpec(name, order, tuple(parameter.shape)), parameter)
        for order, (name, parameter) in enumerate(model.named_parameters())
        if parameter.requires_grad
    ]


class LocalBucket:
    """A bucket that this rank holds. ``master``, its weights in fp32, exists only on its owner."""

    def __init__(self, bucket: Bucket, group: Any, wire_dtype: torch.dtype) -> None:
        self.pieces, self.owner, self.elements = bucket.pieces, bucket.owner, bucket.elements
        self.group, self.wire_dtype = group, wire_dtype
        self.names = {piece.name for piece in bucket.pieces}
        self.weight_views: list[torch.Tensor] = []
        self.gradient_views: list[torch.Tensor] = []
        self.weights_in_place: torch.Tensor | None = None
        self.gradients_in_place: torch.Tensor | None = None
        self.master: torch.Tensor | None = None
        self.gradients = torch.empty(0)

    def split(self, flat: torch.Tensor) -> list[torch.Tensor]:
        parts = flat.split([piece.elements for piece in self.pieces])
        return [part.view(piece.sizes) for part, piece in zip(parts, self.pieces, strict=True)]


class DistributedParameters:
    """This rank's trained parameters and their gradients, kept equal across the ranks that hold them.

    Each lie in one flat buffer, in bucket order, so that most buckets travel without a copy. Gradients are fp32
    whatever the precision of the weights.
    """

    def __init__(self, shards: Sequence[Shard], layout: RankLayout, dtype: torch.dtype) -> None:
        self._layout, self._dtype = layout, dtype
        self._shards = {shard.spec.name: shard for shard in sorted(shards, key=lambda each: -each.spec.order)}
        everyone = from_all_ranks([shard.spec for shard in shards])
        self.shapes = dict(sorted({spec.name: spec.shape for held in everyone for spec in held}.items()))
        self.buckets = list(self._local_buckets(everyone))
        self.owned = [bucket for bucket in self.buckets if bucket.owner == layout.rank]
        self._flatten()
        self._backward_passes = dict.fromkeys(self._shards, 0)
        self._expected_passes = 0
        self._started = 0
        self._reductions: list[Any] = []

    def begin_step(self, microbatches: int) -> None:
        """A weight's gradient is complete, and may leave, once it has seen this many backward passes."""
        self._gradients.zero_()
        self._backward_passes = dict.fromkeys(self._shards, 0)
        self._expected_passes, self._started = microbatches, 0

    def finish_reduction(self) -> None:
        """Afterwards each owned bucket's ``gradients`` are the sum over all ranks."""
        self._start_reductions(only_complete=False)
        for work in self._reductions:
            work.wait()
        self._reductions.clear()

    def used(self) -> list[bool]:
        """For each weight in ``shapes``, whether this rank computed a gradient for it in this step."""
        return [self._backward_passes.get(name, 0) > 0 for name in self.shapes]

    @torch.no_grad()
    def broadcast(self) -> None:
        """The parameter broadcast: copies the owners' master weights into every holder's model. Collective."""
        in_flight: deque[tuple[Any, LocalBucket, torch.Tensor]] = deque()
        for bucket in self.buckets:
            wire = bucket.weights_in_place
            if wire is None or wire.dtype != bucket.wire_dtype:
                wire = torch.empty(bucket.elements, dtype=bucket.wire_dtype, device=self._layout.device)
            if bucket.master is not None and bucket.master is not wire:
                wire.copy_(bucket.master)
            work = dist.broadcast(wire, bucket.owner, bucket.group, async_op=True) if bucket.group else None
            in_flight.append((work, bucket, wire))
            if len(in_flight) > MAX_BROADCASTS_IN_FLIGHT:
                _receive(*in_flight.popleft())
        while in_flight:
            _receive(*in_flight.popleft())

    def _local_buckets(self, everyone: list[list[ShardSpec]]) -> Iterator[LocalBucket]:
        plan = self._layout.plan
        by_device = {device: stage for replica in plan.replicas for stage in replica.stages for device in stage.devices}
        stages = [by_device[device.id] for device in plan.devices]
        dtypes = from_all_ranks(self._dtype)
        for bucket in make_buckets(everyone, [stage.optimizer_share for stage in stages]):
            group = self._layout.gradient_group(bucket.holders)
            if self._layout.rank in bucket.holders:
                alike = all(dtypes[rank] == self._dtype for rank in bucket.holders)
                yield LocalBucket(bucket, group, self._dtype if alike else torch.float32)

    @torch.no_grad()
    def _flatten(self) -> None:
        device, dtype = self._layout.device, self._dtype
        if dtype != torch.float32:  # The masters are taken before the weights are rounded.
            for bucket in self.owned:
                bucket.master = _packed(self._views(bucket, {n: self._shards[n].parameter for n in bucket.names}))
        sizes = [shard.parameter.numel() for shard in self._shards.values()]
        flat_weights = torch.empty(sum(sizes), dtype=dtype, device=device)
        weights, gradients = {}, {}
        for (name, shard), weight in zip(self._shards.items(), flat_weights.split(sizes), strict=True):
            shard.parameter.data = weights[name] = weight.view(shard.parameter.shape).copy_(shard.parameter)
        self._gradients = torch.empty(sum(sizes), device=device)  # Only now are the weights as they were loaded gone.
        for (name, shard), gradient in zip(self._shards.items(), self._gradients.split(sizes), strict=True):
            parameter = shard.parameter
            gradients[name] = gradient.view(parameter.shape)
            parameter.grad = gradients[name] if dtype == torch.float32 else None
            parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, name, gradients[name]))
        for bucket in self.buckets:
            bucket.weight_views, bucket.gradient_views = self._views(bucket, weights), self._views(bucket, gradients)
            bucket.weights_in_place = _covering(flat_weights, bucket.weight_views)
            bucket.gradients_in_place = _covering(self._gradients, bucket.gradient_views)
        for bucket in self.owned:
            if bucket.master is None:
                in_place = bucket.weights_in_place
                bucket.master = _packed(bucket.weight_views) if in_place is None else in_place

    def _views(self, bucket: LocalBucket, tensors: dict[str, Any]) -> list[torch.Tensor]:
        return [self._shards[piece.name].view(tensors[piece.name], piece) for piece in bucket.pieces]

    def _on_gradient(self, name: str, total: torch.Tensor, parameter: torch.Tensor) -> None:
        if parameter.grad is not None and parameter.grad.data_ptr() != total.data_ptr():
            total.add_(parameter.grad)
            parameter.grad = None
        self._backward_passes[name] += 1
        if self._backward_passes[name] == self._expected_passes and self._layout.overlaps_reductions:
            self._start_reductions(only_complete=True)
        elif self._backward_passes[name] > self._expected_passes:
            raise RuntimeError(f"{name} got two gradients from one micro-batch; use checkpoint(use_reentrant=False)")

    def _start_reductions(self, *, only_complete: bool) -> None:
        """Strictly in bucket order, which is the same on all ranks."""
        while self._started < len(self.buckets):
            bucket = self.buckets[self._started]
            if only_complete and any(self._backward_passes[name] < self._expected_passes for name in bucket.names):
                return
            self._started += 1
            for piece, view in zip(bucket.pieces, bucket.gradient_views, strict=True):
                if self._shards[piece.name].replicated:
                    view.zero_()
            wire = _packed(bucket.gradient_views) if bucket.gradients_in_place is None else bucket.gradients_in_place
            if bucket.master is not None:
                bucket.gradients = wire
            if bucket.group:
                self._reductions.append(dist.reduce(wire, bucket.owner, group=bucket.group, async_op=True))


def _receive(work: Any, bucket: LocalBucket, wire: torch.Tensor) -> None:
    if work:
        work.wait()
    if wire is not bucket.weights_in_place:
        for view, values in zip(bucket.weight_views, bucket.split(wire), strict=True):
            view.copy_(values)


def _packed(views: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat([view.reshape(-1) for view in views])


def _covering(flat: torch.Tensor, views: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """The slice of ``flat`` that is exactly ``views`` in a row, if there is one."""
    start = end = int(views[0].storage_offset())
    for view in views:
        if not view.is_contiguous() or view.storage_offset() != end:
            return None
        end += view.numel()
    return flat[start:end]
