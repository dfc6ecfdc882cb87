"""Network namespaces without names: one lasts as long as a process holds it, so none outlives its users."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

# The name of the one interface, besides loopback, in a team's namespace.
OVERLAY_INTERFACE = "overlay0"

_CLONE_NEWNET = 0x40000000

T = TypeVar("T")


class Namespace:
    """A new, empty network namespace. Other processes of this user enter it through ``path``."""

    def __init__(self) -> None:
        def create() -> int:
            _call("unshare", _CLONE_NEWNET)
            return os.open("/proc/thread-self/ns/net", os.O_RDONLY)

        self._descriptor = _in_own_thread(create)
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"

    def close(self) -> None:
        os.close(self._descriptor)


def enter(path: str) -> None:
    """Moves the calling thread, and whatever it starts from now on, into a network namespace."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _call("setns", descriptor, _CLONE_NEWNET)
    finally:
        os.close(descriptor)


def inside(path: str, work: Callable[[], T]) -> T:
    """A socket or a process that ``work`` makes stays in that namespace."""

    def there() -> T:
        enter(path)
        return work()

    return _in_own_thread(there)


def _in_own_thread(work: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def _call(function: str, *arguments: int) -> None:
    """The ``os`` module has these only from Python 3.12."""
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
