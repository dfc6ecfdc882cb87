"""Full sharding beside FSDP2, and what it saves: python -m benchmarks.sharding [PART...] [--rounds N]"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.report import Target, print_targets
from benchmarks.runs import BATCH, PERIOD_STEPS, SLOW, WARM_UP_STEPS, Bench, full_rows, in_rounds, print_runs, ratios
from benchmarks.summed_speed import LONG_STEPS, SHORT_STEPS

PARTS = ("equal", "unequal", "memory")
FEW_STEPS = WARM_UP_STEPS + 2
HALF = str(BATCH // 2)
FSDP_SETTINGS = {
    "one micro-batch": ("--fsdp", "sharded", "--microbatch-size", HALF),
    "micro-batches of 4": ("--fsdp", "sharded", "--microbatch-size", "4"),
    "micro-batches of 4, whole within a step": ("--fsdp", "whole", "--microbatch-size", "4"),
}
# Half of it is the token table and the head, which are the largest units that a worker ever has whole.
LARGE_MODEL = {"vocab_size": 32000, "hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 8}
WORKERS = 4
# FSDP2 keeps its state once, too.
ONCE = {"recovery": "checkpoint"}


def fsdp(bench, speeds, settings, **job):
    return bench.peer(speeds, "--split", HALF, HALF, *FSDP_SETTINGS[settings], **job)


def on_equal_cores(bench, rounds):
    """Returns FSDP2's fastest settings too. Memory is compared with that of the same run."""
    makers = {f"FSDP2, {name}": partial(fsdp, bench, [1, 1], name) for name in FSDP_SETTINGS}
    runs = in_rounds({"UniOrch": partial(bench.uniorch, [1, 1], sharding="full", **ONCE), **makers}, rounds)
    print_runs(runs)
    best = max(FSDP_SETTINGS, key=lambda name: sum(run.tokens_per_second for run in runs[f"FSDP2, {name}"]))
    ours, theirs = runs["UniOrch"], runs[f"FSDP2, {best}"]
    memory = [one.worst_peak_bytes / other.worst_peak_bytes for one, other in zip(ours, theirs, strict=True)]
    return best, [
        Target.of_rounds("equal: against the fastest FSDP2", ratios(ours, theirs), at_least=1),
        Target.of_rounds("equal: worker's peak memory against it", memory, at_most=1.1),
    ]


def on_unequal_cores(bench, rounds, settings):
    """A core alone shards nothing, and so runs at its best."""
    makers = {
        "UniOrch, full-speed + throttled": partial(bench.uniorch, [1, SLOW], sharding="full", steps=LONG_STEPS, **ONCE),
        f"FSDP2, {settings}, full-speed + throttled": partial(fsdp, bench, [1, SLOW], settings, steps=FEW_STEPS),
        "UniOrch, full-speed core alone": partial(bench.uniorch, [1]),
        "UniOrch, throttled core alone": partial(bench.uniorch, [SLOW], steps=FEW_STEPS),
    }
    runs = in_rounds(makers, rounds)
    print_runs(runs)
    ours, theirs, *alone = runs.values()
    return [
        Target.of_rounds("unequal: against FSDP2", ratios(ours, theirs), at_least=1.7),
        Target.of_rounds("unequal: of the summed solo speeds", ratios(ours, *alone), at_least=85, unit="%"),
    ]


def saved_memory(folder):
    """Peak resident memory from a worker's start to its checkpoint, with one sample for each."""
    bench = Bench(folder, 3, lambda vocabulary: full_rows(vocabulary)[: PERIOD_STEPS * WORKERS], **LARGE_MODEL)
    print(f"\nA Llama of {bench.parameters / 1e6:.0f}M parameters on {WORKERS} workers, in fp32 with AdamW.")
    peaks = {}
    print("\n| sharding | Each worker's peak, MiB |\n|---|---|")
    for sharding in ("optimizer", "full"):
        run = bench.uniorch([1] * WORKERS, sharding=sharding, layout={"dp": WORKERS}, precision="fp32", **ONCE)
        peaks[sharding] = [run.peak_bytes[pid] for pid in run.pids]
        print(f"| {sharding} | {', '.join(str(each >> 20) for each in peaks[sharding])} |", flush=True)
    least = min(before - after for before, after in zip(*peaks.values(), strict=True))
    share = 100 * least / (8 * bench.parameters)
    return [Target("four workers: least saving, of the weights and gradients", share, at_least=50, unit="%")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; without any, all")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    parts, targets, settings = options.parts or PARTS, [], next(iter(FSDP_SETTINGS))
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), SHORT_STEPS)
        print(f"A Llama of {bench.parameters / 1e6:.1f}M parameters. A throttled core is emulated.")
        if "equal" in parts:
            settings, targets = on_equal_cores(bench, options.rounds)
        if "unequal" in parts:
            targets += on_unequal_cores(bench, options.rounds, settings)
        if "memory" in parts:
            targets += saved_memory(Path(folder))
    print_targets(targets)


if __name__ == "__main__":
    main()
