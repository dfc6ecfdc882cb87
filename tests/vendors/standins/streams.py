"""The stand-in device's streams and events, and what it counts.

The work itself is done at once, but for a library's, which holds up the next operator that follows it. A stream
remembers which writes nobody has waited for. Touching those from another stream raises, where a device would race.
"""

import contextlib
import threading
import time
from collections import Counter

counts = Counter()
"""Of this process: "syncs", "reads", "bytes_to_host", "bytes_to_device" and "library_calls".

A sync is a wait of the host for the device that brings no value back, and a read is whatever brings one.
"""

_own = threading.local()
_lock = threading.RLock()
_streams = []


class Stream:
    """Its work is numbered. The host knows that it is done up to ``finished``, and ``follows`` is what it waits for."""

    def __init__(self, device=None, priority=0):
        self.queued, self.finished, self.follows = 0, 0, {}
        self.has_reached = lambda mark, seconds=0: True  # Only a library's calls take time.
        _streams.append(self)

    def synchronize(self):
        counts["syncs"] += 1
        finish(self.marks())

    def query(self):
        return _query(self.marks())

    def wait_stream(self, other):
        self.follow(other.marks())

    def wait_event(self, event):
        self.follow(event.marks)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def marks(self):
        with _lock:
            return {**self.follows, self: self.queued}

    def follow(self, marks):
        with _lock:
            for stream, mark in marks.items():
                self.follows[stream] = max(mark, self.follows.get(stream, 0))

    def touch(self, name, read, written):
        with _lock:
            for tensor in read:
                start, stop = _span(tensor)
                for (other, low, high), turn in _writes(tensor).items():
                    unordered = other is not self and turn > max(other.finished, self.follows.get(other, 0))
                    if unordered and low < stop and start < high:
                        raise RuntimeError(f"{name} races with a write on another stream")
            self.queued += 1
            for tensor in written:
                _writes(tensor)[(self, *_span(tensor))] = self.queued


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.marks, self._timing, self._at = {}, enable_timing, None

    def record(self, stream=None):
        self.marks, self._at = (stream or current_stream()).marks(), time.perf_counter()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        """Costs nothing, and is not counted, if the host already knows that the event has passed."""
        counts["syncs"] += not self._passed()
        finish(self.marks)

    def query(self):
        return _query(self.marks)

    def elapsed_time(self, end):
        if not (self._timing and end._timing and self._at and end._at):
            raise ValueError("both events must be recorded, and be made with enable_timing=True")
        if not (self._passed() and end._passed()):
            raise RuntimeError("both events must be completed before calculating elapsed time")
        return (end._at - self._at) * 1e3

    def _passed(self):
        return all(stream.finished >= mark for stream, mark in self.marks.items())


DEFAULT_STREAM = Stream()


def synchronize(device=None):
    counts["syncs"] += 1
    finish({stream: stream.queued for stream in _streams})


def reach(marks):
    for stream, mark in marks.items():
        while not stream.has_reached(mark, 1):
            pass


def _query(marks):
    if passed := all(stream.has_reached(mark) for stream, mark in marks.items()):
        finish(marks)
    return passed


def finish(marks):
    reach(marks)
    with _lock:
        for stream, mark in marks.items():
            stream.finished = max(stream.finished, mark)


def current_stream(device=None):
    return getattr(_own, "stream", DEFAULT_STREAM)


def set_stream(stream):
    _own.stream = stream


@contextlib.contextmanager
def on_stream(stream):
    before = current_stream()
    set_stream(stream)
    try:
        yield
    finally:
        set_stream(before)


def _writes(tensor):
    return vars(tensor.untyped_storage()).setdefault("writes", {})


def _span(tensor):
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) + 1
    return tensor.data_ptr(), tensor.data_ptr() + (reach * tensor.element_size() if tensor.numel() else 0)
