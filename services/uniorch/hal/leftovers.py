"""The processes that an earlier agent of this node left behind, when it and their keepers died together."""

from __future__ import annotations

import hashlib
import logging
import signal
from contextlib import suppress
from pathlib import Path

import psutil

# Every process that an agent starts inherits this, and holds the agent's mark.
MARK_VARIABLE = "UNIORCH_AGENT"
END_SECONDS = 5.0

log = logging.getLogger(__name__)


def mark_of(lock: Path) -> str:
    """``lock`` is the file that only one agent holds at a time. Another container's, at the same path, is another."""
    status = lock.stat()
    return hashlib.sha256(f"{lock.resolve()} {status.st_dev} {status.st_ino}".encode()).hexdigest()[:32]


def end_leftovers(mark: str) -> None:
    """Blocks. A keeper that still lives is spared, since it cleans up once its command is gone."""
    own = {psutil.Process(), *psutil.Process().parents()}
    found: set[psutil.Process] = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(MARK_VARIABLE) == mark:
                found.update((process, *process.children(recursive=True)))
    for process in (found := found - own):
        with suppress(psutil.Error):
            process.send_signal(signal.SIGCONT if "uniorch.hal.keeper" in process.cmdline() else signal.SIGKILL)
    if found:
        log.warning("%d processes of an earlier agent are ended", len(found))
        psutil.wait_procs(list(found), timeout=END_SECONDS)
