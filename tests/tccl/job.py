"""Runs a function on several ranks, each a real process."""

from __future__ import annotations

import contextlib
import os
import time
import traceback
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist

import uniorch.tccl.torch as tccl
from tests.support.ranks import PROCESSES
from uniorch.core.host.plugin_loader import Plugins
from uniorch.tccl.topology import LinkSpeed, Rank, derive_topology

PATIENCE_SECONDS = 150


@dataclass
class Failure:
    """What a rank raised, and after how long."""

    kind: str
    message: str
    ranks: tuple[int, ...]
    seconds: float
    trace: str = field(repr=False)


def attempt(function, *arguments, **keywords):
    started = time.monotonic()
    try:
        return function(*arguments, **keywords)
    except Exception as error:
        seconds = time.monotonic() - started
        return Failure(type(error).__name__, str(error), getattr(error, "ranks", ()), seconds, traceback.format_exc())


def on_hosts(names, bytes_per_second=None):
    """A topology that puts each rank on the host with that letter. All of them are this machine's loopback."""
    hosts = sorted(set(names))
    links = [LinkSpeed(a, b, 1e-4, bytes_per_second) for a in hosts for b in hosts if a < b and bytes_per_second]
    return derive_topology([Rank(rank, name, "127.0.0.1") for rank, name in enumerate(names)], links)


@dataclass
class Job:
    """``settings`` maps a setting to one value or to a list by rank. ``prepare(rank)`` runs before TCCL starts."""

    size: int
    settings: dict = field(default_factory=dict)
    topology: object = None
    plugin: object = None
    prepare: object = None
    timeout_seconds: float = 120
    head: str = "127.0.0.1"

    @contextlib.contextmanager
    def start(self, function, *arguments):
        """Yields each rank's process and the pipe on which its result, or its ``Failure``, will come."""
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        ranks = []
        try:
            for rank in range(self.size):
                results, theirs = PROCESSES.Pipe()
                process = PROCESSES.Process(target=self._main, args=(rank, store.port, theirs, function, arguments))
                process.start()
                theirs.close()
                ranks.append((process, results))
            yield ranks
        finally:
            for process, _ in ranks:
                process.kill()
                process.join()

    def outcomes(self, function, *arguments, of=None):
        """By rank, for the ranks in ``of``. Each of them must also exit by itself."""
        with self.start(function, *arguments) as ranks:
            chosen = [ranks[rank] for rank in of or range(self.size)]
            results = [receive(pipe) for _, pipe in chosen]
            for process, _ in chosen:
                process.join(PATIENCE_SECONDS)
                assert process.exitcode == 0, results
            return results

    def run(self, function, *arguments):
        results = self.outcomes(function, *arguments)
        failures = [result.trace for result in results if isinstance(result, Failure)]
        assert not failures, "\n".join(failures)
        return results

    def _main(self, rank, port, results, function, arguments):
        def work():
            for name, value in self.settings.items():
                os.environ[f"UNIORCH_TCCL_{name.upper()}"] = value[rank] if isinstance(value, list) else value
            plugins = Plugins.installed()
            if self.plugin is not None:
                plugins.register(self.plugin(), "test")
            tccl.configure(topology=self.topology, plugins=plugins)
            if self.head == "127.0.0.1":
                store = dist.TCPStore(self.head, port)
            if self.prepare is not None:
                self.prepare(rank)
            if self.head != "127.0.0.1":
                store = dist.TCPStore(self.head, port, is_master=rank == 0, wait_for_workers=False)
            timeout = timedelta(seconds=self.timeout_seconds)
            dist.init_process_group("tccl", store=store, rank=rank, world_size=self.size, timeout=timeout)
            return function(rank, *arguments)

        torch.set_num_threads(1)
        results.send(attempt(work))
        if dist.is_initialized():
            dist.destroy_process_group()


def receive(pipe):
    assert pipe.poll(PATIENCE_SECONDS), "a rank hangs"
    return pipe.recv()


def group_with_deadline(seconds):
    """A short deadline for the calls under test alone, so that a slow start on a busy machine does not trip it."""
    dist.barrier()
    return dist.new_group(timeout=timedelta(seconds=seconds))


def summed(count=300_000, group=None):
    """Whether an all-reduce gives the right sum. The values differ from call to call and from place to place."""
    summed.calls = getattr(summed, "calls", 0) + 1
    size, values = dist.get_world_size(group), (torch.arange(count) * summed.calls % 4093).float()
    tensor = values + dist.get_rank(group)
    dist.all_reduce(tensor, group=group)
    return torch.equal(tensor, values * size + size * (size - 1) // 2)
