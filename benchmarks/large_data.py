"""From a large text file to the first step: python -m benchmarks.large_data [--before UNIORCH]

It downloads SmolLM2's tokenizer. ``--before`` is the command of another installation, to compare with.
"""

import argparse
import json
import random
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from pydoc_data.topics import topics

import psutil

from benchmarks.report import Target, print_targets
from benchmarks.runs import UNIORCH, Bench, watch

TOKENIZER, VOCABULARY = "HuggingFaceTB/SmolLM2-135M-Instruct", 49152


def write_text(path, megabytes):
    """English: the paragraphs of Python's reference, drawn at random."""
    draw, paragraphs = random.Random(0), "\n\n".join(topics.values()).split("\n\n")
    with path.open("wb") as file:
        while file.tell() < megabytes * 10**6:
            file.write("\n\n".join(draw.choices(paragraphs, k=1000)).encode())
    return path


def first_step(command, job, folder):
    """The seconds until it, and the peak of the largest process."""
    output, peak, done = Path(tempfile.mkdtemp(dir=folder)), 0, threading.Event()
    output.with_suffix(".json").write_text(json.dumps(job))

    def measure():
        nonlocal peak
        while not done.wait(0.5):
            with suppress(psutil.Error):
                peak = max(peak, *(each.memory_info().rss for each in psutil.Process().children(recursive=True)), 0)

    threading.Thread(target=measure, daemon=True).start()
    arguments = [command, "train", output.with_suffix(".json"), "--output", output]
    run = watch(arguments, {"XDG_CACHE_HOME": str(folder / "cache"), "HF_HOME": hub_folder()}, output, (), None)
    done.set()
    return run.first_step_seconds, peak


def hub_folder():
    from huggingface_hub.constants import HF_HOME

    return HF_HOME


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--before", metavar="UNIORCH")
    options, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        job = Bench(folder, 1, vocab_size=VOCABULARY, num_hidden_layers=1, hidden_size=64).job
        job |= {"tokenizer": TOKENIZER, "sequence_length": 512, "global_batch_size": 2, "shuffle": True}
        sizes = 1, options.megabytes // 10, options.megabytes
        tiny, small, large = ({**job, "data": str(write_text(folder / f"{size}.txt", size))} for size in sizes)
        for command in filter(None, (UNIORCH, options.before)):
            first_step(command, tiny, folder)  # Downloads the tokenizer, and measures the devices.
        runs = {"a tenth": (UNIORCH, small), "all": (UNIORCH, large), "all, again": (UNIORCH, large)}
        if options.before:
            runs["all, before"] = options.before, large
        print(f"| Of {options.megabytes} MB | First step after, s | Largest process, MiB |\n|---|---|---|")
        for title, (command, settings) in runs.items():
            seconds, peak = results[title] = first_step(command, settings, folder)
            print(f"| {title} | {seconds:.1f} | {peak >> 20} |", flush=True)
    targets = [
        Target("first step, the second time", results["all, again"][0], at_most=15, unit=" s"),
        Target("memory at ten times the size", results["all"][1] / results["a tenth"][1], at_most=1.1),
    ]
    if options.before:
        targets.append(Target("first step, sooner by", results["all, before"][0] / results["all"][0], at_least=2))
    print_targets(targets)


if __name__ == "__main__":
    main()
