"""What a worker shows the agent that watches it for hangs: its phase, what its main thread is in, and its stacks."""

from __future__ import annotations

import faulthandler
import mmap
import os
import sys
import threading

from uniorch.core.worker_protocol import PHASES, PROGRESS, STACK_SIGNAL, Heartbeat, Phase

# Parts of the paths of the code in which a rank waits for others, and of that which compiles.
_WAITING = ("/uniorch/tccl/", "/uniorch/train/agent_link/store.py", "/torch/distributed/distributed_c10d.py")
_COMPILING = ("/torch/_dynamo/convert_frame.py", "/torch/_inductor/compile_fx.py", "/triton/compiler/")


class Progress:
    """The counters that the agent reads, in the memory of ``descriptor``. Without one, nobody reads them."""

    def __init__(self, descriptor: int = -1) -> None:
        self._memory = mmap.mmap(descriptor, PROGRESS.size)
        if descriptor >= 0:
            os.close(descriptor)
        self._phase = self._ticks = self._steps = 0

    def begin_attempt(self) -> None:
        self._steps = 0
        self.enter("load")

    def enter(self, phase: Phase) -> None:
        self._phase = PHASES.index(phase)
        if phase == "step":
            self._steps += 1
        self.tick()

    def tick(self) -> None:
        self._ticks += 1
        self._memory[:] = PROGRESS.pack(self._phase, self._ticks, self._steps)  # pack_into would zero it first.


def main_thread_activity() -> Heartbeat:
    """Read from its stack, so that a step pays nothing for it."""
    files = []
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame:
        files.append(frame.f_code.co_filename)
        frame = frame.f_back
    stack = "\n".join(files)
    return Heartbeat(any(part in stack for part in _WAITING), any(part in stack for part in _COMPILING))


def offer_stacks() -> None:
    """Prints every thread's stack on the agent's signal, even while one of them holds the GIL."""
    faulthandler.register(STACK_SIGNAL, file=os.dup(2), all_threads=True)
