"""Background work of an asyncio service."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable
from concurrent import futures
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

log = logging.getLogger(__name__)
# The event loop itself holds a task only weakly.
_spawned: set[asyncio.Task[Any]] = set()


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """A task that nobody awaits. If it fails, the log says so."""

    def done(task: asyncio.Task[T]) -> None:
        _spawned.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a background task has failed", exc_info=error)

    _spawned.add(task := asyncio.ensure_future(work))
    task.add_done_callback(done)
    return task


@asynccontextmanager
async def in_background(*work: Coroutine[Any, Any, Any]) -> AsyncIterator[None]:
    """Runs ``work`` for as long as the block does."""
    tasks = list(map(spawn, work))
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def wait_at_most(event: asyncio.Event, seconds: float | None) -> None:
    """Before Python 3.12, ``asyncio.wait_for`` swallows a cancellation that comes together with the event."""
    waiting = asyncio.ensure_future(event.wait())
    try:
        await asyncio.wait([waiting], timeout=seconds)
    finally:
        waiting.cancel()


class Signal:
    """An event that can be set again and again. Wakes everyone who waits at that moment."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def wait(self, timeout_seconds: float | None = None) -> None:
        await wait_at_most(self._event, timeout_seconds)


class Lanes:
    """A semaphore for each key, such as a team, so that the work of one never queues behind another's."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._lanes: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()

    def __getitem__(self, key: Hashable) -> asyncio.Semaphore:
        return self._lanes.setdefault(key, asyncio.Semaphore(self._width))

    async def in_thread(self, key: Hashable, work: Callable[[], T]) -> T:
        """A thread cannot be cancelled. One that hangs keeps its place in the lane, but not the process from ending."""
        lane, loop, outcome = self[key], asyncio.get_running_loop(), futures.Future[T]()

        def run() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)
            with suppress(RuntimeError):  # The loop has ended.
                loop.call_soon_threadsafe(lane.release)

        await lane.acquire()
        outcome.set_running_or_notify_cancel()
        threading.Thread(target=run, daemon=True).start()
        return await asyncio.wrap_future(outcome)
