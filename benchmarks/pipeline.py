"""Uneven pipelines beside torch's 1F1B on Gloo, cut evenly and by hand: python -m benchmarks.pipeline"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.report import Target, print_targets
from benchmarks.runs import BATCH, SLOW, Bench, in_rounds, print_runs, ratios

MICROBATCHES = 16
BARE = """
import os, torch, transformers.models.llama.modeling_llama
from benchmarks.runs import peak_bytes
print(peak_bytes(os.getpid()))
"""


def cut(*layers):
    stages = [{"layers": count, "devices": [f"local/{index}"]} for index, count in enumerate(layers)]
    replica = {"samples": BATCH, "microbatch_size": BATCH // MICROBATCHES, "stages": stages}
    return {"layout": [replica], "recovery": "checkpoint"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    options, one_f_one_b = parser.parse_args(), f"--microbatches={MICROBATCHES}"
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), options.steps, num_hidden_layers=8, vocab_size=512)
        print(f"A Llama of 8 layers and {bench.parameters / 1e6:.1f}M parameters. A throttled core is emulated.\n")

        def torch(speeds, *layers, **job):
            return bench.peer(speeds, one_f_one_b, "--split", *map(str, layers), **job)

        makers = {
            "UniOrch 6 + 2 layers, full-speed + throttled": lambda: bench.uniorch([1, SLOW], **cut(6, 2)),
            "torch 6 + 2 by hand, full-speed + throttled": lambda: torch([1, SLOW], 6, 2),
            "torch 4 + 4, full-speed + throttled": lambda: torch([1, SLOW], 4, 4, steps=4),
            "UniOrch 4 + 4, two full-speed cores": lambda: bench.uniorch([1, 1], **cut(4, 4)),
            "torch 4 + 4, two full-speed cores": lambda: torch([1, 1], 4, 4),
        }
        print_runs(runs := in_rounds(makers, options.rounds))
        uneven, by_hand, peer_mixed, even, peer_equal = runs.values()

        large = Bench(Path(folder), 2, num_hidden_layers=12, vocab_size=512, hidden_size=768, intermediate_size=2048)
        job = {"sequence_length": 16}
        bare = int(subprocess.check_output([sys.executable, "-c", BARE]))
        whole = large.uniorch([1], **cut(12), **job).worst_peak_bytes - bare
        stages = [peak - bare for peak in large.uniorch([1] * 4, **cut(3, 3, 3, 3), **job).peak_bytes.values()]
    print(f"\nPeak memory above the bare interpreter's {bare >> 20} MiB, for {large.parameters / 1e6:.0f}M parameters:")
    print(f"one process {whole >> 20} MiB; four stages {', '.join(str(peak >> 20) for peak in stages)} MiB.")
    print_targets(
        [
            Target.of_rounds("uneven cut against torch's even cut", ratios(uneven, peer_mixed), at_least=1.6),
            Target.of_rounds("uneven cut against torch's, cut by hand", ratios(uneven, by_hand), at_least=1),
            Target.of_rounds("even cut on equal devices against torch's", ratios(even, peer_equal), at_least=1),
            Target("a stage's peak memory, of one process's", 100 * max(stages) / whole, at_most=40, unit="%"),
        ]
    )


if __name__ == "__main__":
    main()
