"""ZeRO-1, or Megatron's distributed optimizer, with uneven shares; and the learning-rate schedule."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch

from uniorch.core.job import Optimizer as OptimizerSettings
from uniorch.train.parallel.buckets import Piece
from uniorch.train.parallel.stopwatch import Stopwatch

WEIGHT = "weight"
# A CPU squares this many gradients at a time, which then stay in its cache.
CPU_NORM_ELEMENTS = 1 << 18


class Part(Protocol):
    """What this rank owns of a bucket of trained weights."""

    own_pieces: list[Piece]
    master: torch.Tensor
    own_gradients: torch.Tensor

    def split_own(self, part: torch.Tensor) -> list[torch.Tensor]: ...


class Parts(Protocol):
    """Some parts of the trained weights, and the whole shapes of all of those."""

    shapes: dict[str, tuple[int, ...]]

    @property
    def buckets(self) -> Sequence[Part]: ...


class Parameters(Parts, Protocol):
    """A rank's weights under either kind of sharding. ``DistributedParameters`` explains the members."""

    waiting_at_start: Stopwatch
    waiting_in_modules: Stopwatch

    def begin_step(self, microbatches: int) -> None: ...

    def finish_reduction(self) -> None: ...

    def used(self) -> list[bool]: ...

    def start_gather(self) -> None: ...

    def wait_for_weights(self) -> None: ...

    def gather(self) -> None: ...

    def close(self) -> None: ...


def learning_rate(settings: OptimizerSettings, step: int, steps: int) -> float:
    """For ``step`` (from 1), as transformers' schedules give it: warm-up starts at 0, and decay ends after the end."""
    done = step - 1
    if done < settings.warmup_steps:
        return settings.lr * done / settings.warmup_steps
    progress = (done - settings.warmup_steps) / max(1, steps - settings.warmup_steps)
    left = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return settings.min_lr + (settings.lr - settings.min_lr) * left[settings.schedule]


class ZeroOptimizer:
    """The optimizer of the pieces that this rank owns, or of those that it mirrors.

    ``updates`` counts the steps that each weight has taken. It is the same on every rank.
    """

    def __init__(self, settings: OptimizerSettings, weights: Parts, fused: bool) -> None:
        self._flat_gradients = [bucket.own_gradients for bucket in weights.buckets if bucket.own_pieces]
        # Of a vendor's fused kernels only plain AdamW is probed. Torch's own also have SGD, and a gradient scale.
        own_kernels = all(bucket.master.device.type in ("cpu", "cuda") for bucket in weights.buckets)
        self._scales_in_kernel = fused and own_kernels
        fused = fused and (own_kernels or settings.name == "adamw")
        self.updates = dict.fromkeys(weights.shapes, 0)
        by_bucket = [bucket.split_own(bucket.master) for bucket in weights.buckets]
        self._pieces = [piece for bucket in weights.buckets for piece in bucket.own_pieces]
        self._masters = [master for masters in by_bucket for master in masters]
        self._gradients = [each for bucket in weights.buckets for each in bucket.split_own(bucket.own_gradients)]
        # The foreach kernels make temporaries as large as a group, so there each bucket is one.
        groups = [{"params": masters} for masters in ([self._masters] if fused or not by_bucket else by_bucket)]
        options: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay}
        options["fused" if fused else "foreach"] = True
        self._optimizer: Any
        if settings.name == "adamw":
            self._optimizer = torch.optim.AdamW(groups, betas=settings.betas, eps=settings.eps, **options)
            self._moments = ["exp_avg", "exp_avg_sq"]
        else:
            self._optimizer = torch.optim.SGD(groups, momentum=settings.momentum, **options)
            self._moments = ["momentum_buffer"] if settings.momentum else []
        # Each bucket's master and moments, whole.
        self.flat_state = [
            [bucket.master, *(torch.zeros_like(bucket.master) for _ in self._moments)] for bucket in weights.buckets
        ]
        for bucket, masters, (_, *moments) in zip(weights.buckets, by_bucket, self.flat_state, strict=True):
            for master, *values in zip(masters, *map(bucket.split_own, moments), strict=True):
                self._optimizer.state[master] = dict(zip(self._moments, values, strict=True))
                self._optimizer.state[master]["step"] = torch.zeros((), device=master.device if fused else "cpu")

    def squared_gradient_norm(self, device: torch.device) -> torch.Tensor:
        """Of this rank's pieces. Every piece has one owner, so the ranks' values add up to the whole model's."""
        parts = self._flat_gradients
        if not parts:
            return torch.zeros((), device=device)
        if device.type != "cpu":
            return torch.stack([torch.linalg.vector_norm(part) for part in parts]).square().sum()
        # Squares are summed pairwise; in fp32, vector_norm loses 1e-3 over millions of elements on a CPU.
        return torch.stack([each.square().sum() for part in parts for each in part.split(CPU_NORM_ELEMENTS)]).sum()

    def step(self, rate: float, gradient_factor: float, used: Sequence[bool]) -> None:
        """As in plain torch, a weight that got no gradient on any rank is left alone, and does not decay either."""
        active = {name for name, is_used in zip(self.updates, used, strict=True) if is_used}
        for name in active:
            self.updates[name] += 1
        if not self._masters:
            return
        for piece, master, gradient in zip(self._pieces, self._masters, self._gradients, strict=True):
            master.grad = gradient if piece.name in active else None
        if self._scales_in_kernel:  # It divides by this as it reads, as for torch's GradScaler.
            self._optimizer.grad_scale = torch.full((), 1 / gradient_factor, device=self._masters[0].device)
        else:
            for gradients in self._flat_gradients:
                gradients.mul_(gradient_factor)
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        self._optimizer.step()

    def tensors(self) -> Iterator[tuple[str, Piece, torch.Tensor]]:
        """All that a checkpoint needs from this rank: the master weights and the moments of each piece."""
        for piece, tensors in self.by_piece():
            for kind, values in zip([WEIGHT, *self._moments], tensors, strict=True):
                yield kind, piece, values

    def by_piece(self) -> Iterator[tuple[Piece, list[torch.Tensor]]]:
        """Each piece's master weights, followed by its moments."""
        for piece, master in zip(self._pieces, self._masters, strict=True):
            yield piece, [master, *(self._optimizer.state[master][moment] for moment in self._moments)]

    def restore_updates(self, updates: Mapping[str, int]) -> None:
        self.updates.update(updates)
        for piece, master in zip(self._pieces, self._masters, strict=True):
            self._optimizer.state[master]["step"].fill_(updates[piece.name])
