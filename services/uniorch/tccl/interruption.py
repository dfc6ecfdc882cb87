"""How one thread ends what others wait for in TCCL, when a job regroups."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

from uniorch.tccl.errors import TcclError

T = TypeVar("T")


class Interruption:
    """Happens at most once, to everything that was started with one configuration."""

    def __init__(self) -> None:
        self._reason: futures.Future[str] = futures.Future()
        self._lock = threading.Lock()

    def trigger(self, reason: str) -> None:
        with self._lock:
            if not self._reason.done():
                self._reason.set_result(reason)

    def check(self) -> None:
        if self._reason.done():
            raise TcclError(self._reason.result())

    def subscribe(self, callback: Callable[[str], None]) -> None:
        """Calls back at once if it has happened already."""
        self._reason.add_done_callback(lambda reason: callback(reason.result()))

    def interruptibly(self, work: Callable[[], T]) -> T:
        """Does blocking ``work``, such as a wait in the store, on a thread that an interruption leaves behind."""
        outcome: futures.Future[T] = futures.Future()

        def run() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        self.check()
        threading.Thread(target=run, name="tccl-start", daemon=True).start()
        either: list[futures.Future[Any]] = [outcome, self._reason]
        futures.wait(either, return_when=futures.FIRST_COMPLETED)
        self.check()
        return outcome.result()
