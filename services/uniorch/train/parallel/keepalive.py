"""Keeps a collective's deadline from ending a job while one of its ranks is still loading."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress

import torch
import torch.distributed as dist

from uniorch.train.parallel.host_group import host_group

ROUND_SECONDS = 5.0


@contextmanager
def peers_kept_waiting() -> Iterator[None]:
    """Collective. All ranks leave together, however long one of them works inside, where it may call no collective.

    A rank answers its peers only while its thread gets on. One that hangs, on a dead file system say, still meets
    the deadline.
    """
    group, done = host_group(), threading.Event()
    outcome: Future[None] = Future()
    cpu_clock = time.pthread_getcpuclockid(threading.get_ident())

    def answer() -> None:
        try:
            while True:
                cpu_seconds = time.clock_gettime(cpu_clock)
                if not done.wait(ROUND_SECONDS) and time.clock_gettime(cpu_clock) == cpu_seconds:
                    continue
                if outcome.cancelled():
                    return
                all_done = torch.tensor([int(done.is_set())])
                dist.all_reduce(all_done, dist.ReduceOp.MIN, group)
                if all_done:
                    return outcome.set_result(None)
        except Exception as error:
            with suppress(InvalidStateError):  # It was cancelled.
                outcome.set_exception(error)

    threading.Thread(target=answer, name="keepalive", daemon=True).start()
    try:
        yield
    except BaseException:
        outcome.cancel()
        raise
    finally:
        done.set()
    outcome.result()
