"""Ctrl-C, and its equivalents from a batch system or a closed terminal."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Callable


def on_interrupt(handler: Callable[[], object]) -> None:
    loop = asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup means: carry on.
            loop.add_signal_handler(number, handler)
