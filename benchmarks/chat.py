"""Rows shaped like chats, with no layout given, beside TRL's SFTTrainer: python -m benchmarks.chat"""

import argparse
import random
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.report import Target, print_targets
from benchmarks.runs import PERIOD_STEPS, WARM_UP_STEPS, Bench, in_rounds, print_runs, ratios
from benchmarks.summed_speed import EQUAL, FAST, SHORT_STEPS, summed_speed

BATCH, LONGEST = 16, 1024
MODEL = {"num_hidden_layers": 8, "intermediate_size": 688, "vocab_size": 8192, "tie_word_embeddings": True}
LARGE_VOCABULARY = 150_000
# TRL's processes, threads in each, and options. Its best on one core and its best on two are the peers.
ONE_CORE = {
    "one row at a time": (1, 1, ()),
    "two padded rows": (1, 1, ("--rows=2",)),
    "two rows, padding_free": (1, 1, ("--rows=2", "--padding-free")),
}
TWO_CORES = {
    "DDP, one row at a time": (2, 1, ()),
    "two threads, one row at a time": (1, 2, ()),
    "two threads, two rows, padding_free": (1, 2, ("--rows=2", "--padding-free")),
}


def chat_rows(vocabulary):
    """Lengths are log-normal, and about half of each row is its prompt."""
    draw, rows = random.Random(0), []
    for _ in range(PERIOD_STEPS * BATCH):
        length = min(LONGEST, max(16, round(draw.lognormvariate(4.9, 0.8))))
        ids, prompt = draw.choices(range(3, vocabulary), k=length), round(length * draw.uniform(0.3, 0.7))
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def chat_bench(folder, steps, **changes):
    bench = Bench(folder, steps, chat_rows, **MODEL | changes)
    bench.job["sequence_length"] = LONGEST
    return bench


def trl(bench, processes, threads, options, **job):
    return bench.peer([1] * processes, *options, script="peer_trl.py", threads=threads, **job)


def best_of_trl(bench, settings):
    makers = {f"TRL, {name}": partial(trl, bench, *each) for name, each in settings.items()}
    trials = in_rounds({name: partial(make, steps=WARM_UP_STEPS + 2) for name, make in makers.items()}, 1)
    print_runs(trials)
    name = max(trials, key=lambda name: trials[name][0].tokens_per_second)
    return {name: makers[name]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = chat_bench(Path(folder), SHORT_STEPS)
        print(f"A Llama of {bench.parameters / 1e6:.1f}M parameters, in fp32. A throttled core is emulated.")
        peers = best_of_trl(bench, ONE_CORE) | best_of_trl(bench, TWO_CORES)
        runs, targets = summed_speed(bench, peers, options.rounds)
        wide = chat_bench(Path(folder), 2, vocab_size=LARGE_VOCABULARY)
        ours, theirs = wide.uniorch([1]).worst_peak_bytes, trl(wide, 1, 1, ()).worst_peak_bytes
    print(f"\nPeak memory with {LARGE_VOCABULARY:,} tokens: UniOrch {ours >> 20} MiB, TRL {theirs >> 20} MiB.")
    trl_one, trl_two = (runs[name] for name in peers)
    print_targets(
        [
            *targets,
            Target.of_rounds("one core, against TRL", ratios(runs[FAST], trl_one), at_least=1.25),
            Target.of_rounds("two cores, against TRL", ratios(runs[EQUAL], trl_two), at_least=1.6),
            Target("peak memory with a large vocabulary, against TRL", ours / theirs, at_most=1),
        ]
    )


if __name__ == "__main__":
    main()
