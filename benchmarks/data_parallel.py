"""Uneven data parallelism on full rows, beside DDP split evenly and by hand: python -m benchmarks.data_parallel"""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks.report import Target, print_targets
from benchmarks.runs import SLOW, WARM_UP_STEPS, Bench, ratios
from benchmarks.summed_speed import EQUAL, SHORT_STEPS, UNEQUAL, summed_speed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), SHORT_STEPS)
        print(f"A Llama of {bench.parameters / 1e6:.1f}M parameters. A throttled core is emulated.")
        peers = {
            "DDP, two full-speed cores": lambda: bench.peer([1, 1], "--split", "16", "16"),
            "DDP 24 + 8 by hand, full-speed + throttled": lambda: bench.peer([1, SLOW], "--split", "24", "8"),
            "DDP, full-speed + throttled": lambda: bench.peer(
                [1, SLOW], "--split", "16", "16", steps=WARM_UP_STEPS + 2
            ),
        }
        runs, targets = summed_speed(bench, peers, options.rounds)
    unequal, equal = runs[UNEQUAL], runs[EQUAL]
    ddp_equal, ddp_by_hand, ddp_even = (runs[name] for name in peers)
    pairs = list(zip(equal, ddp_equal, strict=True))
    memory = [ours.worst_peak_bytes / theirs.worst_peak_bytes for ours, theirs in pairs]
    later = statistics.median(ours.first_step_seconds - theirs.first_step_seconds for ours, theirs in pairs)
    print_targets(
        [
            *targets,
            Target.of_rounds("unequal: against DDP", ratios(unequal, ddp_even), at_least=1.8),
            Target.of_rounds("unequal: against DDP split by hand", ratios(unequal, ddp_by_hand), at_least=1),
            Target.of_rounds("equal: against DDP", ratios(equal, ddp_equal), at_least=1),
            Target.of_rounds("worker's peak memory against DDP", memory, at_most=1.1),
            Target.of_rounds("services, of one core", (run.services_share for run in unequal), at_most=3, unit="%"),
            Target("first step, later than torchrun's", later, at_most=5, unit=" s"),
        ]
    )


if __name__ == "__main__":
    main()
