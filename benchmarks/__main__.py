"""Runs every benchmark in turn, and then lists all targets beside their figures: python -m benchmarks [NAME...]"""

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks.report import HEADER

# Each module, whether it reads other people's measurements, and whether it draws plots.
BENCHMARKS = {
    "chat": (False, False),
    "large_data": (False, False),
    "data_parallel": (False, False),
    "pipeline": (False, False),
    "sharding": (False, False),
    "qlora": (False, False),
    "generate": (False, False),
    "trainer": (False, False),
    "recovery": (False, False),
    "campaign": (False, False),
    "families": (False, False),
    "collectives": (False, False),
    "large_world_start": (False, False),
    "islands": (False, False),
    "large_world_step": (False, False),
    "cost_model": (True, True),
    "live": (False, True),
    "planner": (False, True),
    "policies": (True, True),
    "scheduler": (False, False),
    "long_life": (False, False),
    "gateway": (False, False),
}


def targets_of(command):
    """Passes the output on. Returns the rows of its tables of targets, and whether it ran to its end."""
    rows, listing = [], False
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            listing = line.startswith(HEADER.splitlines()[0]) or (listing and line.startswith("|"))
            if listing and line.strip() not in HEADER.splitlines():
                rows.append(line.strip())
    return rows, process.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}; without any, all")
    parser.add_argument("--data", type=Path, help="the folder that docs/benchmarks.md describes")
    parser.add_argument("--plots", type=Path, help="where to draw")
    options, summary, failed = parser.parse_args(), [], False
    if unknown := set(options.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {min(unknown)}")
    for name in options.names or BENCHMARKS:
        reads, draws = BENCHMARKS[name]
        print(f"\n## {name}\n", flush=True)
        if reads and not options.data:
            summary.append(f"| {name}: not run, since it needs DATA | | | |")
            continue
        arguments = [options.data] if reads else []
        if draws and options.plots:
            arguments += ["--plots", options.plots]
        rows, ended = targets_of([sys.executable, "-u", "-m", f"benchmarks.{name}", *arguments])
        summary += [f"| {name}:{row[1:]}" for row in rows]
        if not ended:
            summary.append(f"| {name}: FAILED | | | |")
            failed = True
    print("\n## All targets\n", HEADER, *summary, sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
