"""Ends a worker's attempt from another thread, because a newer one has replaced it.

Collectives are ended by TCCL. This is for the long stretches between them, which ask here as they go.
"""

from __future__ import annotations

import threading
from typing import Any

import torch

from uniorch.core.errors import StaleAttemptError

superseded = threading.Event()


def check_attempt(*_: Any) -> None:
    """Raises once the attempt is superseded. It can serve as a hook."""
    if superseded.is_set():
        raise StaleAttemptError("a newer attempt has replaced this one")


def check_at_layer(_layer: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
    """A forward pre-hook, which checks now and again when the backward pass has left the layer."""
    check_attempt()
    if inputs and torch.is_tensor(inputs[0]) and inputs[0].grad_fn is not None:
        inputs[0].register_hook(check_attempt)
