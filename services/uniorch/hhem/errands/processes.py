"""Errands in processes of their own, which have a memory limit and can be ended."""

from __future__ import annotations

import asyncio
import logging
import os
import pickle
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import psutil

from uniorch.core.errors import InputError, UnavailableError, UniOrchError
from uniorch.core.formats.units import format_bytes
from uniorch.hhem.errands import Bounds, Errands, runner

MAX_IDLE_RUNNERS = 4
# A runner that has worked longer at one errand may have grown, and is not kept.
REUSE_SECONDS = 2.0

T = TypeVar("T")

log = logging.getLogger(__name__)


class _Runner:
    """The head's end of one runner."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._process: psutil.Process | None = None

    @property
    def is_alive(self) -> bool:
        return not self._reader.at_eof()

    async def ask(self, work: Callable[[], Any]) -> tuple[Any, Any]:
        self._process = self._process or psutil.Process(await self._receive())
        self._writer.write(runner.framed(work))
        return await self._receive()

    def end(self) -> None:
        self._writer.close()
        with suppress(psutil.Error):
            for process in (self._process, *self._process.children(recursive=True)) if self._process else ():
                process.kill()

    async def _receive(self) -> Any:
        (length,) = runner.LENGTH.unpack(await self._reader.readexactly(runner.LENGTH.size))
        return pickle.loads(await self._reader.readexactly(length))


class ErrandProcesses(Errands):
    """A runner is killed at its errand's deadline, or when its caller leaves. The work lies in ``modules``."""

    def __init__(self, bounds: Bounds, modules: Sequence[str]) -> None:
        super().__init__(bounds)
        self._modules = modules
        self._parent: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._idle: list[_Runner] = []

    async def warm_up(self) -> None:
        self._way_to_parent()

    async def aclose(self) -> None:
        while self._idle:
            self._idle.pop().end()
        if self._parent:
            process, connection = self._parent
            connection.close()
            process.kill()
            process.wait()

    async def _run(self, doing: str, work: Callable[[], T]) -> T:
        own, began_at, reusable = None, time.monotonic(), False
        try:
            own = await self._take()
            result, error = await own.ask(work)
            reusable = time.monotonic() - began_at < REUSE_SECONDS and len(self._idle) < MAX_IDLE_RUNNERS
        except (asyncio.IncompleteReadError, OSError, psutil.Error):
            raise UnavailableError(f"{doing} was cut short; check that the head has memory left") from None
        finally:
            if own and reusable:
                self._idle.append(own)
            elif own:
                own.end()
        if error is None:
            return result
        if isinstance(error, MemoryError):
            limit = format_bytes(self.bounds.memory_bytes)
            raise InputError(f"{doing} needs over {limit} of memory, which is the head's limit; check the job's sizes")
        if isinstance(error, str):
            log.error("%s failed:\n%s", doing, error)
            raise UniOrchError(f"{doing} failed through a fault in the head; its administrator finds why in the log")
        raise error

    async def _take(self) -> _Runner:
        while self._idle:
            if (found := self._idle.pop()).is_alive:
                return found
            found.end()
        near, far = socket.socketpair()
        with far:
            socket.send_fds(self._way_to_parent(), [b"."], [far.fileno()])
        return _Runner(*await asyncio.open_unix_connection(sock=near))

    def _way_to_parent(self) -> socket.socket:
        if self._parent and self._parent[0].poll() is not None:
            self._parent[1].close()
            self._parent = None
        if self._parent is None:
            near, far = socket.socketpair()
            near.setblocking(False)
            with far:
                process = subprocess.Popen(
                    [sys.executable, "-m", runner.__name__, str(self.bounds.memory_bytes), *self._modules],
                    stdin=far.fileno(),
                    stdout=subprocess.DEVNULL,
                    cwd="/",  # With -m, Python would import modules from the working directory before its own.
                    env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
                    start_new_session=True,
                )
            self._parent = process, near
        return self._parent[1]
