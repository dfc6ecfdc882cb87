"""The one loss scale that all ranks of a job share."""

from __future__ import annotations

from dataclasses import dataclass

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
