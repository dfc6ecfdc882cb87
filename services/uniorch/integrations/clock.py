"""Times a rank's passes up to its last gradient, and so without its wait for the others' gradients."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


class BackwardClock:
    """It starts when it is made. On an accelerator it reads the device's own clock."""

    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        self._model = model
        self._events = None if device.type == "cpu" else torch.get_device_module(device)
        self._began = self._ended = self._now()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around the last pass."""
        with ExitStack() as hooks:
            for weight in (each for each in self._model.parameters() if each.requires_grad):
                hooks.enter_context(weight.register_post_accumulate_grad_hook(self._note))
            yield

    def seconds(self) -> float:
        if self._events is None:
            return self._ended - self._began
        self._ended.synchronize()
        return self._began.elapsed_time(self._ended) / 1000

    def _note(self, _weight: torch.Tensor) -> None:
        self._ended = self._now()

    def _now(self) -> Any:
        if self._events is None:
            return time.perf_counter()
        (event := self._events.Event(enable_timing=True)).record()
        return event
