"""The one loss scale that all ranks of a job share, and the overflows that lower it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

INITIAL_FP16_SCALE = 2.0**16
MAX_FP16_SCALE = 2.0**24
GROWTH_STEPS = 2000


@dataclass
class LossScale:
    """Keeps fp16 gradients from vanishing. Every rank sees the same gradient norm, so all change it together."""

    dynamic: bool
    value: float = 1.0
    good_steps: int = 0

    @classmethod
    def initial(cls, *, dynamic: bool) -> LossScale:
        return cls(dynamic, INITIAL_FP16_SCALE if dynamic else 1.0)

    def restore(self, value: float, good_steps: int) -> None:
        """A run that had no fp16 stage until now has no scale to go on with."""
        if self.dynamic and value > 1:
            self.value = value
        self.good_steps = good_steps

    def lower(self) -> bool:
        """After an overflow. False if the scale cannot be the cause."""
        if not self.dynamic or self.value <= 1:
            return False
        self.value, self.good_steps = max(1.0, self.value / 4), 0
        return True

    def count_good_step(self) -> None:
        self.good_steps += 1
        if self.dynamic and self.good_steps % GROWTH_STEPS == 0:
            self.value = min(MAX_FP16_SCALE, self.value * 2)


class OverflowWatch:
    """Finds a step's overflows on a chip that saturates, where no gradient ever becomes infinite.

    The forward pass of attention does not count. Its masked scores overflow on every chip, and do no harm.
    """

    def __init__(self, take_flag: Callable[[], torch.Tensor | None], device: torch.device, *, needed: bool) -> None:
        self._take_flag = take_flag
        self._saturates = needed and take_flag() is not None
        self._found = torch.zeros((), device=device)
        self._attention_depth = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around the passes. Whatever overflowed before them is forgotten."""
        if not self._saturates:
            yield
            return
        self._take_flag()
        self._found.zero_()
        with register_module_forward_pre_hook(self._enter), register_module_forward_hook(self._leave, always_call=True):
            yield

    def overflowed(self) -> torch.Tensor:
        """Above 0 if anything has since the passes began. It stays on the device, for the step's one read."""
        if self._saturates and (flag := self._take_flag()) is not None:
            self._found += flag.float()
        return self._found

    def _enter(self, module: torch.nn.Module, *_: object) -> None:
        if _is_attention(module):
            if not self._attention_depth:
                self.overflowed()
            self._attention_depth += 1

    def _leave(self, module: torch.nn.Module, *_: object) -> None:
        if _is_attention(module):
            self._attention_depth -= 1
            self._take_flag()


def _is_attention(module: torch.nn.Module) -> bool:
    return type(module).__name__.endswith(("Attention", "Attn"))
