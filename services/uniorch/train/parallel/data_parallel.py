"""Data parallelism: gradients are reduce-scattered behind the backward pass, weights all-gathered behind the next."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from torch import nn

from uniorch.core.errors import InputError
from uniorch.train.parallel.buckets import Piece, ShardSpec, make_buckets
from uniorch.train.parallel.host_group import from_first_rank, to_first_rank
from uniorch.train.parallel.local_bucket import LocalBucket
from uniorch.train.parallel.rank_layout import RankLayout
from uniorch.train.parallel.stopwatch import Stopwatch
from uniorch.train.parallel.weight_users import call_before


class _Named(Protocol):
    @property
    def name(self) -> str: ...


Spec = TypeVar("Spec", bound=_Named)


@dataclass(frozen=True)
class Shard:
    """A rank's parameter, and what it is of the whole weight."""

    spec: ShardSpec
    parameter: nn.Parameter

    def view(self, local: torch.Tensor, piece: Piece) -> torch.Tensor:
        """``piece`` within a tensor that is shaped like the parameter."""
        for dim, (offset, size) in enumerate(zip(piece.offsets, piece.sizes, strict=True)):
            start = self.spec.local_start(offset) if dim == self.spec.dim else offset
            assert start is not None
            local = local.narrow(dim, start, size)
        return local


def whole_shards(model: nn.Module, *, frozen: bool = False) -> list[Shard]:
    return [
        Shard(ShardSpec(name, order, tuple(parameter.shape)), parameter)
        for order, (name, parameter) in enumerate(model.named_parameters())
        if parameter.requires_grad or frozen
    ]


class DistributedParameters:
    """This rank's trained parameters and their gradients, kept equal across the ranks that hold them.

    All ranks start their buckets' calls in one order, and none waits for a sum before its backward pass has ended.
    ``dtype`` is that of every rank's weights; without it, each has its stage's. Two stopwatches time how long a
    pass waits for its weights. The buckets that only this rank and its ``twin`` hold are twinned. ``on_reduce`` hears
    of each bucket's sum as it starts, with its work.
    """

    def __init__(
        self, shards: Sequence[Shard], layout: RankLayout, dtype: torch.dtype | None = None, twin: int | None = None
    ) -> None:
        self._layout, self._dtype = layout, dtype or layout.dtype
        self._shards = {shard.spec.name: shard for shard in shards}
        specs = specs_by_role([shard.spec for shard in shards], layout)
        self.shapes = dict(sorted({spec.name: spec.shape for held in specs for spec in held}.items()))
        self.buckets: list[LocalBucket] = []
        self.on_reduce: Callable[[LocalBucket, Any], None] | None = None
        self._hooks: list[Any] = []
        self._users: list[nn.Module] = []
        for bucket in make_buckets(specs, [len(ranks) for ranks in layout.roles]):
            if layout.role in bucket.roles:
                holders = layout.holders(bucket.roles)
                twinned = len(holders.shares) == 2 and any(twin in layout.roles[role] for role in bucket.roles)
                wire_dtype = dtype or holders.wire_dtype
                self.buckets.append(LocalBucket(bucket, holders, wire_dtype, layout.device, twinned=twinned))
        self._buckets_of: dict[str, list[LocalBucket]] = defaultdict(list)
        for local in self.buckets:
            for name in local.names:
                self._buckets_of[name].append(local)
        self._place_weights()
        self._place_gradients()
        self.waiting_at_start, self.waiting_in_modules = layout.stopwatch(), layout.stopwatch()
        self._needed_first = self.buckets
        self._backward_passes: Counter[str] = Counter()
        self._incomplete: dict[LocalBucket, int] = {}
        self._expected_passes = self._started = 0
        # A library may stop the host until all members have made their first call, which no backward pass could bear.
        for local in {each.holders: each for each in self.buckets}.values():
            local.start_reduce()
            local.wait_for_gradients()

    def gather_ahead_of(self, users: Mapping[nn.Module, Sequence[nn.Parameter]]) -> None:
        """Lets each module wait for the weights that are first used in it. A pass waits for all others at its start."""
        names = {shard.parameter: name for name, shard in self._shards.items()}
        self._users = list(users)
        later = set()
        for module, parameters in users.items():
            used = [names[parameter] for parameter in parameters if parameter in names]
            call_before(module, partial(_wait_for, self._buckets_with(used), self.waiting_in_modules))
            later.update(used)
        self._needed_first = self._buckets_with([name for name in self._shards if name not in later])

    def begin_step(self, microbatches: int) -> None:
        """A weight's gradient is complete, and may leave, once it has seen this many backward passes."""
        _wait_for(self._needed_first, self.waiting_at_start)
        for bucket in self.buckets:
            bucket.clear_gradients()
        self._backward_passes.clear()
        self._incomplete = {bucket: len(bucket.names) for bucket in self.buckets}
        self._expected_passes, self._started = microbatches, 0

    def finish_reduction(self) -> None:
        """Afterwards each bucket's ``own_gradients`` are the sum over all ranks."""
        self.wait_for_weights()
        for bucket in self.buckets[self._started :]:
            self._start_reduce(bucket)
        for bucket in self.buckets:
            bucket.wait_for_gradients()

    def used(self) -> list[bool]:
        """For each weight in ``shapes``, whether this rank computed a gradient for it in this step."""
        return [name in self._backward_passes for name in self.shapes]

    def start_gather(self) -> None:
        """Collective. Sends the owners' master weights towards every holder's model, in the forward pass's order."""
        for bucket in reversed(self.buckets):
            if not bucket.twinned:
                bucket.start_gather()
        if not self._layout.gathers_during_forward:
            self.wait_for_weights()

    def wait_for_weights(self) -> None:
        """Before any use of the weights but a training pass."""
        for bucket in reversed(self.buckets):
            bucket.wait_for_weights()

    def gather(self) -> None:
        """Collective. Afterwards every holder's model has the owners' master weights."""
        for bucket in reversed(self.buckets):
            bucket.start_gather()
        self.wait_for_weights()

    def close(self) -> None:
        """Frees the parameters for another ``DistributedParameters``. It waits for nothing."""
        for hook in self._hooks:
            hook.remove()
        for module in self._users:
            call_before(module, lambda: None)
        for shard in self._shards.values():
            shard.parameter.grad = None
        self.on_reduce = None

    def _buckets_with(self, names: Sequence[str]) -> list[LocalBucket]:
        return list(dict.fromkeys(bucket for name in names for bucket in self._buckets_of[name]))

    @torch.no_grad()
    def _place_weights(self) -> None:
        """A bucket of whole parameters holds them side by side, so that they are gathered in place."""
        apart = []
        for bucket in self.buckets:
            parameters = [self._shards[piece.name].parameter for piece in bucket.pieces]
            in_place = bucket.wire_dtype == self._dtype and all(map(self._is_whole, bucket.pieces))
            if not in_place or self._dtype != torch.float32:  # The masters are taken before the weights are rounded.
                bucket.keep_master(self._views(bucket.own_pieces))
            if in_place:
                for parameter, place in zip(parameters, bucket.hold_weights(), strict=True):
                    parameter.data = place.copy_(parameter)
            else:
                apart.append(bucket)
        for shard in self._shards.values():
            shard.parameter.data = shard.parameter.data.to(self._dtype)
        for bucket in apart:
            bucket.weights_apart = list(self._views(bucket.pieces))

    def _place_gradients(self) -> None:
        """Only now, when the weights as they were loaded are gone."""
        sums: dict[str, list[tuple[Piece, torch.Tensor]]] = defaultdict(list)
        for bucket in self.buckets:
            for piece, total in zip(bucket.pieces, bucket.hold_gradients(), strict=True):
                sums[piece.name].append((piece, total))
        for name, parts in sums.items():
            shard = self._shards[name]
            piece, total = parts[0]
            adds_in_place = self._dtype == torch.float32 and self._is_whole(piece)
            shard.parameter.grad = total if adds_in_place else None
            hook = partial(self._on_gradient, shard, parts)
            self._hooks.append(shard.parameter.register_post_accumulate_grad_hook(hook))

    def _is_whole(self, piece: Piece) -> bool:
        return piece.elements == self._shards[piece.name].parameter.numel()

    def _views(self, pieces: Sequence[Piece]) -> Iterator[torch.Tensor]:
        for piece in pieces:
            shard = self._shards[piece.name]
            yield shard.view(shard.parameter.data, piece)

    def _on_gradient(self, shard: Shard, sums: Sequence[tuple[Piece, torch.Tensor]], parameter: torch.Tensor) -> None:
        name, gradient = shard.spec.name, parameter.grad
        if gradient is not None and gradient.data_ptr() != sums[0][1].data_ptr():
            for piece, total in sums:
                total.add_(gradient if len(sums) == 1 else shard.view(gradient, piece))
            parameter.grad = None
        self._backward_passes[name] += 1
        if self._backward_passes[name] > self._expected_passes:
            raise RuntimeError(f"{name} got two gradients from one micro-batch; use checkpoint(use_reentrant=False)")
        if self._backward_passes[name] == self._expected_passes and self._layout.reduces_during_backward:
            for bucket in self._buckets_of[name]:
                self._incomplete[bucket] -= 1
            self._start_complete_buckets()

    def _start_complete_buckets(self) -> None:
        """A bucket that an earlier stage holds too stays back, since that stage still waits for this one's gradient."""
        while self._started < len(self.buckets):
            bucket = self.buckets[self._started]
            if self._incomplete[bucket] or bucket.holders.spans_stages:
                return
            self._start_reduce(bucket)
            self._started += 1

    def _start_reduce(self, bucket: LocalBucket) -> None:
        work = bucket.start_reduce()
        if self.on_reduce:
            self.on_reduce(bucket, work)


def _wait_for(buckets: Sequence[LocalBucket], stopwatch: Stopwatch) -> None:
    for bucket in buckets:
        if bucket.gathering:
            with stopwatch.running():
                bucket.wait_for_weights()


def specs_by_role(own: list[Spec], layout: RankLayout) -> list[list[Spec]]:
    """Collective. The first rank of each role speaks for it, so what a rank receives does not grow with the world."""
    speaker = layout.roles[layout.role][0]
    said = to_first_rank(own if layout.rank == speaker else [])
    specs = from_first_rank([said[ranks[0]] for ranks in layout.roles] if said else [])
    if differing := {spec.name for spec in set(own) ^ set(specs[layout.role])}:
        devices = layout.plan.devices
        raise InputError(
            f"{devices[layout.rank].id} and {devices[speaker].id} built models that differ in {min(differing)}; give "
            "all nodes the same model, and the same releases of its libraries"
        )
    return specs
