"""Ragged prompts with SmolLM2-135M, beside transformers' generate: python -m benchmarks.generate"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.report import Target, print_targets
from benchmarks.runs import SLOW, UNIORCH, Bench

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, NEW_TOKENS = 256, 48
# Neither device of the pipeline has room for the whole model.
MEMORY_GB = (0.9, 0.9)
BATCH_SIZES = (8, 16, 32, 64)
FAST, THROTTLED, REPLICAS, PIPELINE = "full-speed core", "throttled core", "both, as replicas", "both, as a pipeline"
DEVICES = {
    FAST: [{}],
    THROTTLED: [{"throttle": SLOW}],
    REPLICAS: [{}, {"throttle": SLOW}],
    PIPELINE: [{"memory_gb": MEMORY_GB[0]}, {"throttle": SLOW, "memory_gb": MEMORY_GB[1]}],
}
_REQUESTS = (
    "Answer yes or no: is this about files?",
    "Give this a title.",
    "Say this in other words.",
    "Explain this.",
)


def chats(count):
    """Questions on passages of Python's documentation, of log-normal length. The answers' lengths differ too."""
    from pydoc_data.topics import topics

    draw, words = random.Random(0), " ".join(text for _, text in sorted(topics.items())).split()
    for _ in range(count):
        length = min(250, max(4, round(draw.lognormvariate(3.0, 0.8))))
        start = draw.randrange(len(words) - length)
        content = f"{draw.choice(_REQUESTS)}\n\n{' '.join(words[start : start + length])}"
        yield {"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": content}]}


class Runs:
    """Each gives the new tokens a second, from the moment that the model is loaded, and the answers."""

    def __init__(self, folder, count):
        self._folder, self._prompts = folder, folder / "prompts.jsonl"
        self._prompts.write_text("".join(json.dumps(row) + "\n" for row in chats(count)))

    def uniorch(self, devices):
        scratch = Path(tempfile.mkdtemp(dir=self._folder))
        node = {"name": "local", "devices": [{"chip": "cpu", **each} for each in devices]}
        (scratch / "cluster.json").write_text(json.dumps({"nodes": [node]}))
        command = [UNIORCH, "generate", MODEL, "--prompts", self._prompts, "--to", scratch / "answers.jsonl", "--json"]
        command += ["--cluster", scratch / "cluster.json", "--max-new-tokens", str(NEW_TOKENS)]
        hub = os.environ.get("HF_HOME") or Path(
            os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface"
        )
        report = _json_of(command, {"XDG_CACHE_HOME": str(self._folder / "cache"), "HF_HOME": str(hub)})
        answers = [json.loads(line)["output_ids"] for line in (scratch / "answers.jsonl").read_text().splitlines()]
        return report["tokens"] / report["seconds"], answers

    def transformers(self, *options):
        command = [sys.executable, Path(__file__).with_name("peer_generate.py"), MODEL, self._prompts, str(NEW_TOKENS)]
        report = _json_of([*command, *options], Bench.peer_environment())
        return sum(map(len, report["answers"])) / report["seconds"], report["answers"]


def _json_of(command, environment):
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr.strip()[-2000:])
    return json.loads(result.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompts", type=int, default=PROMPTS)
    options, speeds = parser.parse_args(), {}

    def measured(name, speed, answers):
        speeds.setdefault(name, []).append(speed)
        same = sum(one == other for one, other in zip(answers, expected or answers, strict=True))
        print(f"{name}: {speed:.1f} tokens/s, {same} of {len(answers)} answers as the first run's", flush=True)
        return answers

    with tempfile.TemporaryDirectory() as folder:
        runs, expected = Runs(Path(folder), options.prompts), None
        peers = {
            f"transformers, batches of {size} sorted by length": ("--sort", f"--batch={size}") for size in BATCH_SIZES
        }
        for name, flags in peers.items():
            answers = measured(name, *runs.transformers(*flags))
            expected = expected or answers
        best = max(peers, key=lambda name: speeds[name])
        measured("transformers, that size in the file's order", *runs.transformers(peers[best][1]))
        try:
            measured("transformers, continuous batching", *runs.transformers("--continuous"))
        except RuntimeError as error:
            print(f"transformers' continuous batching does not run here: {str(error).splitlines()[-1]}")
        speeds[best] = []
        for _ in range(options.rounds):
            measured(best, *runs.transformers(*peers[best]))
            for name, devices in DEVICES.items():
                measured(name, *runs.uniorch(devices))
    print("\n| Run | new tokens/s | Range |\n|---|---|---|")
    for name, each in speeds.items():
        print(f"| {name} | {statistics.median(each):.0f} | {min(each):.0f}-{max(each):.0f} |")

    def ratios(ours, *theirs):
        return [own / sum(others) for own, *others in zip(speeds[ours], *map(speeds.get, theirs), strict=True)]

    print_targets(
        [
            Target.of_rounds("one core, against generate at its best", ratios(FAST, best), at_least=1.3),
            Target.of_rounds(
                "replicas, of the summed solo speeds", ratios(REPLICAS, FAST, THROTTLED), at_least=90, unit="%"
            ),
            Target.of_rounds(
                "pipeline, of the summed solo speeds", ratios(PIPELINE, FAST, THROTTLED), at_least=75, unit="%"
            ),
        ]
    )


if __name__ == "__main__":
    main()
