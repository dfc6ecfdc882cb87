"""Injects mixed faults into jobs of several layouts, all at once, and compares each with an undisturbed run.

python -m benchmarks.campaign [--faults N] [--seed N] [--layouts NAME...] [--kinds NAME...]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.campaign.faults import MIX
from benchmarks.campaign.trial import KINDS, LAYOUTS, REPORT, Result
from benchmarks.report import Target, print_targets

TOLERANCE = 1e-4


def run_trials(folder, layouts, seed, kinds):
    """The layouts take the faults in turn. Returns the report of each trial that left one."""
    trials = []
    for index, layout in enumerate(layouts):
        (folder / layout).mkdir()
        arguments = [folder / layout, layout, f"{seed} {layout}", *kinds[index :: len(layouts)]]
        command = [sys.executable, "-m", "benchmarks.campaign.trial", *arguments]
        trials.append(subprocess.Popen(command, env=os.environ | {"CAMPAIGN_JOBS": str(len(layouts))}))
    for trial in trials:
        trial.wait()
    return [json.loads(path.read_text()) for path in folder.glob(f"*/{REPORT}")]


def print_results(results):
    by_kind = defaultdict(list)
    for result in results:
        by_kind[result.kind].append(result)
    print("\n| Fault | Times | Steps done again | Other workers restarted |\n|---|---|---|---|")
    for kind in filter(by_kind.get, KINDS):
        each = by_kind[kind]
        lost, restarted = sum(r.lost_steps for r in each), sum(r.restarted_survivors for r in each)
        print(f"| {kind.replace('_', ' ')} | {len(each)} | {lost} | {restarted} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=[*LAYOUTS])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, help="these in turn, in place of a random mix")
    parser.add_argument("--folder", type=Path, help="for the logs, which stay")
    options = parser.parse_args()
    folder = options.folder or Path(tempfile.mkdtemp())
    print(f"The logs are in {folder}.", flush=True)
    kinds = options.kinds or random.Random(options.seed).choices([*KINDS], MIX.values(), k=options.faults)
    reports = run_trials(folder, options.layouts, options.seed, kinds)
    results = [Result(**each) for report in reports for each in report["results"]]
    differences = [report["difference"] for report in reports if report["difference"] is not None]
    print_results(results)
    lost = sum(result.lost_steps for result in results if result.copy_lived)
    targets = [
        Target("faults", len(results), at_least=len(kinds), unit=""),
        Target("jobs that failed or stuck", len(options.layouts) - len(differences), at_most=0, unit=""),
        Target("steps lost while a copy lived", lost, at_most=0, unit=""),
        Target("survivors restarted", sum(result.restarted_survivors for result in results), at_most=0, unit=""),
        Target("workers left running", sum(report["workers_left"] for report in reports), at_most=0, unit=""),
        Target("loss, off one device's", 1e6 * max(differences, default=0), at_most=1e6 * TOLERANCE, unit=" ppm"),
    ]
    print_targets(targets)
    return int(not all(target.met for target in targets))


if __name__ == "__main__":
    raise SystemExit(main())
