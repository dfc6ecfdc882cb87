"""torch's handle on an outstanding call."""

from __future__ import annotations

import atexit
import math
import queue
import threading
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from uniorch.tccl.engine import signature
from uniorch.tccl.engine.call import Call
from uniorch.tccl.engine.progress import ProgressEngine
from uniorch.tccl.errors import TcclError


class _Callbacks:
    """The thread for futures.

    Completes futures, in order and away from the engine, since their callbacks may start collectives and wait.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._starting = threading.Lock()
        self.thread: threading.Thread | None = None
        atexit.register(self._close)

    def start(self) -> None:
        with self._starting:
            if self.thread is None or not self.thread.is_alive():
                self.thread = threading.Thread(target=self._work, name="tccl-futures", daemon=True)
                self.thread.start()

    def put(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            job()
            del job

    def _close(self) -> None:
        # Python kills a daemon thread that is inside torch at exit, and that aborts the process.
        if self.thread is not None:
            self._jobs.put(None)
            self.thread.join(1.0)


_callbacks = _Callbacks()


class TcclWork(dist.Work):
    """What a collective returns: a call that can be waited for."""

    _future: torch.futures.Future[list[torch.Tensor]] | None = None

    def __init__(self, engine: ProgressEngine, call: Call, outputs: list[torch.Tensor]) -> None:
        dist.Work.__init__(self)
        self._engine = engine
        self.call = call
        self._outputs = outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        """A ``timeout`` that passes raises, but leaves the call running."""
        call = self.call
        if not call.done:
            seconds = timeout.total_seconds() if timeout else math.inf
            self._engine.wait(call, seconds)
            if not call.done:
                ranks = sorted(peer.rank for peer in call.waiting_for.copy() or call.group.peers.values())
                awaited = ", ".join(f"rank {rank}" for rank in ranks)
                raise TcclError(
                    f"{signature.describe(call.stamp)} still waits for {awaited} after {seconds:g} s", ranks
                )
        if call.error is not None:
            raise TcclError(str(call.error), call.error.ranks) from call.error.__cause__
        return True

    def is_completed(self) -> bool:
        return self.call.done

    def is_success(self) -> bool:
        return self.call.done and self.call.error is None

    def exception(self) -> TcclError | None:
        return self.call.error

    def result(self) -> list[torch.Tensor]:
        return self._outputs

    def synchronize(self) -> None:
        """A call that has ended has also ended on the device."""

    def source_rank(self) -> int:
        if self.call.source_rank is None:
            raise ValueError("only a receive that has finished has a source rank")
        return self.call.source_rank

    _source_rank = source_rank

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        if self._future is None:
            call = self.call
            call.watched = True
            trigger: torch.futures.Future[None] = torch.futures.Future()
            # Only an exception that a callback raises reaches the C++ side of a future, where DDP waits.
            self._future = trigger.then(lambda _: self._outputs if self.wait() else [])
            if call.done or threading.current_thread() is _callbacks.thread:
                trigger.set_result(None)
            else:
                _callbacks.start()
                call.when_done(lambda: _callbacks.put(lambda: trigger.set_result(None)))
        return self._future
