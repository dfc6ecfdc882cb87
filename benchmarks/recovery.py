"""Recovery from kills beside torchft, and what peers and checkpoints cost: python -m benchmarks.recovery [PART...]"""

import argparse
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from benchmarks.chat import chat_bench
from benchmarks.report import Target, print_targets
from benchmarks.rigs.enclosure import enclose
from benchmarks.rigs.progress import Progress
from benchmarks.runs import PERIOD_STEPS, SLOW, WARM_UP_STEPS, Bench, full_rows, in_rounds, print_runs, rate, ratios
from benchmarks.sharding import LARGE_MODEL
from benchmarks.summed_speed import LONG_STEPS, SHORT_STEPS, summed_speed

PARTS = ("kill", "price", "summed", "beside", "churn", "checkpoint")
TORCHFT = ["torchft==0.2.0", "opentelemetry-sdk==1.39.1", "opentelemetry-exporter-otlp-proto-http==1.39.1"]
ENDLESS = {"steps": 10**6, "layout": {"dp": 2}}
KILL_EVERY_SECONDS = 60
draw = random.Random(0)


@contextmanager
def running(command, environment, output):
    with (
        output.with_suffix(".log").open("w") as log,
        subprocess.Popen(command, env=os.environ | environment, stdout=log, stderr=log) as process,
    ):
        try:
            yield Progress(output)
        finally:
            for each in [process, *psutil.Process(process.pid).children(recursive=True)]:
                with suppress(psutil.Error):
                    each.kill()


def contenders(bench, torchft):
    def peer():
        output, path = bench.prepare({})
        command = [sys.executable, Path(__file__).with_name("peer_torchft.py"), path, output]
        return running(command, bench.peer_environment() | {"PYTHONPATH": str(torchft), "RUST_LOG": "off"}, output)

    return {"UniOrch": lambda: running(*bench.uniorch_command([1, 1], **ENDLESS)), "torchft": peer}


def with_replicas(count):
    return lambda row: len(row["samples"]) == count


def kill(progress, rank):
    """At a random moment of a step. Returns when."""
    progress.pass_time(draw.random() * progress.next_row(with_replicas(2))["step_seconds"])
    os.kill(json.loads((progress.output / "status.json").read_text())["workers"][rank]["pid"], signal.SIGKILL)
    return time.monotonic()


def after_kills(bench, torchft, kills):
    """Until the survivor has committed a step. The steps are short, so that they add little."""
    targets = []
    for name, start in contenders(bench, torchft).items():
        with start() as progress:
            seconds = []
            for index in range(kills):
                for _ in range(10):
                    progress.next_row(with_replicas(2))
                killed_at = kill(progress, index % 2)
                seconds.append(progress.next_row(with_replicas(1))["at"] - killed_at)
        alone = [row for row in progress.rows if with_replicas(1)(row)]
        share = statistics.mean(sum(row["samples"]) for row in alone) / bench.job["global_batch_size"]
        print(f"{name}: the survivor's steps take {share:.0%} of the batch.", flush=True)
        bound = {"at_most": 2} if name == "UniOrch" else {}
        targets.append(
            Target.of_rounds(f"{name}: from SIGKILL to the next committed step", seconds, unit=" s", **bound)
        )
    return targets


def speed_of_minute(progress, victim=None):
    """Tokens a second by the wall clock, and the same against the minute's own steps on both replicas."""
    first = progress.next_row(with_replicas(2))
    if victim is not None:
        kill(progress, victim)
    last = progress.next_row(lambda row: row["at"] >= first["at"] + KILL_EVERY_SECONDS)
    rows = {row["step"]: row for row in progress.rows if first["step"] < row["step"] <= last["step"]}.values()
    speed = sum(row["input_tokens"] for row in rows) / (last["at"] - first["at"])
    return speed, speed / rate(list(filter(with_replicas(2), rows)))


def under_churn(bench, torchft, kills):
    """Minutes with a kill and minutes without take turns in one run. Each counts against its own whole steps."""
    targets = []
    for name, start in contenders(bench, torchft).items():
        with start() as progress:
            for _ in range(2 * WARM_UP_STEPS):
                progress.next_row(with_replicas(2))
            pairs = [(speed_of_minute(progress), speed_of_minute(progress, index % 2)) for index in range(kills)]
        calm, disturbed = (statistics.median(speed for speed, _ in each) for each in zip(*pairs, strict=True))
        print(f"{name}: {calm:,.0f} tokens/s undisturbed, and {disturbed:,.0f} with a kill a minute.", flush=True)
        bound = {"at_least": 90} if name == "UniOrch" else {}
        shares = [disturbed[1] / calm[1] for calm, disturbed in pairs]
        targets.append(Target.of_rounds(f"{name}: speed with a kill a minute", shares, unit="%", **bound))
    return targets


def price_of_peers(bench, rounds):
    targets = []
    for name, speeds in {"equal": [1, 1], "unequal": [1, SLOW]}.items():
        makers = {f"{name}, {kind}": partial(bench.uniorch, speeds, recovery=kind) for kind in ("peers", "checkpoint")}
        print_runs(runs := in_rounds(makers, rounds))
        peers, checkpoint = runs.values()
        losses = [1 - busy_share(a, speeds) / busy_share(b, speeds) for a, b in zip(peers, checkpoint, strict=True)]
        targets.append(Target.of_rounds(f"{name} cores: speed that peers cost", losses, at_most=3, unit="%"))
        by_clock = [1 - ratio for ratio in ratios(peers, checkpoint)]
        targets.append(Target.of_rounds(f"{name} cores: the same by the clock, with its drift", by_clock, unit="%"))
    return targets


def busy_share(run, speeds):
    """The part of the time that goes into the passes. They are the same work either way, and so take the drift out."""
    rows = run.rows[WARM_UP_STEPS:]
    busy = sum(speed * seconds for row in rows for speed, seconds in zip(speeds, row["busy_seconds"], strict=True))
    return busy / sum(speeds) / sum(row["step_seconds"] for row in rows)


def summed_speeds(folder, rounds):
    """On two devices, ``recovery: auto`` takes peers."""
    targets = []
    for name, bench in {"chat rows": chat_bench(folder, SHORT_STEPS), "full rows": Bench(folder, SHORT_STEPS)}.items():
        targets += [replace(each, name=f"{name}, {each.name}") for each in summed_speed(bench, {}, rounds)[1]]
    return targets


def beside_independent_runs(bench, rounds):
    """Two busy cores may slow each other. Two jobs that share nothing but the machine show by how much."""

    def side_by_side():
        with ThreadPoolExecutor() as threads:
            first, second = threads.map(lambda _: bench.uniorch([1]), range(2))
        others.append(second)
        return first

    others = []
    makers = {"alone": partial(bench.uniorch, [1]), "beside another job": side_by_side}
    print_runs(runs := in_rounds(makers | {"on both cores": partial(bench.uniorch, [1, 1])}, rounds))
    alone, firsts, together = runs.values()
    apart = [sum(shares) / 2 for shares in zip(ratios(firsts, alone), ratios(others, alone), strict=True)]
    return [
        Target.of_rounds("two jobs side by side, of twice the solo speed", apart, unit="%"),
        Target.of_rounds("one job on both cores, of twice the solo speed", ratios(together, alone, alone), unit="%"),
        Target.of_rounds("one job on both cores, of those two jobs", ratios(together, firsts, others), unit="%"),
    ]


def checkpoint_pause(folder, saves):
    """One worker, so that the writer has a core. The pause is the time that passes outside the steps."""
    every = 8
    bench = Bench(folder, 10**6, lambda vocabulary: full_rows(vocabulary)[:PERIOD_STEPS], **LARGE_MODEL)
    shares = []
    with running(*bench.uniorch_command([1], checkpoint_every=every, keep_checkpoints=1)) as progress:
        for step in range(every, every * (saves + 1), every):
            due = progress.next_row(lambda row: row["step"] == step)  # noqa: B023
            progress.until((progress.output / f"checkpoints/step-{step:08}").exists)
            writing = time.monotonic() - due["at"]
            last = progress.next_row()
            before, during = progress.rows[step - 3 : step], progress.rows[step : last["step"]]
            stopped = last["at"] - due["at"] - sum(row["step_seconds"] for row in during)
            print(
                f"Step {step}: written in {writing:.2f} s, with {stopped:.2f} s outside the steps, which ran at "
                f"{rate(during) / rate(before):.0%} of their speed before.",
                flush=True,
            )
            shares.append(stopped / writing)
    return [Target.of_rounds("a checkpoint's pause, of its time to write", shares, at_most=10, unit="%")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; without any, all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--torchft", type=Path, default=Path(".torchft").absolute(), help="is installed if missing")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    if not options.torchft.exists():  # It pins a protobuf of its own, and shares our torch.
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", options.torchft]
        subprocess.run([*pip, *TORCHFT[1:]], check=True)
        subprocess.run([*pip, "--no-deps", "--upgrade", TORCHFT[0]], check=True)
    enclose()
    parts, targets = options.parts or PARTS, []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        bench = Bench(folder, LONG_STEPS)
        print(f"A Llama of {bench.parameters / 1e6:.1f}M parameters. A throttled core is emulated.")
        if "kill" in parts:
            short = Bench(folder, LONG_STEPS, lambda vocabulary: full_rows(vocabulary)[: 2 * PERIOD_STEPS])
            targets += after_kills(short, options.torchft, 2 * options.rounds)
        if "price" in parts:
            targets += price_of_peers(bench, options.rounds)
        if "summed" in parts:
            targets += summed_speeds(folder, options.rounds)
        if "beside" in parts:
            targets += beside_independent_runs(bench, options.rounds)
        if "churn" in parts:
            targets += under_churn(bench, options.torchft, options.rounds)
        if "checkpoint" in parts:
            targets += checkpoint_pause(folder, options.rounds)
    print_targets(targets)


if __name__ == "__main__":
    main()
