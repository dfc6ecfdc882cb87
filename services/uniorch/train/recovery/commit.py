"""The two-phase commit of a step, as one rank sees it.

A rank is prepared once it has the summed gradients of all that it owns and mirrors, and only then enters the totals'
all-reduce. So if any rank has committed a step, every other can too, given that rank's ``Commit``.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from uniorch.core.worker_protocol import StepReport
from uniorch.train.parallel.buckets import Piece
from uniorch.train.parallel.interruption import advance
from uniorch.train.parallel.zero_optimizer import ZeroOptimizer
from uniorch.train.recovery.buffers import CommittedBuffers

BUFFER_PREFIX = "buffer/"

# A piece of a weight with its master and its moments, or a whole buffer with its values.
Block = tuple[Piece, list[torch.Tensor]]


class Version(NamedTuple):
    """A ``step``, and the ``attempt`` that took it or loaded it from a checkpoint. Equal versions are copies."""

    attempt: int
    step: int


class Update(NamedTuple):
    """The arguments of an optimizer's step."""

    rate: float
    gradient_factor: float
    used: list[bool]


@dataclass(frozen=True)
class Commit:
    """What follows from a step's totals. A step without targets has no ``update``, and a loaded one no ``report``."""

    version: Version
    loss_scale: float
    good_steps: int
    update: Update | None = None
    report: StepReport | None = None


class RankState:
    """The training state that one rank has. It refers to no process group, and so outlives its attempt.

    It is that of the ``last`` commit, which is None before the state is complete and inside an update.
    """

    def __init__(
        self,
        own: ZeroOptimizer,
        mirrored: ZeroOptimizer,
        buffers: CommittedBuffers,
        shapes: dict[str, tuple[int, ...]],
        node: str,
        device: torch.device,
    ) -> None:
        self.own, self._mirrored, self._buffers = own, mirrored, buffers
        self.node, self._device = node, device
        self.shapes = shapes | {BUFFER_PREFIX + name: shape for name, shape in buffers.shapes.items()}
        self.attempt = 0
        self.last: Commit | None = None
        self.prepared: Version | None = None
        self._mirror_lags = False

    def establish(self, attempt: int, last: Commit) -> None:
        """The own pieces are loaded, and the mirrors filled."""
        self._mirrored.restore_updates(self.own.updates)
        self._buffers.commit()
        self.attempt = attempt
        self.last = last

    def commit(self, commit: Commit) -> None:
        """Updates the own pieces. The mirrored ones wait for ``update_mirrored``, since no other rank needs them."""
        assert self.prepared == commit.version and not self._mirror_lags
        self.last = self.prepared = None
        if commit.update:
            self.own.step(*commit.update)
        self._buffers.commit()
        self._mirror_lags = True
        self.last = commit

    def update_mirrored(self) -> None:
        if not self._mirror_lags or (commit := self.last) is None:
            return
        self.last = None
        if commit.update:
            self._mirrored.step(*commit.update)
        self._mirror_lags = False
        self.last = commit

    def wait_for_device(self) -> None:
        """For all its streams. A call that was aborted, and that nobody waited for, may still be writing weights."""
        if synchronize := getattr(getattr(torch, self._device.type, None), "synchronize", None):
            synchronize(self._device)

    def on_host(self) -> Iterator[Block]:
        """Master weights are copied even on a CPU, where they may lie among the model's and would keep those alive."""
        for optimizer in (self.own, self._mirrored):
            for piece, (master, *moments) in optimizer.by_piece():
                advance()
                yield piece, [master.to("cpu", copy=True), *(moment.cpu() for moment in moments)]
        yield from buffer_blocks({name: values.cpu() for name, values in self._buffers.values().items()})


def buffer_blocks(buffers: dict[str, torch.Tensor]) -> Iterator[Block]:
    for name, values in buffers.items():
        yield Piece.whole(BUFFER_PREFIX + name, values.shape), [values]
