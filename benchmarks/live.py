"""The loop that closes while a job runs: python -m benchmarks.live [--plots FOLDER]

It reports the error of the predicted step time on unequal cores, and how the split follows when one of two equal
cores is slowed to a third from outside, and when that ends.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks import plots
from benchmarks.report import Target, print_targets
from benchmarks.runs import SLOW, Bench
from uniorch.hal.throttle import CgroupQuota

SLOWED_AFTER, RELEASED_AFTER, STEPS = 6, 18, 30


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plots", type=Path)
    options, quotas = parser.parse_args(), []

    def disturb(run):
        if SLOWED_AFTER <= len(run.rows) < RELEASED_AFTER and not quotas:
            quotas.append(CgroupQuota(run.pids[1], SLOW))  # Needs the right to set one.
        elif len(run.rows) >= RELEASED_AFTER and quotas:
            quotas.pop().release()

    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), STEPS)
        unequal = bench.uniorch([1, SLOW], steps=STEPS).rows
        disturbed = bench.uniorch([1, 1], disturb).rows

    later = unequal[10:]
    typical = statistics.median(row["step_seconds"] for row in later)
    static_error = abs(unequal[0]["predicted_step_seconds"] / typical - 1)
    live_error = abs(statistics.median(row["predicted_step_seconds"] for row in later) / typical - 1)
    each_error = statistics.mean(abs(row["predicted_step_seconds"] / row["step_seconds"] - 1) for row in later)
    scatter = statistics.mean(abs(typical / row["step_seconds"] - 1) for row in later)
    print(f"Error of the typical step: static {static_error:.1%}, after ten steps {live_error:.1%}.")
    print(f"Step by step: {each_error:.1%}, where steps scatter by {scatter:.1%} around their own median.")
    print(f"Samples on the slowed core, by step: {[row['samples'][1] for row in disturbed]}")
    drift = max(abs(a["loss"] / b["loss"] - 1) for a, b in zip(disturbed, unequal, strict=True))
    print_targets(
        [
            Target("prediction error after ten steps, step by step", 100 * each_error, at_most=5, unit="%"),
            Target("change in the loss", 1e6 * drift, at_most=100, unit=" ppm"),
        ]
    )
    figure, axes = plots.panels(2)
    for each, rows, title in zip(
        axes, (unequal, disturbed), ("Full-speed + throttled core", "One core slowed in mid-run"), strict=True
    ):
        for key, style, label in (("step_seconds", "o", "measured"), ("predicted_step_seconds", "-", "predicted")):
            each.plot([row["step"] for row in rows], [row[key] for row in rows], style, markersize=4, label=label)
        each.set(title=title, xlabel="step", ylabel="seconds (emulated chips)", ylim=0)
        each.legend(frameon=False)
    axes[1].axvspan(SLOWED_AFTER + 0.5, RELEASED_AFTER + 0.5, color="#eeeeee", zorder=0)
    plots.save(figure, options.plots, "live.png")


if __name__ == "__main__":
    main()
