"""Limits of rate and size."""

from __future__ import annotations

import time
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from uniorch.core.errors import LimitError
from uniorch.core.formats.schema import AnyCase, Real, Whole
from uniorch.gateway.filter import Call, Filter, FilterOptions, Outcome


class Bucket:
    """A token bucket. Allows ``burst`` at once, and refills at ``per_second``."""

    def __init__(self, per_second: float, burst: float) -> None:
        self._per_second, self._burst = per_second, burst
        self._left, self._filled_at = burst, time.monotonic()

    def take(self) -> bool:
        now = time.monotonic()
        self._left = min(self._burst, self._left + (now - self._filled_at) * self._per_second)
        self._filled_at = now
        if self._left < 1:
            return False
        self._left -= 1
        return True


class RateOptions(FilterOptions):
    per: Annotated[Literal["user", "team"], AnyCase] = "user"
    calls_per_second: Annotated[Real, Field(gt=0)] = 500
    # Four seconds' worth, unless given.
    burst: Annotated[Whole, Field(ge=1)] | None = None
    open_calls: Annotated[Whole, Field(ge=1)] = 1000


class RateLimit(Filter):
    """The filter that limits calls for each user or team.

    The state folder's own token is not limited, since it can call the services directly.
    """

    name = "rate_limit"
    Options = RateOptions
    default = True

    def __init__(self, options: RateOptions, state_folder: Path) -> None:
        super().__init__(options, state_folder)
        burst = options.burst or max(1, 4 * options.calls_per_second)
        self._buckets: defaultdict[str, Bucket] = defaultdict(lambda: Bucket(options.calls_per_second, burst))
        self._open: defaultdict[str, set[Call]] = defaultdict(set)

    async def check(self, call: Call) -> None:
        if call.caller.role == "service":
            return
        options, who = self.options, getattr(call.caller, self.options.per)
        if len(self._open[who]) >= options.open_calls:
            raise LimitError(f"a {options.per} may have {options.open_calls:,} calls open at once; close some")
        if not self._buckets[who].take():
            raise LimitError(f"a {options.per} may make {options.calls_per_second:g} calls a second; try again shortly")
        self._open[who].add(call)

    def finish(self, call: Call, outcome: Outcome) -> None:
        self._open[getattr(call.caller, self.options.per)].discard(call)


class SizeOptions(FilterOptions):
    # gRPC itself refuses beyond 16 MiB.
    request_kib: Annotated[Whole, Field(ge=1, le=16 << 10)] = 4 << 10


class SizeLimit(Filter):
    name = "size_limit"
    Options = SizeOptions
    default = True

    async def check(self, call: Call) -> None:
        if len(call.request) > self.options.request_kib << 10:
            raise LimitError(
                f"this {call.method} request has {-(-len(call.request) >> 10):,} KiB, "
                f"and the gateway takes at most {self.options.request_kib:,}; send less"
            )
