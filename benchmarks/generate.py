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
HOME_CACHE = Path.home() / ".cache"
BATCH_SIZES = (16, 32, 64)
FAST, THROTTLED, REPLICAS, PIPELINE = "full-speed core", "throttled core", "both, as replicas", "both, as a pipeline"
# As in Llama 3 8B, a layer's weights are as large as the keys and values of 110,000 tokens. In SmolLM2 it is 9,000.
GROUPED = {"hidden_size": 768, "intermediate_size": 2560, "num_hidden_layers": 24, "num_attention_heads": 24}
GROUPED |= {"num_key_value_heads": 1, "vocab_size": 4096, "eos_token_id": None}
# Each device's limit in the pipeline: just too little for the whole model.
MEMORY_GB, GROUPED_MEMORY_GB = 0.92, 1.06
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
    """One model on some prompts. ``speeds`` has each run's new tokens a second, from when the model is loaded."""

    def __init__(self, folder, model, rows, memory_gb):
        self._folder, self._model, self._prompts = folder, model, Path(tempfile.mkdtemp(dir=folder), "prompts.jsonl")
        self._prompts.write_text("".join(json.dumps(row) + "\n" for row in rows))
        self._devices = {
            FAST: [{}],
            THROTTLED: [{"throttle": SLOW}],
            REPLICAS: [{}, {"throttle": SLOW}],
            PIPELINE: [{"memory_gb": memory_gb}, {"throttle": SLOW, "memory_gb": memory_gb}],
        }
        self.speeds, self._first_answers = {}, None

    def uniorch(self, name):
        scratch = Path(tempfile.mkdtemp(dir=self._folder))
        node = {"name": "local", "devices": [{"chip": "cpu", **each} for each in self._devices[name]]}
        (scratch / "cluster.json").write_text(json.dumps({"nodes": [node]}))
        command = [UNIORCH, "generate", self._model, "--prompts", self._prompts, "--cluster", scratch / "cluster.json"]
        command += ["--max-new-tokens", str(NEW_TOKENS), "--json"]
        hub = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or HOME_CACHE, "huggingface")
        environment = {"XDG_CACHE_HOME": str(self._folder / "cache"), "HF_HOME": str(hub)}
        if name == PIPELINE:
            [replica] = _json_of([*command, "--plan"], environment)["replicas"]
            print("The stages have", *(f"{each['layers']} layers on {each['devices']}" for each in replica["stages"]))
        report = _json_of([*command, "--to", scratch / "answers.jsonl"], environment)
        answers = [json.loads(line)["output_ids"] for line in (scratch / "answers.jsonl").read_text().splitlines()]
        self._note(name, report["seconds"], answers)

    def transformers(self, name, *options):
        command = [sys.executable, Path(__file__).with_name("peer_generate.py"), MODEL, self._prompts, str(NEW_TOKENS)]
        report = _json_of([*command, *options], Bench.peer_environment())
        self._note(name, report["seconds"], report["answers"])

    def ratios(self, ours, *theirs):
        rounds = zip(self.speeds[ours], *map(self.speeds.get, theirs), strict=True)
        return [own / sum(others) for own, *others in rounds]

    def of_summed_speed(self, title, name, percent):
        return Target.of_rounds(
            f"{title}, of the summed solo speeds", self.ratios(name, FAST, THROTTLED), at_least=percent, unit="%"
        )

    def print(self, title):
        print(f"\n| {title} | new tokens/s | Range |\n|---|---|---|")
        for name, each in self.speeds.items():
            print(f"| {name} | {statistics.median(each):.0f} | {min(each):.0f}-{max(each):.0f} |")

    def _note(self, name, seconds, answers):
        self._first_answers = self._first_answers or answers
        self.speeds.setdefault(name, []).append(speed := sum(map(len, answers)) / seconds)
        same = sum(one == other for one, other in zip(answers, self._first_answers, strict=True))
        print(f"{name}: {speed:.1f} tokens/s, {same} of {len(answers)} answers as the first run's", flush=True)


def _json_of(command, environment):
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr.strip()[-2000:])
    return json.loads(result.stdout)


def smollm2(folder, count, rounds):
    runs = Runs(folder, MODEL, chats(count), MEMORY_GB)
    try:
        runs.transformers("transformers, continuous batching", "--continuous")
    except RuntimeError as error:
        print(f"transformers' continuous batching does not run here: {str(error).splitlines()[-1]}")
    peers = {f"transformers, batches of {size} sorted by length": f"--batch={size}" for size in BATCH_SIZES}
    for name, size in peers.items():
        runs.transformers(name, size, "--sort")
    best = max(peers, key=runs.speeds.get)
    for index in range(rounds):
        if index:
            runs.transformers(best, peers[best], "--sort")
        for name in (FAST, REPLICAS, THROTTLED, PIPELINE):
            runs.uniorch(name)
    runs.print("SmolLM2-135M")
    return [
        Target.of_rounds("one core, against generate at its best", runs.ratios(FAST, best), at_least=1.3),
        runs.of_summed_speed("replicas", REPLICAS, 90),
        runs.of_summed_speed("pipeline of SmolLM2", PIPELINE, 75),
    ]


def grouped(folder, count, rounds):
    """Random weights, and prompts of the same lengths."""
    from transformers import AutoTokenizer, LlamaConfig

    LlamaConfig(**GROUPED).save_pretrained(model := folder / "grouped")
    messages = [row["messages"] for row in chats(count)]
    prompts = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(messages, add_generation_prompt=True)
    rows = [{"input_ids": [token % GROUPED["vocab_size"] for token in ids]} for ids in prompts["input_ids"]]
    runs = Runs(folder, model, rows, GROUPED_MEMORY_GB)
    for name in (FAST, PIPELINE, THROTTLED) * rounds:
        runs.uniorch(name)
    runs.print("A Llama with a small cache")
    return [runs.of_summed_speed("pipeline of a Llama with a small cache", PIPELINE, 75)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--prompts", type=int, default=PROMPTS)
    options = parser.parse_args()
    print("In fp32. A throttled core is emulated.")
    with tempfile.TemporaryDirectory() as folder:
        targets = smollm2(Path(folder), options.prompts, options.rounds)
        targets += grouped(Path(folder), options.prompts // 2, options.rounds)
    print_targets(targets)


if __name__ == "__main__":
    main()
