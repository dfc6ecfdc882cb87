"""A Trainer script with and without balance_trainer: python -m benchmarks.trainer"""

import argparse
import random
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.chat import MODEL
from benchmarks.report import Target, print_targets
from benchmarks.runs import BATCH, LENGTH, PERIOD_STEPS, SLOW, WARM_UP_STEPS, Bench, in_rounds, print_runs, ratios

STEPS = WARM_UP_STEPS + 2 * PERIOD_STEPS


def ragged_rows(vocabulary):
    draw, rows = random.Random(0), []
    for _ in range(PERIOD_STEPS * BATCH):
        ids = draw.choices(range(3, vocabulary), k=draw.randint(LENGTH // 2, 3 * LENGTH // 2))
        rows.append({"input_ids": ids, "labels": ids})
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--ragged", action="store_true", help="rows of unequal length, where the line also saves padding"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), STEPS, *([ragged_rows] if options.ragged else []), **MODEL)
        print(f"A Llama of {bench.parameters / 1e6:.1f}M parameters, in fp32. A throttled core is emulated.")
        script, short = partial(bench.peer, script="peer_trainer.py"), WARM_UP_STEPS + PERIOD_STEPS
        makers = {
            "full-speed + throttled, with the line": partial(script, [1, SLOW], "--balance"),
            "full-speed + throttled, without": partial(script, [1, SLOW], steps=short),
            "full-speed core alone": partial(script, [1], steps=short),
            "throttled core alone": partial(script, [SLOW], steps=short),
            "equal cores, with the line": partial(script, [1, 1], "--balance"),
            "equal cores, without": partial(script, [1, 1]),
        }
        runs = in_rounds(makers, options.rounds)
    print_runs(runs)
    balanced, plain, fast, slow, equal_balanced, equal_plain = runs.values()
    cost = [1 - ratio for ratio in ratios(equal_balanced, equal_plain)]
    print_targets(
        [
            Target.of_rounds(
                "unequal cores, against the script without the line", ratios(balanced, plain), at_least=1.8
            ),
            Target.of_rounds(
                "unequal cores, of the summed solo speeds", ratios(balanced, fast, slow), at_least=85, unit="%"
            ),
            Target.of_rounds("equal cores, what the line costs", cost, at_most=2, unit="%"),
        ]
    )


if __name__ == "__main__":
    main()
