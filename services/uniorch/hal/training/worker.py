"""One training worker as its agent sees it, from its launch to its end, through any number of attempts."""

from __future__ import annotations

import asyncio
import logging
import socket
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from uniorch.core.cluster import Device
from uniorch.core.errors import InputError, UnavailableError, UniOrchError
from uniorch.core.worker_protocol import (
    REPORTED,
    STACK_SIGNAL,
    Assignment,
    Failure,
    Heartbeat,
    Hello,
    Joined,
    Message,
    Ready,
    Report,
    StandbyReady,
    explain_exit,
)
from uniorch.hal.attempt import Event, as_reported
from uniorch.hal.inventory import DeviceHeldError
from uniorch.hal.orders import Order
from uniorch.hal.processes import ProcessTree
from uniorch.hal.training.hangs import HangRule
from uniorch.hal.training.launcher import Launcher
from uniorch.hal.training.watch import Watch
from uniorch.rpc.tasks import in_background, spawn

# How long a worker gets to print its stacks.
STACK_SECONDS = 1.0

log = logging.getLogger(__name__)


class Employer(Protocol):
    """What a worker needs of an attempt."""

    order: Order

    def add(self, event: Event) -> None: ...
    def say(self, text: str, *, from_agent: bool = True) -> None: ...
    def role_of(self, device: Device) -> str: ...
    def name_of(self, device: Device) -> str: ...
    def brief(self, worker: WorkerProcess) -> None: ...
    def on_standby(self, worker: WorkerProcess) -> None: ...
    def on_end(self, worker: WorkerProcess, status: int, failure: Failure | None) -> None: ...
    def release(self, worker: WorkerProcess) -> None: ...
    async def room(self) -> None: ...


class WorkerProcess:
    """``attempts`` runs from the one that the worker is in, which gets its reports, to the newest, which decides.

    It has a ``pid`` once it has said hello. A ``standing_by`` worker is ready to join an attempt.
    """

    def __init__(self, device: Device, attempt: Employer, launcher: Launcher) -> None:
        assert isinstance(attempt.order.work, Assignment)
        self.device, self.attempts = device, [attempt]
        self.pid = 0
        self.standing_by = False
        self._told: Assignment | None = None
        self._throttle = launcher.throttles.get(device.id, 1.0)
        self._watch = Watch(HangRule(attempt.order.stall_seconds, attempt.order.work.job.hang_seconds, self._throttle))
        self._listeners, self._far_end = socket.socketpair()
        self._listeners.setblocking(False)
        self._last_report: tuple[Employer, Failure] | None = None
        self._dropped = False
        self.tree = ProcessTree({}, self._on_message, self._on_log, lambda: self.attempts[-1].room())
        descriptors = [self._watch.memory, self._far_end.fileno()]
        self._launch = asyncio.ensure_future(
            launcher.launch(self.tree, attempt.order, device, descriptors, lambda text: self.attempts[-1].say(text))
        )
        self._life = spawn(self._live())

    @property
    def overdue(self) -> bool:
        return len(self.attempts) == 1 and self._watch.rule.overdue

    def move_to(self, attempt: Employer) -> None:
        self.attempts.append(attempt)
        if not self.pid:
            self._join(attempt.order.attempt)

    def tell(self, assignment: Assignment, listener: socket.socket | None) -> None:
        """A standby that stays one is not disturbed."""
        if assignment.rank is None and self._told and (self._told.rank is None or self.standing_by):
            self._join(assignment.attempt)
            return
        self._told, self.standing_by = assignment, False
        if listener:
            with suppress(OSError):  # It has just died.
                socket.send_fds(self._listeners, [b"."], [listener.fileno()])
        self.tree.send(assignment)

    def drop(self, *, abandon: bool = False) -> None:
        """Kills it, frozen or not, and reports nothing of that. ``abandon`` does so as the agent's death would."""
        self._dropped = True
        if self.tree.starting:
            self._launch.add_done_callback(lambda _: self.tree.abandon() if abandon else self.tree.stop())
        else:
            self._launch.cancel()

    async def show_stacks(self) -> None:
        attempt = self.attempts[-1]
        name = attempt.name_of(self.device)
        if self._watch.sample.frozen or not self.pid:
            attempt.say(f"{name} cannot show its stack, since it {'is stopped' if self.pid else 'has not started'}")
            return
        attempt.say(f"the stack of {name} follows, with its main thread last")
        self.tree.signal(self.pid, STACK_SIGNAL)
        await asyncio.sleep(STACK_SECONDS)

    async def _live(self) -> None:
        try:
            await asyncio.wait([self._launch])
            self._far_end.close()
            if self._launch.cancelled():
                return
            if error := self._launch.exception():
                self._end(1, self._launch_failure(error))
                return
            self._watch.pid = await self.tree.command_pid()
            gone = asyncio.ensure_future(self.tree.wait())
            async with in_background(self._report_hangs()):
                status = await self.tree.command_status()
            self._end(status, self._exit_failure(status))
            await gone
        finally:
            self.tree.discard()
            self._watch.close()
            self._listeners.close()
            for attempt in self.attempts:
                attempt.release(self)

    async def _report_hangs(self) -> None:
        """Once in each attempt, since the head drops what it hears of one that it has just replaced."""
        reported_to = None
        while True:
            reason = await self._watch.until_hung()
            if self.attempts[-1] is not reported_to and not self._dropped:
                await self.show_stacks()
                reported_to = self.attempts[-1]
                if not self._dropped:
                    message = f"{reported_to.name_of(self.device)} {reason}"
                    reported_to.add(Failure(message, transient=True, device=self.device.id))

    def _end(self, status: int, failure: Failure | None) -> None:
        if not self._dropped:
            self._dropped = True
            self.attempts[-1].on_end(self, status, failure and replace(failure, device=self.device.id))

    def _launch_failure(self, error: BaseException) -> Failure:
        if isinstance(error, DeviceHeldError):
            return error.failure
        if not isinstance(error, UniOrchError | OSError):
            log.error("a worker could not start through a fault in the agent", exc_info=error)
        message = str(error) if isinstance(error, UniOrchError) else f"{self.device.id}: cannot start: {error}"
        transient = isinstance(error, UnavailableError | OSError)
        return Failure(message, bad_input=isinstance(error, InputError), transient=transient)

    def _exit_failure(self, status: int) -> Failure | None:
        attempt = self.attempts[-1]
        if status == 0:
            missed = Failure(f"{attempt.name_of(self.device)} ended before it could join", transient=True)
            return missed if len(self.attempts) > 1 else None
        failure = explain_exit(attempt.role_of(self.device), status, self.device.id)
        if status == REPORTED and self._last_report:
            reported_to, report = self._last_report
            return replace(failure, secondary=True) if reported_to is attempt else report
        return failure

    def _join(self, number: int) -> None:
        while len(self.attempts) > 1 and self.attempts[0].order.attempt < number:
            self.attempts.pop(0).release(self)

    def _on_log(self, text: str) -> None:
        self.attempts[-1].say(text, from_agent=False)

    def _on_message(self, message: Message) -> None:
        if isinstance(message, Heartbeat):
            self._watch.hear(message)
        elif isinstance(message, Joined):
            self._join(message.attempt)
        elif isinstance(message, Failure):
            self._last_report = self.attempts[0], (failure := as_reported(message, self.device.id))
            self.attempts[0].add(failure)
        elif isinstance(message, Report):
            self.attempts[0].add(message)
        elif self._dropped:
            return
        elif isinstance(message, Hello) and not self.pid:
            self.pid = self._watch.pid = message.pid
            self.attempts[-1].brief(self)
        elif isinstance(message, Ready):
            self.tree.throttle(self.pid, self._throttle)
        elif isinstance(message, StandbyReady) and len(self.attempts) == 1:
            self.standing_by = True
            self.attempts[0].on_standby(self)
