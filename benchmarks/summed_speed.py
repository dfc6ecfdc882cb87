"""How close two cores come to the sum of their speeds alone: unequal ones, equal ones, and after one is slowed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from benchmarks.report import Target
from benchmarks.runs import PERIOD_STEPS, SLOW, WARM_UP_STEPS, Bench, Run, in_rounds, print_runs, rate, ratios
from uniorch.hal.throttle import CgroupQuota

FAST, THROTTLED = "UniOrch, full-speed core alone", "UniOrch, throttled core alone"
UNEQUAL, EQUAL = "UniOrch, full-speed + throttled", "UniOrch, two full-speed cores"
SHORT_STEPS, LONG_STEPS = WARM_UP_STEPS + PERIOD_STEPS, WARM_UP_STEPS + 2 * PERIOD_STEPS
STEPS_TO_ADAPT = 10


def summed_speed(
    bench: Bench, peers: dict[str, Callable[[], Run]], rounds: int
) -> tuple[dict[str, list[Run]], list[Target]]:
    """The run on equal cores goes on with one of them under a quota, which needs the right to set one."""
    slowed: list[Run] = []

    def equal_then_slowed() -> Run:
        quotas = []

        def slow_down(run: Run) -> None:
            if len(run.rows) >= LONG_STEPS and not quotas:
                quotas.append(CgroupQuota(run.pids[1], SLOW))

        try:
            run = bench.uniorch([1, 1], slow_down, steps=LONG_STEPS + STEPS_TO_ADAPT + PERIOD_STEPS)
        finally:
            for quota in quotas:
                quota.release()
        slowed.append(replace(run, rows=run.rows[-PERIOD_STEPS - WARM_UP_STEPS :]))
        return replace(run, rows=run.rows[:LONG_STEPS])

    makers = {
        UNEQUAL: lambda: bench.uniorch([1, SLOW], steps=LONG_STEPS),
        THROTTLED: lambda: bench.uniorch([SLOW], steps=SHORT_STEPS),
        FAST: lambda: bench.uniorch([1], steps=SHORT_STEPS),
        EQUAL: equal_then_slowed,
    }
    runs = in_rounds(makers | peers, rounds)
    print_runs(runs | {"UniOrch, ten steps after one of two is slowed": slowed})
    fast, slow = runs[FAST], runs[THROTTLED]
    cases = {
        "unequal": (runs[UNEQUAL], fast, slow),
        "equal": (runs[EQUAL], fast, fast),
        "slowed from outside": (slowed, fast, slow),
    }
    targets = []
    for name, (together, *alone) in cases.items():
        of_sum = ratios(together, *alone)
        busy = [_busy_share(run.rows[WARM_UP_STEPS:], each) for run, *each in zip(together, *alone, strict=True)]
        targets.append(Target.of_rounds(f"{name}: of the summed solo speeds", of_sum, at_least=92, unit="%"))
        targets.append(Target.of_rounds(f"{name}: of the time, computing", busy, unit="%"))
    errors = [_first_error(run) for name in makers for run in runs[name]]
    return runs, [*targets, Target.of_rounds("error of the first predicted step time", errors, at_most=25, unit="%")]


def _busy_share(rows: Sequence[dict], alone: Sequence[Run]) -> float:
    """Each core counts by its speed. Unlike solo runs, this does not drift with the machine, but neither does it show
    how much the cores slow each other."""
    seconds = sum(row["step_seconds"] for row in rows)
    shares = [1 - sum(row["waiting_seconds"][rank] for row in rows) / seconds for rank in range(len(alone))]
    return float(np.average(shares, weights=[run.tokens_per_second for run in alone]))


def _first_error(run: Run) -> float:
    """What was predicted before any step had run, against the time that such a batch takes once the job is warm."""
    warm = run.rows[PERIOD_STEPS::PERIOD_STEPS]
    return abs(run.rows[0]["predicted_step_seconds"] * rate(warm) / run.rows[0]["input_tokens"] - 1)
