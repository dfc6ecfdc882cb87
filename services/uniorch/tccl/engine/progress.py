"""Runs the outstanding calls of all groups.

Whoever holds the driver's lock runs them. That is the waiting caller where possible, which saves a blocking call two
thread switches; otherwise it is the progress thread, which also answers peers while no call is outstanding.
"""

from __future__ import annotations

import contextlib
import logging
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Hashable

import numpy as np

from uniorch.tccl.engine import signature
from uniorch.tccl.engine.call import Call, Steps
from uniorch.tccl.engine.group import Group
from uniorch.tccl.engine.peers import Peers
from uniorch.tccl.engine.spin import Spinner
from uniorch.tccl.engine.watchdog import TICK_SECONDS, Watchdog
from uniorch.tccl.errors import TcclError
from uniorch.tccl.reactor import Reactor

POLL_SECONDS = 1e-3
CLOSE_GRACE_SECONDS = 5.0

log = logging.getLogger(__name__)


class ProgressEngine:
    """The queues of outstanding calls. Calls with the same ``queue`` run in order, and all others at once."""

    def __init__(self, peers: Peers, watchdog: Watchdog, reactor: Reactor) -> None:
        self.rank = peers.rank
        self.reactor = reactor
        self.watchdog = watchdog
        self.peers = peers
        self._submitted: deque[Call] = deque()
        self._queues: dict[Hashable, deque[Call]] = {}
        self._driver = threading.Lock()
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._stopped: TcclError | None = None
        self.interrupted: TcclError | None = None
        self._closing = False
        self._tick_at = 0.0
        self._longest_sleep_seconds = math.inf
        self.unreported: TcclError | None = None
        """The failure of a call that its caller had already passed. The next call of any group raises it."""
        self._spinner = Spinner(reactor)
        self._thread = threading.Thread(target=self._progress, name="tccl-progress", daemon=True)
        self._thread.start()

    @property
    def running(self) -> bool:
        return self._stopped is None and self.interrupted is None

    def in_progress_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def submit(self, call: Call) -> None:
        """Queues a call. It runs once the caller waits for it or hands it over."""
        if error := self._stopped or self.interrupted:
            raise TcclError(str(error), error.ranks)
        self._submitted.append(call)

    def hand_over(self) -> None:
        """Has the submitted calls run in the background."""
        # A driver that is about to leave looks for work after it has let go of the lock, so nothing is missed.
        if self._driver.locked():
            self.reactor.wake()
        else:
            self._wake_ups.put(None)

    def interrupt(self, reason: str) -> None:
        """From any thread: fails every call of every group, and blames nobody."""
        self.interrupted = TcclError(reason)
        self._wake_ups.put(None)
        self.reactor.wake()

    def abort(self, group: Group, error: TcclError) -> None:
        def steps() -> Steps:
            self.watchdog.fail(group, error, group.started or 1)
            yield

        if self.running:
            call = Call(group, self.reactor, 0, b"", object())
            call.steps = steps()
            self.submit(call)
            self.wait(call)

    def wait(self, call: Call, timeout_seconds: float = math.inf) -> None:
        """Returns once the call is done or the time is up."""
        call.watched = True
        if call.done:
            return
        if self._driver.acquire(blocking=False):
            try:
                self._drive(call, time.monotonic() + timeout_seconds)
            finally:
                self._driver.release()
                if self._has_work():
                    self._wake_ups.put(None)
            return
        finished = threading.Lock()
        finished.acquire()
        call.when_done(finished.release)
        if self._submitted:
            self.hand_over()
        finished.acquire(timeout=min(timeout_seconds, threading.TIMEOUT_MAX))

    def close(self) -> None:
        """Gives outstanding collectives and unacknowledged messages a bounded time, and tells the peers."""
        if self.running:
            for call in [
                *self._submitted.copy(),
                *(call for calls in [*self._queues.values()] for call in calls.copy()),
            ]:
                if not call.receiving:
                    self.wait(call, CLOSE_GRACE_SECONDS)
                    if not call.done:
                        break
        self._closing = True
        self._wake_ups.put(None)
        self.reactor.wake()
        self._thread.join(CLOSE_GRACE_SECONDS)
        if self._driver.acquire(timeout=CLOSE_GRACE_SECONDS):
            try:
                if self._stopped is None and self.interrupted:
                    self._give_up(self.interrupted)
                if self._stopped is None:
                    self._stop(
                        TcclError(f"rank {self.rank} has shut TCCL down", [self.rank]), self.watchdog.last_failure
                    )
                self._linger()
            finally:
                self._driver.release()

    def forget(self) -> None:
        """Runs in a forked child, which has no progress thread."""
        self._driver = threading.Lock()
        self._stopped = TcclError("a forked child cannot use its parent's process group; call from the parent")

    def _has_work(self) -> bool:
        return bool(self._submitted or self._queues or self.reactor.writing)

    def _progress(self) -> None:
        while not self._closing and self._stopped is None:
            with contextlib.suppress(queue.Empty):
                self._wake_ups.get(timeout=TICK_SECONDS)
            while not self._closing and self._stopped is None and self._driver.acquire(blocking=False):
                try:
                    self._drive(None, math.inf)
                finally:
                    self._driver.release()
                if not self._has_work():
                    break
        # A rank that links to this one only after it has stopped must still hear its farewell.
        while not self._closing and self._stopped is not None:
            with self._driver, contextlib.suppress(Exception):
                self._cancel(self._stopped)
                self.reactor.dispatch(self.reactor.look())
            with contextlib.suppress(queue.Empty):
                self._wake_ups.get(timeout=TICK_SECONDS)

    @np.errstate(all="ignore")  # A sum may overflow, as it may in torch.
    def _drive(self, awaited: Call | None, deadline: float) -> None:
        """Runs until ``awaited`` is done; without one, until nothing is left to do."""
        reactor = self.reactor
        resting = False
        try:
            while not self._closing and self._stopped is None:
                if self.interrupted:
                    self._give_up(self.interrupted)
                    break
                moves = reactor.moves
                self._advance()
                if awaited is not None and awaited.done:
                    break
                now = time.monotonic()
                if now >= self._tick_at:
                    self._tick_at = now + TICK_SECONDS
                    native = [call for group in [*self.watchdog.groups.values()] for call in group.calls_in_library()]
                    self.watchdog.tick([*native, *(calls[0] for calls in self._queues.values())])
                    reactor.flush()
                    continue
                if now >= deadline:
                    break
                resting = True
                events = reactor.look() if awaited is None or reactor.moves != moves else self._spinner.look(now)
                resting = False
                if not events and reactor.moves == moves:
                    reactor.dispatch(events)
                    reactor.flush()
                    if reactor.moves != moves:
                        continue
                    if awaited is None and not self._has_work():
                        break
                    resting = not reactor.polled
                    events = reactor.sleep(min(self._tick_at, deadline, now + self._longest_sleep_seconds) - now)
                    resting = False
                reactor.dispatch(events)
            if reactor.owing:
                reactor.flush()
        except BaseException as error:
            if resting:  # A signal's handler raised while nothing was half done, so the calls can go on.
                raise
            reason = f"rank {self.rank} was interrupted in a collective by {error!r}"
            self._stop(TcclError(reason, [self.rank]), reason)
            if awaited is not None:
                raise
            log.exception("TCCL's progress thread has stopped")
        if self._closing or self._stopped is not None:
            self._cancel(self._stopped or TcclError(f"rank {self.rank} has shut TCCL down", [self.rank]))

    def _advance(self) -> None:
        queues = self._queues
        self._longest_sleep_seconds = math.inf
        while self._submitted:
            call = self._submitted.popleft()
            queues.setdefault(call.queue, deque()).append(call)
        for key, calls in [*queues.items()]:
            while calls and self._step(calls[0]):
                calls.popleft()
            if not calls:
                del queues[key]

    def _step(self, call: Call) -> bool:
        """Resumes one call. Returns whether it has ended."""
        group = call.group
        error = None
        call.waiting_for.clear()
        call.polling = False
        if call.number > group.started:
            group.started = call.number
            error = self.watchdog.verdict(call) if group.failure else None
        try:
            if error is None and next(call.steps, True):
                self.reactor.moves += 1
                call.finish()
                return True
        except TcclError as raised:
            error = raised
        except Exception as raised:
            error = TcclError(f"{signature.describe(call.stamp)} failed on rank {self.rank}: {raised!r}", [self.rank])
            error.__cause__ = raised
        if call.polling:
            self._longest_sleep_seconds = POLL_SECONDS
        error = error or self.watchdog.verdict(call)
        if error is None:
            return False
        self.watchdog.fail(group, error, call.number)
        self._abandon(call, error)
        return True

    def _abandon(self, call: Call, error: TcclError) -> None:
        call.steps.close()
        for peer in call.group.connected_peers().values():
            peer.link.detach()
        self.reactor.moves += 1
        call.finish(error)

    def _cancel(self, error: TcclError) -> None:
        while self._submitted:
            self._abandon(self._submitted.popleft(), error)
        while self._queues:
            for call in self._queues.popitem()[1]:
                if not call.done:
                    self._abandon(call, error)

    def _stop(self, error: TcclError, reason: str) -> None:
        self._stopped = error
        self._cancel(error)
        self.peers.say_farewell(reason)

    def _give_up(self, error: TcclError) -> None:
        for group in [*self.watchdog.groups.values()]:
            group.failure = group.failure or error
            group.calls_in_library()  # A library that is asked about a failed group aborts its calls.
        self._stop(error, str(error))

    def _linger(self) -> None:
        deadline = time.monotonic() + (0 if self.interrupted else CLOSE_GRACE_SECONDS)
        while time.monotonic() < deadline and not all(p.gone or p.link.drained for p in self.peers.linked.values()):
            self.reactor.flush()
            self.reactor.dispatch(self.reactor.sleep(TICK_SECONDS))
