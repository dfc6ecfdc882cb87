"""Runs one training job, under UniOrch or under a peer, and watches it from outside."""

from __future__ import annotations

import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from uniorch.builtin.cpu import CpuBackend
from uniorch.hal.throttle import Throttle, throttle

BATCH, LENGTH = 32, 128
SLOW = 0.33
WARM_UP_STEPS = 2
# The rows' lengths repeat after this many steps, so that any run of that many holds the same work.
PERIOD_STEPS = 4
UNIORCH = str(Path(sys.executable).with_name("uniorch"))


@dataclass
class Run:
    rows: list[dict] = field(default_factory=list)
    pids: list[int] = field(default_factory=list)
    peak_bytes: dict[int, int] = field(default_factory=dict)
    first_step_seconds: float = 0.0
    services_share: float = 0.0

    @property
    def tokens_per_second(self) -> float:
        return rate(self.rows[WARM_UP_STEPS:])

    @property
    def worst_peak_bytes(self) -> int:
        return max(self.peak_bytes.values())


def rate(rows: Sequence[dict]) -> float:
    return sum(row["input_tokens"] for row in rows) / sum(row["step_seconds"] for row in rows)


def full_rows(vocabulary: int) -> list[dict]:
    draw = random.Random(0)
    return [{"input_ids": draw.choices(range(vocabulary), k=LENGTH)} for _ in range(PERIOD_STEPS * BATCH)]


class Bench:
    """A Llama with random weights, and random tokens for it. The default has 6.4 million parameters and full rows."""

    def __init__(
        self, folder: Path, steps: int, make_rows: Callable[[int], list[dict]] = full_rows, **config: int
    ) -> None:
        from transformers import LlamaConfig, LlamaForCausalLM, logging

        logging.disable_progress_bar()
        sizes = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 5, **config}
        model = LlamaForCausalLM(LlamaConfig(num_attention_heads=4, **sizes))
        self.parameters, self._folder = model.num_parameters(), Path(tempfile.mkdtemp(dir=folder))
        model.save_pretrained(self._folder / "model")
        rows = make_rows(sizes["vocab_size"])
        (self._folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        self.job = {
            "model": str(self._folder / "model"),
            "data": str(self._folder / "data.jsonl"),
            "sequence_length": LENGTH,
            "global_batch_size": len(rows) // PERIOD_STEPS,
            "steps": steps,
            "shuffle": False,
        }

    def uniorch(self, speeds: Sequence[float], on_step: Callable[[Run], None] | None = None, **job: object) -> Run:
        """``speeds`` holds each device's throttle."""
        return watch(*self.uniorch_command(speeds, **job), (), on_step)

    def uniorch_command(self, speeds: Sequence[float], **job: object) -> tuple[list, dict[str, str], Path]:
        """With its environment and its output. No run learns from another, but the devices are measured once."""
        output, path = self.prepare(job)
        cluster = path.with_suffix(".cluster")
        devices = [{"chip": "cpu", "throttle": speed} for speed in speeds]
        cluster.write_text(json.dumps({"nodes": [{"name": "local", "devices": devices}]}))
        cache = {"XDG_CACHE_HOME": str(self._folder / "cache")}
        (self._folder / "cache/uniorch/factors.json").unlink(missing_ok=True)
        return [UNIORCH, "train", path, "--cluster", cluster, "--output", output], cache, output

    def peer(
        self, speeds: Sequence[float], *options: str, script: str = "peer.py", threads: int = 1, **job: object
    ) -> Run:
        output, path = self.prepare(job)
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = [*torchrun, f"--nproc-per-node={len(speeds)}", Path(__file__).with_name(script), path, output]
        return watch([*command, *options], self.peer_environment(threads), output, speeds, None)

    @staticmethod
    def peer_environment(threads: int = 1) -> dict[str, str]:
        """The thread and allocator settings of UniOrch's workers, which are faster than the defaults."""
        return CpuBackend().worker_environment([]) | {
            "OMP_NUM_THREADS": str(threads),
            "MKL_NUM_THREADS": str(threads),
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
        }

    def prepare(self, job: dict[str, object]) -> tuple[Path, Path]:
        output = Path(tempfile.mkdtemp(dir=self._folder))
        (path := output.with_suffix(".json")).write_text(json.dumps(self.job | job))
        return output, path


def in_rounds(makers: dict[str, Callable[[], Run]], rounds: int) -> dict[str, list[Run]]:
    """Runs each in turn, so that a slow spell of the machine hits all alike."""
    runs: dict[str, list[Run]] = {name: [] for name in makers}
    for _ in range(rounds):
        for name, make in makers.items():
            runs[name].append(make())
    return runs


def print_runs(runs: dict[str, list[Run]]) -> None:
    print("\n| Run | tokens/s | Range | Worker's peak, MiB | First step after, s |\n|---|---|---|---|---|")
    for name, each in runs.items():
        speeds = sorted(run.tokens_per_second for run in each)
        peak = max(run.worst_peak_bytes for run in each) >> 20
        first = statistics.median(run.first_step_seconds for run in each)
        spread = f"{statistics.median(speeds):,.0f} | {speeds[0]:,.0f}-{speeds[-1]:,.0f}"
        print(f"| {name} | {spread} | {peak} | {first:.1f} |", flush=True)


def ratios(ours: Sequence[Run], *theirs: Sequence[Run]) -> list[float]:
    """For each round, our speed over the sum of theirs."""
    return [
        run.tokens_per_second / sum(each.tokens_per_second for each in others)
        for run, *others in zip(ours, *theirs, strict=True)
    ]


def peak_bytes(pid: int) -> int:
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) << 10 if found else 0


def watch(
    command: list, environment: dict, output: Path, speeds: Sequence[float], on_step: Callable[[Run], None] | None
) -> Run:
    """A peer's workers get the same throttle as UniOrch's, from the same moment: when their model is loaded."""
    run, started = Run(), time.monotonic()
    throttles: list[Throttle] = []
    usage: list[tuple[float, float]] = []
    process = subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.DEVNULL)
    looked_at = 0.0
    try:
        while process.poll() is None:
            pause = 0.5 if run.rows else 0.05  # Looking takes time from the workers, where they have all the cores.
            time.sleep(min([pause, *(each.tick() for each in throttles)]))
            if time.monotonic() - looked_at < pause:
                continue
            looked_at = time.monotonic()
            with suppress(OSError, ValueError, psutil.Error):
                if not run.pids:
                    run.pids = [each["pid"] for each in json.loads((output / "status.json").read_text())["workers"]]
                    throttles = [
                        throttle(pid, speed) for pid, speed in zip(run.pids, speeds, strict=False) if speed < 1
                    ]
                for pid in run.pids:
                    run.peak_bytes[pid] = max(run.peak_bytes.get(pid, 0), peak_bytes(pid))
                if len(rows := _rows(output)) > len(run.rows):
                    run.rows = rows
                    run.first_step_seconds = run.first_step_seconds or looked_at - started
                    usage.append((looked_at, _cpu_seconds_beside(process.pid, run.pids)))
                    if on_step:
                        on_step(run)
    finally:
        process.terminate()
        for each in throttles:
            each.release()
    if process.wait():
        raise SystemExit(f"{command} failed")
    run.rows = _rows(output)
    if len(usage) > 2:
        run.services_share = (usage[-2][1] - usage[0][1]) / (usage[-2][0] - usage[0][0])
    return run


def _rows(output: Path) -> list[dict]:
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def _cpu_seconds_beside(root: int, workers: list[int]) -> float:
    """Of everything but the workers: the four services, the CLI, and the keepers."""
    family = [psutil.Process(root), *psutil.Process(root).children(recursive=True)]
    return sum(sum(process.cpu_times()[:2]) for process in family if process.pid not in workers)
