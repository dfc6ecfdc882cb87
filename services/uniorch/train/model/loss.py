"""The head and the cross-entropy as one operator, on the target positions only and a chunk of them at a time.

A chunk's logits turn into their own gradient in place and are then dropped, so memory does not grow with tokens x
vocabulary, and nothing is computed twice. Under tensor parallel it is Megatron-LM's vocabulary-parallel cross-entropy:
each rank has some columns of the logits, which are never gathered.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from uniorch.core.plan import loss_chunk_tokens

# What a head is made to return, to see what the model does to it. The first shows a scale, and the second a cap.
PROBE_LOGITS = (1e-3, 1e12, -40.0, -3.0, 0.5, 7.0, 90.0)


@dataclass(frozen=True)
class VocabularyShard:
    """This rank's columns of the logits begin at ``first_token``, and ``group`` has the others.

    Each of its ``ranks`` is handed an equal summand of the loss's gradient, but its own logits need all of it.
    """

    first_token: int = 0
    group: Any = None
    ranks: int = 1


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: it scales it, and then squeezes it into ± ``cap`` if that is not 0."""

    scale: float = 1.0
    cap: float = 0.0

    @classmethod
    def fitted(cls, logits: torch.Tensor) -> LogitTransform | None:
        """From the rows of logits that the model made of ``PROBE_LOGITS``. None if it does something else to them."""
        logits = logits.float().cpu()
        probes = torch.tensor(PROBE_LOGITS)[:, None]
        if len(logits) != len(probes):
            return None
        scale, top = float(logits[0, 0] / probes[0, 0]), float(logits[1, 0])
        transform = cls(scale, top if top < 1e-3 * scale * PROBE_LOGITS[1] else 0.0)
        return transform if torch.allclose(logits, transform.apply_(probes).expand_as(logits), rtol=1e-5) else None

    def apply_(self, values: torch.Tensor) -> torch.Tensor:
        if self.cap:
            return values.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return values if self.scale == 1 else values.mul_(self.scale)


def linear_cross_entropy(
    hidden: torch.Tensor,
    head: nn.Linear,
    targets: torch.Tensor,
    transform: LogitTransform,
    shard: VocabularyShard,
    loss_scale: float,
) -> torch.Tensor:
    """The summed loss of ``targets``, from one row of ``hidden`` for each.

    ``loss_scale`` is what the caller will multiply it by. The gradients are computed at that size, which fp16 needs.
    """
    inputs = [hidden, head.weight, head.bias]
    wanted = [torch.is_grad_enabled() and each is not None and each.requires_grad for each in inputs]
    with torch.no_grad():
        gradients = [torch.zeros_like(each) if want else None for each, want in zip(inputs, wanted, strict=True)]
        of_hidden, of_weight, of_bias = gradients
        loss = torch.zeros((), device=hidden.device)
        size = loss_chunk_tokens(on_cpu=hidden.device.type == "cpu")
        for rows in (slice(start, start + size) for start in range(0, len(targets), size)):
            logits = transform.apply_(nn.functional.linear(hidden[rows], head.weight, head.bias).float())
            slope = (logits / transform.cap).square_().neg_().add_(1) if transform.cap else None
            loss += _cross_entropy_(logits, targets[rows], shard, loss_scale * transform.scale)
            gradient = (logits if slope is None else logits.mul_(slope)).to(hidden.dtype)
            if of_hidden is not None:
                of_hidden[rows] = gradient @ head.weight
            if of_weight is not None:
                of_weight.addmm_(gradient.T, hidden[rows])
            if of_bias is not None:
                of_bias += gradient.sum(dim=0)
            del logits, slope, gradient  # Or they would outlive the making of the next chunk's.
    return _WithGradients.apply(loss, loss_scale / shard.ranks, gradients, *inputs)


def cross_entropy(logits: torch.Tensor, targets: torch.Tensor, shard: VocabularyShard) -> torch.Tensor:
    """The summed loss from finished logits, for a model whose head is not understood."""
    logits = logits.float()
    gradient = logits.detach().clone()
    return _WithGradients.apply(_cross_entropy_(gradient, targets, shard, 1.0), 1 / shard.ranks, [gradient], logits)


def most_likely(logits: torch.Tensor, shard: VocabularyShard) -> torch.Tensor:
    """Each row's best token, and the first of equals, among the columns of all the ranks."""
    own, tokens = logits.max(dim=1)
    if not shard.group:
        return tokens
    dist.all_reduce(peak := own.clone(), dist.ReduceOp.MAX, shard.group)
    tokens = (tokens + shard.first_token).int().masked_fill(own < peak, torch.iinfo(torch.int32).max)
    dist.all_reduce(tokens, dist.ReduceOp.MIN, shard.group)
    return tokens.long()


def _cross_entropy_(logits: torch.Tensor, targets: torch.Tensor, shard: VocabularyShard, factor: float) -> torch.Tensor:
    """Returns the summed loss, and overwrites ``logits`` with ``factor`` times its gradient."""
    peak = logits.amax(dim=1, keepdim=True)
    if shard.group:
        dist.all_reduce(peak, dist.ReduceOp.MAX, shard.group)
    columns = (targets - shard.first_token).clamp(0, logits.shape[1] - 1)[:, None]
    own = (columns + shard.first_token == targets[:, None]).to(logits.dtype)
    chosen = logits.sub_(peak).gather(1, columns) * own
    sums = torch.stack([logits.exp_().sum(dim=1, keepdim=True), chosen])
    if shard.group:
        dist.all_reduce(sums, group=shard.group)
    total, chosen = sums
    logits.mul_(factor / total).scatter_add_(1, columns, -factor * own)
    return (total.log() - chosen).sum()


class _WithGradients(torch.autograd.Function):
    """Joins a loss to ``inputs`` whose gradients are already known, as those of ``scale`` times the loss."""

    @staticmethod
    def forward(
        context: Any, loss: torch.Tensor, scale: float, gradients: Sequence[torch.Tensor | None], *inputs: Any
    ) -> torch.Tensor:
        context.scale, context.gradients = scale, gradients
        return loss.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        known, factor = context.gradients, gradient / context.scale
        del context.gradients
        return None, None, None, *(None if each is None else each.mul_(factor) for each in known)
