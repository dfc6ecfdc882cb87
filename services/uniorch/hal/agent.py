"""The agent of one node: owns its devices, and the attempts that run on them."""

from __future__ import annotations

import asyncio
import itertools
import re
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO

from uniorch.core.chip import ChipBackend
from uniorch.core.cluster import Device, Node
from uniorch.core.errors import InputError, NotFoundError, StaleAttemptError, UnavailableError, UniOrchError
from uniorch.core.worker_protocol import Assignment
from uniorch.hal.affinity import nearby_cores
from uniorch.hal.attempt import Attempt, ScriptAttempt
from uniorch.hal.files.relay import FileRelay
from uniorch.hal.interpreters import Interpreters, by_backend
from uniorch.hal.inventory import DEVICE_WAIT_SECONDS, DeviceHeldError, DeviceLocks, Inventory, with_health
from uniorch.hal.orders import Order
from uniorch.hal.profiles import measured, profiled
from uniorch.hal.training.attempt import TrainingAttempt
from uniorch.hal.training.launcher import Launcher
from uniorch.rpc.tasks import Lanes

CHECK_SECONDS = 300.0
HEALTH_SECONDS = 5.0
MAX_SETTLED_ATTEMPTS = 16
# Of each job, for a head that has yet to read their last events.
MAX_REPLACED_ATTEMPTS = 8


class Agent:
    """One node's devices, and each job's newest attempt. ``folder`` holds locks and the scripts' working folders.

    Its processes carry its ``mark``, by which the next agent knows them.
    """

    def __init__(
        self,
        inventory: Inventory,
        backends: Mapping[str, ChipBackend],
        folder: Path,
        interpreters: Interpreters | None = None,
        relay: FileRelay | None = None,
        mark: str = "",
    ) -> None:
        self.node = inventory.node
        self.attempts: dict[str, Attempt] = {}
        self._throttles, self._backends, self._folder = inventory.throttles, backends, folder
        self._interpreters = interpreters or Interpreters(backends, inventory.pythons)
        self._busy, self._locks = asyncio.Lock(), DeviceLocks(folder / "devices")
        self._launcher = Launcher(
            self.node.name,
            lambda: self.node.devices,
            self._throttles,
            self._interpreters,
            self._locks,
            self._busy,
            relay,
            mark,
        )
        self._replaced: dict[str, list[Attempt]] = {}
        self._closed, self._mark = False, mark
        self._script_starts = Lanes(1)

    async def profile(self, *, refresh: bool = False) -> Node:
        """The node with its devices measured, but for those that have a problem or no torch."""
        async with self._busy:
            await self._examine()
            node = await profiled(self.node, self._throttles, self._interpreters, refresh=refresh)
            self.node = replace(self.node, devices=node.devices)
        return self.node

    async def check(self, name: str) -> None:
        """Raises the reason why a device that no job should hold is of no use."""
        await self._examine()
        if (device := next((each for each in self.node.devices if each.id == name), None)) is None:
            return
        if device.problem:
            raise UniOrchError(device.problem)
        with await self._lock(device, 1.0):
            if "torch" in (await self._interpreters.environment([device])).packages:
                try:
                    work = measured(device, self._throttles.get(name, 1.0), self._interpreters)
                    await asyncio.wait_for(work, CHECK_SECONDS)
                except asyncio.TimeoutError:
                    raise UniOrchError(f"{name} does not finish a small computation in {CHECK_SECONDS:g} s") from None

    async def releases_of(self, package: str) -> list[str]:
        """In the Pythons of this node's devices."""
        found = [await self._interpreters.environment(each) for each in by_backend(self.node.devices).values()]
        return [each.packages[package] for each in found if package in each.packages]

    async def watch_health(self) -> None:
        while True:
            await self._examine()
            await asyncio.sleep(HEALTH_SECONDS)

    async def start(self, order: Order, archive: Path | None = None) -> Attempt:
        """A training job's attempt is under way at once, and its workers start behind it."""
        devices = self._devices_of(order)
        order.account()
        if not re.fullmatch(r"\w[\w.-]{0,63}", order.job_id):
            raise InputError(f"'{order.job_id:.80}' is not a job's id")
        if isinstance(order.work, Assignment):
            return self._start_training(order)
        async with self._script_starts[order.job_id]:
            return self._repeated(order) or await self._start_script(order, devices, archive)

    def attempt(self, job_id: str, number: int) -> Attempt:
        attempt = self.attempts.get(job_id)
        if attempt is None or attempt.order.attempt < number:
            raise NotFoundError(f"node '{self.node.name}' does not run attempt {number} of job {job_id}")
        if attempt.order.attempt > number:
            raise StaleAttemptError(f"job {job_id} is at attempt {attempt.order.attempt}, not {number}")
        return attempt

    async def to_watch(self, job_id: str, number: int) -> Attempt:
        """Also one that was replaced lately. A script's start that is under way finishes first."""
        for attempt in self._replaced.get(job_id, ()):
            if attempt.order.attempt == number:
                return attempt
        with suppress(NotFoundError):
            return self.attempt(job_id, number)
        async with self._script_starts[job_id]:
            return self.attempt(job_id, number)

    async def stop(self, job_id: str, number: int) -> None:
        """Also ends an earlier attempt, on a node that never heard of this one."""
        if job_id not in self.attempts or isinstance(self.attempts[job_id], ScriptAttempt):
            with suppress(NotFoundError):
                await self.to_watch(job_id, number)
        if attempt := self.attempts.get(job_id):
            self.attempt(job_id, min(number, attempt.order.attempt)).stop()
            for each in (*self._replaced.get(job_id, ()), attempt):
                await each.ended.wait()
            attempt.settled = True

    async def aclose(self) -> None:
        self._closed = True
        for attempt in self.attempts.values():
            attempt.stop(abandon=True)
        every = itertools.chain(self.attempts.values(), *self._replaced.values())
        await asyncio.gather(*(attempt.ended.wait() for attempt in every))

    def _repeated(self, order: Order) -> Attempt | None:
        if self._closed:
            raise UnavailableError(f"the agent of node '{self.node.name}' is stopping")
        earlier = self.attempts.get(order.job_id)
        return self.attempt(order.job_id, order.attempt) if earlier and earlier.order.attempt >= order.attempt else None

    def _start_training(self, order: Order) -> Attempt:
        if attempt := self._repeated(order):
            if isinstance(attempt, TrainingAttempt):
                attempt.repeat(order)
            return attempt
        attempt = TrainingAttempt(order, self._launcher)
        attempt.begin(self.attempts.get(order.job_id))
        self._keep(attempt)
        return attempt

    async def _start_script(self, order: Order, devices: list[Device], archive: Path | None) -> Attempt:
        if earlier := self.attempts.get(order.job_id):
            earlier.stop()
        async with self._busy:
            await self._interpreters.check(devices, None)
        by_backend = {
            name: self._backends[name].worker_environment([d for d in devices if d.backend == name])
            for name in {device.backend for device in devices}
        }
        pythons = {device.id: self._interpreters.python(device) for device in devices}
        environments = {device.id: by_backend[device.backend] for device in devices}
        cores = await asyncio.to_thread(nearby_cores, self.node.devices, self._backends)
        home = Path(account.pw_dir, ".local/state/uniorch") if (account := order.account()) else self._folder
        work_folder = home / "work" / self.node.name / order.job_id
        attempt = ScriptAttempt(order, self.node.name, self._throttles, self._mark)
        with ExitStack() as stack:
            try:
                locks = [stack.enter_context(await self._lock(each, DEVICE_WAIT_SECONDS)).fileno() for each in devices]
                await attempt.start(pythons, environments, cores, locks, work_folder, archive)
            except DeviceHeldError as error:
                attempt.fail(error.failure)
            except BaseException:
                attempt.tree.discard()
                raise
        self._keep(attempt)
        return attempt

    def _keep(self, attempt: Attempt) -> None:
        for job_id in [job_id for job_id, each in self.attempts.items() if each.settled][:-MAX_SETTLED_ATTEMPTS]:
            del self.attempts[job_id]
            self._replaced.pop(job_id, None)
        job_id = attempt.order.job_id
        if earlier := self.attempts.get(job_id):
            replaced = [*self._replaced.get(job_id, ()), earlier]
            lingering = [each for each in replaced[:-MAX_REPLACED_ATTEMPTS] if not each.ended.is_set()]
            self._replaced[job_id] = lingering + replaced[-MAX_REPLACED_ATTEMPTS:]
        self.attempts[job_id] = attempt

    async def _examine(self) -> None:
        found = await self._interpreters.describe(await asyncio.to_thread(with_health, self.node, self._backends))
        # The devices may have been measured meanwhile.
        devices = (replace(new, profile=old.profile) for new, old in zip(found.devices, self.node.devices, strict=True))
        self.node = replace(self.node, devices=tuple(devices))

    def _devices_of(self, order: Order) -> list[Device]:
        own = {device.id: device for device in self.node.devices}
        wanted = [device.id for device in order.devices_on(self.node.name)]
        # An attempt in place may only take a node's last workers away.
        in_place = isinstance(order.work, Assignment) and (order.work.in_place or order.job_id in self.attempts)
        if not (wanted or in_place) or not set(wanted) <= own.keys():
            raise InputError(f"the plan asks node '{self.node.name}' for {wanted}, but it has {list(own)}")
        return [own[device] for device in wanted]

    async def _lock(self, device: Device, seconds: float) -> IO[bytes]:
        if lock := await self._locks.take(device, seconds):
            return lock
        raise DeviceHeldError(device.id)
