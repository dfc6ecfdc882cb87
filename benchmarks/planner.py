"""The planner's speed on large fleets, and its plans against brute force: python -m benchmarks.planner"""

import argparse
import json
import math
import os
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks import plots
from benchmarks.fleets import brute_force_seconds, node, random_small_case
from benchmarks.report import Target, print_targets
from benchmarks.runs import UNIORCH
from uniorch.core.errors import InputError
from uniorch.hhem.planning.planner import plan_job

FLEET = Path(__file__).parents[1] / "examples/fleet"
FIVE_TYPES = {"h100": 64, "a100-80gb": 128, "ascend-910b3": 128, "mi250x": 96, "dcu-k100-ai": 96}


def timed_plan(job, cluster):
    """The whole command: its seconds, its peak bytes and its plan."""
    with tempfile.TemporaryFile() as output:
        started = time.monotonic()
        process = subprocess.Popen([UNIORCH, "plan", job, "--cluster", cluster, "--json"], stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.monotonic() - started, status
        output.seek(0)
        return seconds, usage.ru_maxrss << 10, json.load(output)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--plots", type=Path)
    options = parser.parse_args()
    print(
        "| Model | Chips | Seconds | Peak MiB | Chips used | Over one type | Over even |\n|---|---|---|---|---|---|---|"
    )
    costs = {768: [], 4096: []}
    with tempfile.NamedTemporaryFile("w", suffix=".json") as five:
        json.dump({"nodes": [node(chip, chip, 8, count, 1600) for chip, count in FIVE_TYPES.items()]}, five)
        five.flush()
        for chips, cluster in ((768, FLEET / "cluster.yaml"), (4096, five.name)):
            for model in ("glm-130b", "bloom-176b"):
                seconds, peak, plan = timed_plan(FLEET / f"{model}.yaml", cluster)
                costs[chips].append((seconds, peak))
                gains = (
                    plan[key] and plan[key]["step_seconds"] / plan["step_seconds"]
                    for key in ("best_single_type", "even_split")
                )
                shown = " | ".join(f"{gain:.2f}x" if gain else "none fits" for gain in gains)
                print(f"| {model} | {chips} | {seconds:.1f} | {peak >> 20} | {len(plan['devices'])} | {shown} |")

    gaps, losses, seed = [], 0, 0
    while len(gaps) < options.cases:
        cost, seed = random_small_case(seed), seed + 1
        try:
            plan = plan_job(cost)
        except InputError:
            gaps += [math.inf] if brute_force_seconds(cost) < math.inf else []
            continue
        gaps.append(100 * (plan.step_seconds / brute_force_seconds(cost, plan.step_seconds) - 1))
        losses += any(
            each and each.step_seconds < plan.step_seconds for each in (plan.best_single_type, plan.even_split)
        )
    print(f"\nOf {len(gaps)} small cases, {sum(gap < 1e-6 for gap in gaps)} match brute force exactly.")
    print_targets(
        [
            Target("three types x 256", max(seconds for seconds, _ in costs[768]), at_most=5, unit=" s"),
            Target("five types, 4,096 chips", max(seconds for seconds, _ in costs[4096]), at_most=30, unit=" s"),
            Target("five types, memory", max(peak for _, peak in costs[4096]) / 1e9, at_most=1, unit=" GB"),
            Target("worst gap to brute force", max(gaps), at_most=2, unit="%"),
            Target("plans slower than one type or the even split", losses, at_most=0, unit=""),
        ]
    )
    figure, [axes] = plots.panels(1)
    axes.plot(sorted(gaps), ".")
    axes.set(title="Plans against brute force", xlabel="random small cases, sorted", ylabel="% slower (predicted)")
    plots.save(figure, options.plots, "brute-force.png")


if __name__ == "__main__":
    main()
