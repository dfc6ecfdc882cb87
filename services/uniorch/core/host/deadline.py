"""Calls into a plugin so that one that hangs, as drivers do, holds up nothing else."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from uniorch.core.errors import InputError, UniOrchError

T = TypeVar("T")

SECONDS_VARIABLE = "UNIORCH_PLUGIN_SECONDS"
DEFAULT_SECONDS = 30.0

_overdue: dict[str, threading.Thread] = {}


class PluginError(UniOrchError):
    """A plugin raised, tried to end the process, or did not answer in time."""


def within_deadline(name: str, work: Callable[[], T]) -> T:
    """A thread cannot be killed, so one that is late is left behind. Until it ends, calls of that name fail at once."""
    seconds = _seconds()
    late = PluginError(f"no answer within {seconds:g} s; if it is merely slow, raise {SECONDS_VARIABLE}")
    if name in _overdue and _overdue[name].is_alive():
        raise late
    outcome: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        _overdue[name] = thread
        raise late
    if (error := outcome.exception()) is not None:
        raise PluginError(explain(error)) from error
    return outcome.result()


def explain(error: BaseException) -> str:
    """On one line. Only our own errors are worded to stand without their type."""
    text = " ".join(str(error).split())
    return text if isinstance(error, UniOrchError) else f"{type(error).__name__}: {text:.500}"


def _seconds() -> float:
    text = os.environ.get(SECONDS_VARIABLE, "").strip()
    try:
        seconds = float(text or DEFAULT_SECONDS)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 3600:
        raise InputError(f"{SECONDS_VARIABLE}={text:.40} is not a time; give seconds, above 0 and up to 3600")
    return seconds
