"""What the training loop needs from a model and its data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from uniorch.train.parallel.data_parallel import Shard
from uniorch.train.parallel.stopwatch import Stopwatch
from uniorch.train.parallel.zero_optimizer import Parameters


@dataclass(frozen=True)
class Backward:
    """Asks for gradients of the summed loss times ``scale``. ``begin`` is told how many micro-batches will follow."""

    scale: float
    begin: Callable[[int], None]


@dataclass(frozen=True)
class PassResult:
    """Of a replica's samples. The loss, still on the device, is known to its last stage only.

    ``busy`` has timed the computing. Without it, no time was idle.
    """

    loss_sum: torch.Tensor
    targets: float
    input_tokens: int
    busy: Stopwatch | None = None


class Workload(Protocol):
    shards: list[Shard]
    buffers: dict[str, torch.Tensor]
    # Those of the buffers that no pass changes.
    frozen: frozenset[str]
    # Modules, and weights that nothing uses before them. Those weights may arrive while the forward pass runs.
    weight_users: dict[nn.Module, list[nn.Parameter]]
    dataset: Any
    eval_dataset: Any
    # About how many targets a sample has. It keeps scaled gradients in fp16's range until the true count is known.
    nominal_targets: int

    def start(self, *, quietly: bool) -> None:
        """Collective. The weights now have their values, type and place. ``quietly`` leaves out known warnings."""

    def costs(self, dataset: Any, indices: Sequence[int]) -> np.ndarray:
        """What each sample costs, as a multiple of the one that was planned for."""

    def run(self, dataset: Any, indices: Sequence[int], backward: Backward | None) -> PassResult:
        """Trains on the samples, or without ``backward`` evaluates them. All ranks of a replica get the same ones."""


class HasShardedWeights(Workload, Protocol):
    """Under full sharding the model never has all its weights, so the workload brings what keeps them."""

    @property
    def weights(self) -> Parameters: ...


def persistent_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """Such as the running statistics of batch norm."""
    saved = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}
