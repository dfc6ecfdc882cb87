"""The worker's end of the agent's socket. Under a user's own torchrun there is no agent, and progress is printed."""

from __future__ import annotations

import os
import socket
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING

from uniorch.core.errors import StaleAttemptError
from uniorch.core.worker_protocol import (
    DESCRIPTORS_VARIABLE,
    HEARTBEAT_SECONDS,
    SOCKET_VARIABLE,
    Assignment,
    Directive,
    Hello,
    InferenceReport,
    Joined,
    Message,
    Phase,
    Ready,
    Saved,
    StandbyReady,
    StepReport,
    decode,
    encode,
    progress_line,
)
from uniorch.train.agent_link.progress import Progress, main_thread_activity, offer_stacks
from uniorch.train.agent_link.store import AttemptStore

if TYPE_CHECKING:
    import torch.distributed as dist


class SupersededError(StaleAttemptError):
    """A newer assignment has arrived."""


class AgentLink:
    """``directive`` is the newest of the present attempt. ``superseded`` says that a newer assignment waits."""

    def __init__(self) -> None:
        self.directive = Directive()
        self.superseded = False
        self._sending, self._changed = threading.Lock(), threading.Condition()
        self._socket: socket.socket | None = None
        self._listeners: socket.socket | None = None
        self._progress = Progress()
        self._callbacks: list[Callable[[], object]] = []
        self._store: AttemptStore | None = None
        self._next: tuple[Assignment, AttemptStore] | None = None
        self._next_directive = Directive()
        if path := os.environ.get(SOCKET_VARIABLE):
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.connect(path)

    @property
    def connected(self) -> bool:
        return self._socket is not None

    def join(self, rank: int = -1) -> None:
        """From now on this process gets assignments, is watched for hangs, and ends if its agent does."""
        if not self._socket:
            return
        if descriptors := os.environ.pop(DESCRIPTORS_VARIABLE, ""):
            memory, listeners = map(int, descriptors.split())
            self._progress = Progress(memory)
            self._listeners = socket.socket(fileno=listeners)
            self._listeners.set_inheritable(False)
            offer_stacks()
        self.send(Hello(rank, os.getpid()))
        threading.Thread(target=self._listen, args=(self._socket,), name="agent", daemon=True).start()
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def next_assignment(self) -> Assignment:
        """Waits for one that this worker has not had, and skips all but the newest. It ends the last attempt's store.

        A worker that is no longer needed is killed while it waits. A member also gets torchrun's variables.
        """
        self.enter("idle")
        with self._changed:
            while self._next is None:
                self._changed.wait()
            assignment, self._store = self._next
            self._next = None
            self.directive = self._next_directive
            self.superseded = False
        self.enter("load")
        os.environ.update(_launch_variables(assignment))
        self.send(Joined(assignment.attempt))
        return assignment

    def on_superseded(self, callback: Callable[[], object]) -> None:
        """Calls it on another thread when a newer assignment arrives, and before :meth:`next_assignment` returns."""
        self._callbacks.append(callback)

    def store(self, timeout: timedelta) -> dist.Store:
        """The present attempt's store, for any member. A newer assignment makes this, and every call on it, raise."""
        assert self._store is not None
        store = self._store.open(timeout)
        if store is None:
            raise SupersededError("a newer attempt has begun")
        return store

    def enter(self, phase: Phase) -> None:
        """Begins a phase, which lasts until the next. Each step is one. It costs no system call."""
        self._progress.enter(phase)

    def tick(self) -> None:
        """Shows progress within a phase, such as a micro-batch or a loaded tensor. Any thread may call it."""
        self._progress.tick()

    def tick_unless_stepping(self) -> None:
        """For work that may run beside the steps, whose ticks would hide a hang in one."""
        self._progress.tick_unless_stepping()

    def check(self) -> None:
        """Ticks, and raises if a newer assignment has arrived."""
        self._progress.tick()
        if self.superseded:
            raise SupersededError("a newer attempt has begun")

    def ready(self, rank: int) -> None:
        self.send(Ready(rank, os.getpid()))

    def stand_by(self) -> None:
        """Says that a standby has warmed up, or that a leaver's state is no longer needed."""
        self.send(StandbyReady())

    def send(self, message: Message) -> None:
        if self._socket:
            with self._sending, suppress(OSError):
                self._socket.sendall(encode(message))
        elif isinstance(message, StepReport | Saved | InferenceReport):
            with suppress(OSError):  # A closed terminal must not keep the job from saving.
                print(progress_line(message), flush=True)

    def _listen(self, connection: socket.socket) -> None:
        try:
            with suppress(ConnectionError):
                for line in connection.makefile("rb"):
                    if not line.endswith(b"\n"):
                        break
                    with self._changed:
                        self._take(decode(line))
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _take(self, message: Message) -> None:
        if isinstance(message, Directive):
            self._next_directive = message
            if self._next is None:
                self.directive = message
        elif isinstance(message, Assignment):
            if self._next:
                self._next[1].close()
            elif self._store:
                self.superseded = True
                for callback in self._callbacks:
                    callback()
                self._store.close()
            self._next = message, AttemptStore(message, self._listener_for(message))
            self._next_directive = Directive()
            self._changed.notify_all()

    def _listener_for(self, assignment: Assignment) -> int | None:
        """The agent has bound it, and sent it just ahead of the assignment."""
        if assignment.rank != 0 or self._listeners is None:
            return None
        [listener] = socket.recv_fds(self._listeners, 1, 1)[1]
        os.set_inheritable(listener, False)
        return listener

    def _beat(self) -> None:
        while True:
            time.sleep(HEARTBEAT_SECONDS / 2)
            self.send(main_thread_activity())


def _launch_variables(assignment: Assignment) -> dict[str, str]:
    """A factory may read them, as under a user's own torchrun. A standby is a world of its own."""
    rank, own = assignment.rank, assignment.device
    if rank is None or own is None:
        return {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(len(assignment.plan.devices)),
        "LOCAL_RANK": str(sum(device.node == own.node for device in assignment.members[:rank])),
        "LOCAL_WORLD_SIZE": str(sum(device.node == own.node for device in assignment.plan.devices)),
        "MASTER_ADDR": assignment.store_address,
        "MASTER_PORT": str(assignment.store_port),
    }
