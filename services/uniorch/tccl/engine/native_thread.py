"""The thread for blocking calls into native libraries."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future

import torch


class NativeThread:
    """The one thread that enters native libraries. HCCL requires that, and it keeps the engine free to watch peers."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], object], Future[None]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="tccl-native", daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], object]) -> Future[None]:
        future: Future[None] = Future()
        self._jobs.put((job, future))
        return future

    def close(self, timeout_seconds: float) -> None:
        self._jobs.put(None)
        self._thread.join(timeout_seconds)

    def _work(self) -> None:
        with torch.inference_mode():
            while (item := self._jobs.get()) is not None:
                job, future = item
                if future.set_running_or_notify_cancel():
                    try:
                        job()
                        future.set_result(None)
                    except Exception as error:
                        future.set_exception(error)
                del item, job, future
