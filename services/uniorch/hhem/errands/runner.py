"""``python -m uniorch.hhem.errands.runner MEMORY_BYTES MODULE...``: the process from which runners are forked.

It imports the modules once. For each socket that arrives on its standard input it forks a runner, which tells its pid
there and then answers errands. Each message is a pickle behind its length. All end when the head does.
"""

from __future__ import annotations

import gc
import importlib
import os
import pickle
import resource
import signal
import socket
import struct
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from uniorch.core.errors import UniOrchError
from uniorch.core.host.parentage import die_with_parent

LENGTH = struct.Struct("!Q")


def framed(value: Any) -> bytes:
    data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)) + data


def _answer(request: bytes) -> bytes:
    """A result and an error, of which an unforeseen one is only its traceback."""
    try:
        return framed((pickle.loads(request)(), None))
    except UniOrchError as error:
        return framed((None, error))
    except MemoryError:
        pass  # Leaving this block frees what the work held.
    except Exception:
        return framed((None, traceback.format_exc(-20)))
    return framed((None, MemoryError()))


def _serve(connection: socket.socket, memory_bytes: int) -> None:
    die_with_parent()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with suppress(ValueError):  # The head's own limit is lower.
        resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    connection.sendall(framed(os.getpid()))
    with connection.makefile("rb") as requests:
        while header := requests.read(LENGTH.size):
            answer = _answer(requests.read(*LENGTH.unpack(header)))
            die_with_parent()  # The kernel forgets it when an errand takes a team's rights.
            connection.sendall(answer)


def main(memory_bytes: int, modules: Sequence[str]) -> None:
    gc.disable()
    for name in modules:
        importlib.import_module(name)
    gc.freeze()  # So that the runners share these pages.
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    head = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(head, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    _serve(connection, memory_bytes)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
