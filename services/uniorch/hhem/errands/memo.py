"""The results of errands, kept so that the jobs of a sweep share them."""

from __future__ import annotations

import math
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from uniorch.rpc.tasks import Lanes

MAX_ENTRIES = 20_000

T = TypeVar("T")


class Memo(Generic[T]):
    """Each value holds for ``seconds``. Of those who ask for one key at once, only the first makes it."""

    def __init__(self, seconds: float = math.inf) -> None:
        self._seconds, self._turns = seconds, Lanes(1)
        self._values: dict[Hashable, tuple[float, T]] = {}

    def peek(self, key: Hashable) -> T | None:
        found = self._values.get(key)
        return found[1] if found and time.monotonic() - found[0] < self._seconds else None

    def put(self, key: Hashable, value: T) -> T:
        if len(self._values) >= MAX_ENTRIES:
            self._values.clear()
        self._values[key] = time.monotonic(), value
        return value

    def forget(self, key: Hashable) -> None:
        self._values.pop(key, None)

    async def get(self, key: Hashable, make: Callable[[], Awaitable[T]]) -> T:
        if (value := self.peek(key)) is None:
            async with self._turns[key]:
                if (value := self.peek(key)) is None:
                    value = self.put(key, await make())
        return value
