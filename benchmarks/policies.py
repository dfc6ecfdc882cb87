"""The scheduling policies on Gavel's traces, and the time that one decision takes on a large fleet.

python -m benchmarks.policies DATA_FOLDER [--plots DIR]     DATA_FOLDER holds gavel/, or is that folder
"""

from __future__ import annotations

import argparse
import csv
import random
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path

from benchmarks.report import Target, print_targets
from uniorch.builtin.policies import uniorch_policies
from uniorch.core.scheduling import Demand, Pool, Quota, Snapshot
from uniorch.hhem.decide import decide
from uniorch.hhem.simulation.engine import simulate
from uniorch.hhem.simulation.metrics import Metrics, measure
from uniorch.hhem.simulation.scenario import Assumptions, Scenario, build_scenario
from uniorch.hhem.simulation.throughputs import read_throughputs
from uniorch.hhem.simulation.trace import read_trace

POLICIES = {policy.name: policy for policy in uniorch_policies()}
GPUS = {"v100": 12, "p100": 12, "k80": 12}
TRACES = ("physical", "poisson")
GAVELS_NAMES = {"fifo": "fifo_perf", "gavel": "max_min_fairness_perf"}
SETTINGS = {
    "Free restarts": Assumptions(),
    "30 s restarts": Assumptions(restart_seconds=30),
    "Mixed, elastic, 30 s": Assumptions(restart_seconds=30, mixed=True, elastic=True),
}
HIDDEN = Assumptions(hide_sizes=True)
FURTHER = {
    "hhem, sizes hidden": ("hhem", HIDDEN),
    "hhem, in Gavel's rounds": ("hhem", Assumptions(rounds=True)),
    "fifo, without rounds": ("fifo", Assumptions(rounds=False)),
    "gavel, without rounds": ("gavel", Assumptions(rounds=False)),
}
HOURS_WANTED = {("physical", False): 3.3, ("poisson", False): 24.2, ("physical", True): 3.7, ("poisson", True): 24.5}
CHIP_SPEEDS = {"a100": 1.0, "910b": 0.9, "v100": 0.4, "z100": 0.3}

Case = tuple[str, str, Assumptions]
throughputs = cache(read_throughputs)


def scenario(folder: Path, trace: str, assumptions: Assumptions) -> Scenario:
    speeds = throughputs(folder / "throughputs.json")
    return build_scenario(read_trace(folder / f"{trace}.trace"), speeds, GPUS, assumptions)


def run_case(folder: Path, case: Case) -> Metrics:
    played = scenario(folder, *case[1:])
    metrics = measure(played, simulate(POLICIES[case[0]], played))
    assert metrics.jobs_finished == metrics.jobs_total, case
    return metrics


def print_table(headers: list[str], rows: list[list[str]]) -> None:
    print()
    for row in (headers, ["---"] * len(headers), *rows):
        print(f"| {' | '.join(row)} |")


def compare_with_gavel(folder: Path, results: dict[Case, Metrics]) -> list[Target]:
    with (folder / "reference_results.csv").open() as file:
        references = [
            row for row in csv.DictReader(file) if (row["solver"], row["recompute_seconds"]) == ("ECOS", "1920")
        ]
    rows, targets = [], []
    for name, theirs in GAVELS_NAMES.items():
        for trace in TRACES:
            (row,) = (row for row in references if (row["trace"], row["policy"]) == (f"{trace}.trace", theirs))
            ours = results[name, trace, Assumptions()]
            errors = [
                getattr(ours, f) / float(row[f]) - 1 for f in ("mean_jct_seconds", "makespan_seconds", "utilization")
            ]
            rows.append([name, trace, f"{float(row['mean_jct_seconds']) / 3600:.2f}", *(f"{e:+.1%}" for e in errors)])
            worst = 100 * max(map(abs, errors))
            targets.append(Target(f"{name} on {trace}: distance from Gavel's own", worst, at_most=5, unit="%"))
    print_table(["Policy", "Trace", "Gavel's mean JCT (h)", "Ours: mean JCT", "makespan", "utilisation"], rows)
    return targets


def large_snapshot(*, shared: bool) -> Snapshot:
    """2,000 waiting jobs, half of them elastic, on 4,096 idle devices. ``shared`` adds teams and scripts."""
    draw = random.Random(0)
    capacity = {Pool(f"{chip}-{node}", chip): 8 for chip in CHIP_SPEEDS for node in range(128)}
    jobs = []
    for index in range(2000):
        count = draw.choice([1, 1, 2, 4, 8, 16])
        speeds = {chip: {1: speed * draw.uniform(0.6, 1.4)} for chip, speed in CHIP_SPEEDS.items()}
        job = Demand(f"job-{index}", index, speeds, count, count, count, restart_seconds=10, forkable=True)
        job = replace(job, remaining_steps=10 ** draw.uniform(3, 6))
        if index % 2:
            job = replace(job, min_devices=1, max_devices=4096, mixed=True)
        elif shared:
            job = replace(job, preemptible=False, balanced=False, remaining_steps=None)
        jobs.append(replace(job, team=f"team-{draw.randrange(8)}", priority=draw.randrange(3)) if shared else job)
    quotas = {(f"team-{team}", chip): Quota(96, 256) for team in range(8) for chip in CHIP_SPEEDS if shared}
    return Snapshot(2000.0, capacity, tuple(jobs), quotas)


def time_decisions() -> list[Target]:
    snapshots = [large_snapshot(shared=False), large_snapshot(shared=True)]
    seconds = {}
    for name, policy in POLICIES.items():
        decide(policy, replace(snapshots[0], jobs=snapshots[0].jobs[:2]))  # Loads what the policy imports.
        for index, snapshot in enumerate(snapshots):
            start = time.perf_counter()
            decide(policy, snapshot)
            seconds[name, index] = time.perf_counter() - start
    rows = [[name, f"{seconds[name, 0]:.2f}", f"{seconds[name, 1]:.2f}"] for name in POLICIES]
    print_table(["Policy", "One decision (s)", "With 8 teams, 3 priorities and scripts (s)"], rows)
    slowest = max(seconds["hhem", 0], seconds["hhem", 1])
    return [Target("hhem: 2,000 waiting jobs on 4,096 devices", slowest, at_most=1, unit=" s")]


def plot(folder: Path, plots: Path) -> None:
    from uniorch.cli.simulate.plot import plot_timelines

    played = scenario(folder, "physical", Assumptions())
    plots.mkdir(parents=True, exist_ok=True)
    plot_timelines(
        played, {name: simulate(POLICIES[name], played) for name in ("hhem", "gavel")}, plots / "policies.png"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--plots", type=Path)
    arguments = parser.parse_args()
    folder = arguments.data / "gavel" if (arguments.data / "gavel").is_dir() else arguments.data
    if not (folder / "throughputs.json").is_file():
        parser.error(f"{folder} has no throughputs.json")
    targets = time_decisions()

    runs = [(name, assumed) for assumed in SETTINGS.values() for name in POLICIES] + list(FURTHER.values())
    cases = [(name, trace, assumed) for trace in reversed(TRACES) for name, assumed in runs]
    with ProcessPoolExecutor() as pool:
        results = dict(zip(cases, pool.map(run_case, [folder] * len(cases), cases), strict=True))

    def hours(name: str, assumed: Assumptions, figure: str = "mean_jct_seconds") -> str:
        return " / ".join(f"{getattr(results[name, trace, assumed], figure) / 3600:.2f}" for trace in TRACES)

    print(f"\nSimulated hours on {' / '.join(TRACES)}. hadar-e forks jobs, which changes their results.")
    print_table(
        ["Policy", *(f"Mean JCT: {label}" for label in SETTINGS), "Makespan: free restarts"],
        [
            [name, *(hours(name, each) for each in SETTINGS.values()), hours(name, Assumptions(), "makespan_seconds")]
            for name in POLICIES
        ],
    )
    print_table(["Free restarts", "Mean JCT"], [[label, hours(*run)] for label, run in FURTHER.items()])
    targets += compare_with_gavel(folder, results)
    for (trace, hidden), wanted in HOURS_WANTED.items():
        figure = results["hhem", trace, Assumptions(hide_sizes=hidden)].mean_jct_seconds / 3600
        targets.append(
            Target(f"hhem on {trace}{', sizes hidden' * hidden}: mean JCT", figure, at_most=wanted, unit=" h")
        )
    print_targets(targets)
    if arguments.plots:
        plot(folder, arguments.plots)


if __name__ == "__main__":
    main()
