"""The rows that no replica has taken yet, and the results on their way to rank 0. Both lie in the attempt's store.

A replica takes a row whenever it has room. Towards the end, it takes one only if it would be done with it about when
all others are, so that a slow replica does not keep the fast ones waiting.
"""

from __future__ import annotations

import json
import time
from typing import Any

import torch.distributed as dist

from uniorch.core.balancing.median_filter import MedianFilter
from uniorch.core.plan import Plan
from uniorch.tccl.errors import TcclError
from uniorch.train.parallel.interruption import advance

POLL_SECONDS = 0.02
# A stop moves the next row beyond any end.
_STOP = 1 << 40
# The store counts in whole numbers.
_UNITS = 1 << 24
# A replica is done with its longest answer, which is taken to be so many times the mean.
_LONGEST_ANSWER = 1.5


class Board:
    """The store, as all ranks and rank 0's other thread use it."""

    def __init__(self, store: dist.Store) -> None:
        self._store = store

    def add(self, counter: str, amount: int = 0) -> int:
        return self._ask(self._store.add, counter, amount)

    def put(self, key: str, value: Any) -> None:
        self._ask(self._store.set, key, json.dumps(value))

    def take(self, key: str) -> Any:
        """None if it is not there yet."""
        if not self._ask(self._store.check, [key]):
            return None
        value = json.loads(self._ask(self._store.get, key))
        self._ask(self._store.delete_key, key)
        return value

    def stop(self) -> None:
        self.add("next", _STOP)

    def wait_for(self, counter: str) -> None:
        while not self.add(counter):
            advance()
            time.sleep(POLL_SECONDS)

    def _ask(self, call: Any, *arguments: Any) -> Any:
        try:
            return call(*arguments)
        except RuntimeError as error:
            raise TcclError(f"lost rank 0's store: {str(error).splitlines()[0]}", [0]) from None


class Backlog:
    """One leader's view of the ``rows`` that are to do. A typical one has ``read_tokens``, and gets ``new_tokens``.

    Work is counted in typical rows, and speed in those a second: the plan's, corrected by what the passes take.
    """

    def __init__(
        self, board: Board, rows: range, plan: Plan, replica: int, read_tokens: float, new_tokens: float
    ) -> None:
        self._board, self._rows, self._replica = board, rows, plan.replicas[replica]
        self._read_tokens, self.new_tokens = read_tokens, new_tokens
        assert self._replica.forward_only is not None
        self._predicted = self._replica.forward_only
        latencies = [sum(stage.forward_seconds for stage in each.stages) for each in plan.replicas]
        self._is_quickest = latencies.index(min(latencies)) == replica
        self._lag_seconds = self._predicted.pass_seconds * (1 - min(latencies) / max(latencies[replica], 1e-12))
        self._slowdown = MedianFilter(1.0)
        self._told = {"work": 0, "speed": 0}
        self._all = {"work": 0.0, "speed": 0.0}
        self._work = self._next = 0.0
        self.note(0, 0)

    @property
    def is_stopped(self) -> bool:
        return self._next >= _STOP

    def timed(self, seconds: float, read_tokens: int, new_tokens: int) -> None:
        """Of a pass."""
        self._slowdown.add(seconds / max(1e-12, self._predicted.seconds(read_tokens, new_tokens, 1)))

    def note(self, read_tokens: float, new_tokens: float) -> None:
        """Tells the others how many tokens this replica has yet to read and make. Learns of theirs and of a stop."""
        self._work = self._seconds(read_tokens, new_tokens) / self._row_seconds
        self._tell("work", self._work)
        self._tell("speed", self._speed)
        self._next = self._board.add("next")

    def take(self) -> int | None:
        """None if this replica should have no further row now."""
        if (left := len(self._rows) - self._next) <= 0:
            return None
        lag_seconds = _LONGEST_ANSWER * self.new_tokens * self._lag_seconds * self._slowdown.value
        own_seconds = (self._work + 0.5) / self._speed + lag_seconds
        is_late = own_seconds > (self._all["work"] + left) / max(self._all["speed"], self._speed)
        is_alone = self._all["speed"] <= self._speed * (1 + 1e-3)
        if is_late and not is_alone and (self._work or not self._is_quickest):
            return None
        self._next = self._board.add("next", 1)
        if self._next > len(self._rows):
            return None
        self._work += 1
        self._tell("work", self._work)
        return self._rows[int(self._next) - 1]

    def leave(self) -> None:
        """This replica takes no more rows, and has put all its results on the board."""
        self._tell("work", 0)
        self._tell("speed", 0)
        self._board.add("left", 1)

    @property
    def _row_seconds(self) -> float:
        return max(1e-12, self._seconds(self._read_tokens, self.new_tokens))

    @property
    def _speed(self) -> float:
        return 1 / (self._row_seconds * self._slowdown.value)

    def _seconds(self, read_tokens: float, new_tokens: float) -> float:
        passes = max(new_tokens / self._replica.microbatch_size, read_tokens / self._replica.microbatch_tokens)
        return self._predicted.seconds(read_tokens, new_tokens, passes)

    def _tell(self, counter: str, value: float) -> None:
        units = round(min(value, 1e6) * _UNITS)
        self._all[counter] = self._board.add(counter, units - self._told[counter]) / _UNITS
        self._told[counter] = units
