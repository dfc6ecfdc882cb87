"""Tells a bad device from a bad job, sets the device aside, and checks it again later.

A job's failure alone says nothing about a device, since the job may fail anywhere. It does once the job has worked on
others.
"""

from __future__ import annotations

import asyncio
import signal
import time
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from uniorch.core.errors import UnavailableError, UniOrchError
from uniorch.core.job import Job
from uniorch.core.worker_protocol import Failure
from uniorch.hhem.execution.account import say
from uniorch.hhem.execution.plans import node_of
from uniorch.hhem.execution.wiring import Outcome, Wiring
from uniorch.hhem.scheduling.device_kinds import DeviceKinds
from uniorch.hhem.scheduling.throughputs import Needs
from uniorch.hhem.state.entry import Entry
from uniorch.hhem.state.transitions import JobState
from uniorch.rpc.channels import SLOW_CALL_SECONDS
from uniorch.rpc.tasks import spawn
from uniorch.v1 import hal_pb2

# A script has worked once it has lasted this much longer than twice its failed attempt.
PROOF_SECONDS = 60.0
CHECK_AGAIN_SECONDS = 30.0
# Somebody may have sent these signals, so a device is set aside only when they have ended two jobs in a row.
_KILLED = {128 + signal.SIGKILL, 128 + signal.SIGTERM}


@dataclass(frozen=True)
class _Suspicion:
    """A failure on a device, at the job's furthest ``step`` and after ``seconds``, while it held so many devices."""

    failure: Failure
    step: int
    seconds: float
    held: int


class Suspects:
    def __init__(self, wiring: Wiring) -> None:
        self._wiring, self._aside = wiring, wiring.fleet.set_aside
        self._of_job: dict[Entry, dict[str, _Suspicion]] = {}
        self._kills = Counter[str]()
        self._checks: dict[str, asyncio.Task[None]] = {}

    def after_run(self, entry: Entry, outcome: Outcome, state: JobState) -> None:
        """While the job still holds the run's devices. ``state`` is the one that it is about to take."""
        failure, held = outcome.failure, entry.status.devices
        if outcome.complete:
            self._has_worked(entry)
            self._aside.have_served(held)
            for device in held:
                del self._kills[device]
        elif failure and failure.transient and failure.device in held and not failure.device_fault:
            seconds = time.time() - entry.record.launched_at
            own = self._of_job.setdefault(entry, {})
            own[failure.device] = _Suspicion(failure, entry.furthest_step, seconds, len(held))
            if state is JobState.FAILED and len(own) == 1 and entry.status.failures:
                self._wiring.fleet.suspect_device(failure.device, f"a job kept failing there: {_sign(failure)}", 0.0)

    def withheld(self, needs: Mapping[Entry, Needs], kinds: DeviceKinds, idle: Collection[str]) -> set[str]:
        """The devices on which a job that waits has failed, if enough others are ``idle`` for its retry."""
        devices: set[str] = set()
        for entry, own in self._of_job.items():
            if entry.state is JobState.QUEUED and entry in needs and not (needs[entry].pinned or entry.fallback):
                others = Counter(kinds.pools[each].kind for each in idle if each not in own and each not in devices)
                counts = [others[kind] for kind in needs[entry].rates]
                if (sum(counts) if needs[entry].mixed else max(counts)) >= max(each.held for each in own.values()):
                    devices.update(own)
        return devices

    def review(self) -> None:
        """Draws the conclusions from jobs that work by now, and starts the checks that are due."""
        for entry, own in list(self._of_job.items()):
            if entry.status.ended:
                del self._of_job[entry]
            elif entry.state is JobState.RUNNING and all(_is_past(entry, each) for each in own.values()):
                self._has_worked(entry)
        self._checks = {device: task for device, task in self._checks.items() if not task.done()}
        busy = {each.device for each in self._wiring.jobs.allocations()} if self._aside.devices else set()
        for device, aside in self._aside.devices.items():
            due = aside.check_at <= time.time() and self._wiring.fleet.is_up(node_of(device))
            if due and device not in self._checks and device not in busy:
                self._checks[device] = spawn(self._check(device))

    def close(self) -> None:
        for task in self._checks.values():
            task.cancel()

    def _has_worked(self, entry: Entry) -> None:
        for device, suspicion in self._of_job.pop(entry, {}).items():
            if device in entry.status.devices:
                continue
            self._kills[device] += 1
            if suspicion.failure.exit_status not in _KILLED or self._kills[device] > 1:
                reason = f"a job that works on other devices failed there: {_sign(suspicion.failure)}"
                if self._wiring.fleet.suspect_device(device, reason):
                    say(self._wiring.jobs, entry, f"{device} is set aside, since this job works on other devices")

    async def _check(self, device: str) -> None:
        aside, request = self._aside.devices[device], hal_pb2.CheckDeviceRequest(device=device)
        try:
            await self._wiring.fleet.agent(node_of(device)).CheckDevice(request, SLOW_CALL_SECONDS)
        except UniOrchError as error:
            if self._aside.devices.get(device) is aside:
                reason = aside.reason if isinstance(error, UnavailableError) else str(error)
                self._aside.put(device, reason, CHECK_AGAIN_SECONDS)
        else:
            if self._aside.devices.get(device) is aside:
                self._aside.release(device)


def _is_past(entry: Entry, suspicion: _Suspicion) -> bool:
    if isinstance(entry.work, Job):
        return entry.status.step > suspicion.step + 1
    return time.time() - entry.record.launched_at > 2 * suspicion.seconds + PROOF_SECONDS


def _sign(failure: Failure) -> str:
    """Every team sees it, so it holds none of the job's own words."""
    if failure.exit_status and failure.exit_status > 128:
        return f"its worker was ended by signal {failure.exit_status - 128}"
    return "its worker hung, or met an error of the device"
