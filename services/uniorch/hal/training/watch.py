"""Samples a worker from outside, since one that holds the GIL or is frozen says nothing."""

from __future__ import annotations

import asyncio
import os
import time
from contextlib import suppress
from dataclasses import replace

import psutil

from uniorch.core.worker_protocol import HEARTBEAT_SECONDS, PHASES, PROGRESS, Heartbeat
from uniorch.hal.training.hangs import HangRule, Sample

SAMPLE_SECONDS = 1.0
# Finding a process's descendants reads all of /proc, so it is done only after this many samples without a tick.
SAMPLES_PER_USAGE = 10


class Watch:
    """The agent's eye on one worker. The worker writes its progress into ``memory``, a descriptor."""

    def __init__(self, rule: HangRule) -> None:
        self.rule = rule
        self.memory = os.memfd_create("uniorch-progress")
        os.ftruncate(self.memory, PROGRESS.size)
        self.pid = 0
        self.sample = Sample()
        self._heartbeat, self._heard_at = Heartbeat(), 0.0
        self._switches = -1
        self._quiet_samples = 0

    def hear(self, heartbeat: Heartbeat) -> None:
        self._heartbeat, self._heard_at = heartbeat, time.monotonic()

    async def until_hung(self) -> str:
        """Returns the reason."""
        sampled_at = time.monotonic()
        while True:
            await asyncio.sleep(SAMPLE_SECONDS)
            now = time.monotonic()
            # A long gap means that this process was suspended, and saw nothing.
            self.sample = await self._take_sample(min(now - sampled_at, 3 * SAMPLE_SECONDS))
            sampled_at = now
            if reason := self.rule.observe(self.sample):
                return reason

    def close(self) -> None:
        os.close(self.memory)

    async def _take_sample(self, seconds: float) -> Sample:
        phase, ticks, steps = PROGRESS.unpack(os.pread(self.memory, PROGRESS.size, 0).ljust(PROGRESS.size, b"\0"))
        self._quiet_samples = self._quiet_samples + 1 if ticks == self.sample.ticks else 0
        # A rank that waits leaves the GIL free, so it is heard. One that compiles may not.
        heard = time.monotonic() - self._heard_at < 2 * HEARTBEAT_SECONDS
        sample = replace(
            self.sample,
            seconds=seconds,
            phase=PHASES[phase % len(PHASES)],
            ticks=ticks,
            steps=steps,
            waiting=heard and self._heartbeat.waiting,
            compiling=self._heartbeat.compiling and (heard or ticks == self.sample.ticks),
            frozen=self._is_frozen(),
        )
        if not heard and not sample.compiling:
            self._heartbeat = Heartbeat()
        if self._quiet_samples and self._quiet_samples % SAMPLES_PER_USAGE == 0:
            cpu_seconds, io_bytes = await asyncio.to_thread(_usage, self.pid)
            sample = replace(sample, cpu_seconds=cpu_seconds, io_bytes=io_bytes)
        return sample

    def _is_frozen(self) -> bool:
        """A throttle stops the process too, but lets it run between any two samples."""
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                before, self._switches = self._switches, sum(process.num_ctx_switches())
                return before == self._switches
        return False


def _usage(pid: int) -> tuple[float, int]:
    """The CPU seconds and the bytes read or written, by a process and its descendants, living or reaped."""
    cpu_seconds, io_bytes = 0.0, 0
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error, AttributeError):  # Not every kernel counts I/O.
                cpu_seconds += sum(process.cpu_times()[:4])
                counters = process.io_counters()
                io_bytes += counters.read_chars + counters.write_chars + counters.read_bytes + counters.write_bytes
    return cpu_seconds, io_bytes
