"""Times every operator of one pass, so that the cost model can learn which class of them it misjudges."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from uniorch.core.worker_protocol import OPERATOR_CLASSES
from uniorch.train.private_api import DispatchMode

# Not the first step, in which libraries still set themselves up.
FIRST_STEP, EVERY_STEPS = 2, 500
_PRODUCTS = frozenset({"mm", "addmm", "linear", "matmul", "_grouped_mm"})


def is_timed(steps_done: int) -> bool:
    return (steps_done + 1) % EVERY_STEPS == FIRST_STEP


class OperatorClock(DispatchMode):
    def __init__(self, synchronize: Callable[[], None]) -> None:
        super().__init__()
        self._synchronize = synchronize
        self._seconds = dict.fromkeys(OPERATOR_CLASSES, 0.0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start = time.perf_counter()
        result = func(*args, **(kwargs or {}))
        self._synchronize()
        if func.namespace == "aten":
            self._seconds[_class_of(func.overloadpacket.__name__)] += time.perf_counter() - start
        return result

    @property
    def shares(self) -> list[float]:
        total = sum(self._seconds.values())
        return [seconds / total if total else 0.0 for seconds in self._seconds.values()]


def _class_of(name: str) -> str:
    if name in _PRODUCTS:
        return "matmul"
    return "attention" if "attention" in name or "bmm" in name or name.startswith("_softmax") else "elementwise"
