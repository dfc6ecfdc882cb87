"""ZeRO-1, or Megatron's distributed optimizer, with uneven shares; and the learning-rate schedule."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import torch

from uniorch.core.job import Optimizer as OptimizerSettings
from uniorch.train.parallel.buckets import Piece
from uniorch.train.parallel.data_parallel import DistributedParameters

WEIGHT = "weight"


def learning_rate(settings: OptimizerSettings, step: int, steps: int) -> float:
    """For ``step`` (from 1), as transformers' schedules give it: warm-up starts at 0, and decay ends after the end."""
    done = step - 1
    if done < settings.warmup_steps:
        return settings.lr * done / settings.warmup_steps
    progress = (done - settings.warmup_steps) / max(1, steps - settings.warmup_steps)
    left = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return settings.min_lr + (settings.lr - settings.min_lr) * left[settings.schedule]


class ZeroOptimizer:
    """ZeRO-1: the optimizer of the pieces that this rank owns, whose state no other rank has.

    ``updates`` counts the steps that each weight has taken. It is the same on every rank.
    """

    def __init__(self, settings: OptimizerSettings, weights: DistributedParameters) -> None:
        self._weights = weights
        self.updates = dict.fromkeys(weights.shapes, 0)
        self._pieces = [piece for bucket in weights.owned for piece in bucket.pieces]
        self._masters = [
            master for bucket in weights.owned if bucket.master is not None for master in bucket.split(bucket.master)
        ]
        fused = all(master.device.type in ("cpu", "cuda") for master in self._masters)
        groups = [{"params": self._masters, "lr": settings.lr, "weight_decay": settings.weight_decay}]
        self._optimizer: torch.optim.Optimizer
        if settings.name == "adamw":
            self._optimizer = torch.optim.AdamW(groups, betas=settings.betas, eps=settings.eps, fused=fused)
            self._moments = ["exp_avg", "exp_avg_sq"]
        else:
            self._optimizer = torch.optim.SGD(groups, momentum=settings.momentum)
            self._moments = ["momentum_buffer"] if settings.momentum else []
        for master in self._masters:
            self._optimizer.state[master] = {moment: torch.zeros_like(master) for moment in self._moments}
            self._optimizer.state[master]["step"] = torch.zeros((), device=master.device if fused else "cpu")

    def squared_gradient_norm(self) -> float:
        """Of this rank's pieces. Every piece has one owner, so the ranks' values add up to the whole model's."""
        # Squares are summed pairwise; in fp32, vector_norm loses 1e-3 over millions of elements on a CPU.
        sums = [bucket.gradients.square().sum() for bucket in self._weights.owned]
        return sum(torch.stack(sums).tolist()) if sums else 0.0

    def step(self, rate: float, gradient_factor: float, used: Sequence[bool]) -> None:
        """As in plain torch, a weight that got no gradient on any rank is left alone, and does not decay either."""
        active = {name for name, is_used in zip(self.updates, used, strict=True) if is_used}
        for name in active:
            self.updates[name] += 1
        gradients = (
            gradient
            for bucket in self._weights.owned
            for gradient in bucket.split(bucket.gradients.mul_(gradient_factor))
        )
        for piece, master, gradient in zip(self._pieces, self._masters, gradients, strict=True):
            master.grad = gradient if piece.name in active else None
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.step()
        self._optimizer.zero_grad()

    def tensors(self) -> Iterator[tuple[str, Piece, torch.Tensor]]:
        """All that a checkpoint needs from this rank: the master weights and the moments of each piece."""
        for piece, master in zip(self._pieces, self._masters, strict=True):
            yield WEIGHT, piece, master
            for moment in self._moments:
                yield moment, piece, self._optimizer.state[master][moment]

    def restore_updates(self, updates: Mapping[str, int]) -> None:
        self.updates.update(updates)
        for piece, master in zip(self._pieces, self._masters, strict=True):
            self._optimizer.state[master]["step"].fill_(updates[piece.name])
