"""``gc.freeze`` around large imports, so that a process starts sooner."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_frozen_imports() -> Iterator[None]:
    """Pauses the garbage collector for a block of large imports, then exempts what they made with ``gc.freeze``.

    A third of torch's import time is otherwise the collector searching it for garbage.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
