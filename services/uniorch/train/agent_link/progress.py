"""What a worker shows the agent that watches it for hangs: its phase, what its main thread is in, and its stacks."""

from __future__ import annotations

import faulthandler
import mmap
import os
import sys
import threading
from types import FrameType

from uniorch.core.worker_protocol import PHASES, PROGRESS, STACK_SIGNAL, Heartbeat, Phase

_PHASE, _TICKS, _STEPS = range(3)
# Parts of the paths of the code in which a rank waits for others, and of that which compiles.
_WAITING = (
    "/uniorch/tccl/",
    "/uniorch/train/agent_link/store.py",
    "/uniorch/train/agent_link/device_read.py",
    "/torch/distributed/distributed_c10d.py",
)
_COMPILING = ("/torch/_dynamo/convert_frame.py", "/torch/_inductor/compile_fx.py", "/triton/compiler/")
_OUR_CODE, _AUTOGRAD = "/uniorch/train/", "/torch/autograd/graph.py"
_THREADING = ("/threading.py", "/concurrent/futures/_base.py")


class Progress:
    """The counters that the agent reads, in the memory of ``descriptor``. Without one, nobody reads them."""

    def __init__(self, descriptor: int = -1) -> None:
        self._counters = memoryview(mmap.mmap(descriptor, PROGRESS.size)).cast("q")
        if descriptor >= 0:
            os.close(descriptor)

    def enter(self, phase: Phase) -> None:
        self.tick()  # First, or the agent could hold the time of a long phase against the step after it.
        self._counters[_PHASE] = PHASES.index(phase)
        if phase == "step":
            self._counters[_STEPS] += 1

    def tick(self) -> None:
        self._counters[_TICKS] += 1

    def tick_unless_stepping(self) -> None:
        if PHASES[self._counters[_PHASE]] != "step":
            self.tick()


def main_thread_activity() -> Heartbeat:
    """Read from the stacks, so that a step pays nothing for it."""
    stacks = {thread: _files_in(frame) for thread, frame in sys._current_frames().items()}
    del stacks[threading.get_ident()]
    main = stacks.pop(threading.main_thread().ident or 0, [""])
    caller = next((file for file in main if not file.endswith(_THREADING)), "")
    # Our own code may wait for a helper thread, and a device's backward pass runs on another.
    delegated = (caller != main[0] and _OUR_CODE in caller) or caller.endswith(_AUTOGRAD)
    helpers = [files for files in stacks.values() if delegated and _passes_through(files, _OUR_CODE)]
    return Heartbeat(
        waiting=any(_passes_through(files, *_WAITING) for files in (main, *helpers)),
        compiling=any(_passes_through(files, *_COMPILING) for files in (main, *stacks.values())),
    )


def _files_in(frame: FrameType | None) -> list[str]:
    """The innermost first."""
    files = []
    while frame:
        files.append(frame.f_code.co_filename)
        frame = frame.f_back
    return files


def _passes_through(files: list[str], *parts: str) -> bool:
    return any(part in file for file in files for part in parts)


def offer_stacks() -> None:
    """Prints every thread's stack on the agent's signal, even while one of them holds the GIL."""
    faulthandler.register(STACK_SIGNAL, file=os.dup(2), all_threads=True)
