"""The places in long work at which a worker shows that it gets on, and learns that its attempt is over.

TCCL ends the collectives of such an attempt. These are for the stretches between them.
"""

from __future__ import annotations

from typing import Any, Protocol

import torch

from uniorch.core.errors import StaleAttemptError


class Watcher(Protocol):
    superseded: bool

    def tick(self) -> None: ...


_watcher: Watcher | None = None


def report_to(watcher: Watcher) -> None:
    global _watcher
    _watcher = watcher


def check_attempt() -> None:
    """Raises if a newer attempt has replaced this one."""
    if _watcher and _watcher.superseded:
        raise StaleAttemptError("a newer attempt has begun")


def advance(*_: Any) -> None:
    """Counts as progress, and checks the attempt. It can serve as a hook."""
    if _watcher:
        _watcher.tick()
        check_attempt()


def advance_at_layer(_layer: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
    """A forward pre-hook. It advances now, and again when the backward pass leaves the layer."""
    advance()
    if inputs and torch.is_tensor(inputs[0]) and inputs[0].grad_fn is not None:
        inputs[0].register_hook(advance)
