"""The figures that TRL's trainers log, when ranks take unequal numbers of passes.

TRL gathers them in every pass. Here each rank keeps its own, and they are joined once in a step.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from uniorch.integrations.batches import replaced

_TOKENS_SO_FAR = "num_tokens"
_BY_TOKEN = {"entropy", "mean_token_accuracy", "logits/chosen", "logits/rejected"}


@dataclass
class Figures:
    """For each key, its weighted sum and its weight. ``tokens`` is what TRL has counted."""

    sums: dict[str, tuple[float, float]] = field(default_factory=dict)
    tokens: int = 0

    @contextmanager
    def of_pass(self, trainer: Any, rows: int, targets: dict[str, int]) -> Iterator[None]:
        """Takes what a pass logs, and keeps that from the trainer and from the other ranks.

        ``targets`` has the tokens behind the figures that are means over those, where it differs by key.
        """
        logged: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        own = {"_metrics": logged, "_total_train_tokens": 0} if hasattr(trainer, "_metrics") else {}
        with replaced(trainer, **own), replaced(trainer.accelerator, gather=_own, gather_for_metrics=_own):
            yield
            self.tokens += getattr(trainer, "_total_train_tokens", 0) if rows else 0
        for key, values in logged["train"].items() if rows else ():
            weight = targets.get(key, targets[""]) if key in _BY_TOKEN else rows
            total, before = self.sums.get(key, (0.0, 0.0))
            self.sums[key] = total + weight * values[-1], before + weight


def log_together(trainer: Any, figures: Sequence[Figures]) -> None:
    """Of all ranks' passes in a step."""
    for key in dict.fromkeys(key for each in figures for key in each.sums):
        if key == _TOKENS_SO_FAR:
            trainer._total_train_tokens += sum(each.tokens for each in figures)
            trainer._metrics["train"][key] = [trainer._total_train_tokens]
        else:
            total, weight = map(sum, zip(*(each.sums[key] for each in figures if key in each.sums), strict=True))
            trainer._metrics["train"][key].append(total / weight if weight else 0.0)


def _own(values: Any, *_: Any, **__: Any) -> Any:
    return torch.atleast_1d(values) if torch.is_tensor(values) else values
