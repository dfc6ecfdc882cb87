"""Real workers that outlive attempts, under a test that plays their agent and the head."""

import gc
import os
import secrets
import select
import signal
import socket
import sys
import tempfile
import threading
import time
from collections import deque
from dataclasses import replace
from pathlib import Path

import torch

from tests.support.ranks import PROCESSES, plan_for
from uniorch.core.worker_protocol import (
    DESCRIPTORS_VARIABLE,
    PROGRESS,
    SOCKET_VARIABLE,
    Assignment,
    Directive,
    Failure,
    Paused,
    decode,
    encode,
)
from uniorch.train import worker
from uniorch.train.agent_link import AgentLink

_WAIT_SECONDS = 120


class Crew:
    """The workers of one job, by the index of their device. ``prepare(index)`` runs first in each."""

    def __init__(self, settings, output, prepare=None):
        self.settings, self.output, self.attempt, self.heard = settings, output, 0, []
        self._prepare, self._workers, self._unread = prepare, {}, deque()
        self._folder = tempfile.TemporaryDirectory()
        self._job = plan_for(settings)[0]
        self._devices = plan_for({**settings, "layout": {"dp": 8}})[1].devices

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for index in list(self._workers):
            self.kill(index)
        self._folder.cleanup()

    def begin(self, layout, *, leavers=(), standbys=(), pause=False, order=None, absent=(), **changes):
        """Starts the next attempt. ``order`` lists the devices by rank, and the ``absent`` ones are not told of it."""
        plan = plan_for({**self.settings, "layout": layout, **changes})[1]
        devices = tuple(self._devices[index] for index in order) if order else plan.devices
        mirrors = tuple((rank + 1) % len(devices) for rank in range(len(devices))) if len(devices) > 1 else ()
        plan = replace(plan, devices=devices, recovery="peers" if mirrors else "checkpoint", mirrors=mirrors)
        self.attempt += 1
        self._unread.clear()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            assignment = Assignment(
                *(self._job, plan, str(self.output), False, "job-1", self.attempt),
                secret=secrets.token_hex(8),
                in_place=self.attempt > 1,
                leavers=tuple(self._devices[index] for index in leavers),
                store_address="127.0.0.1",
                store_port=listener.getsockname()[1],
            )
            for index in {*map(self._devices.index, assignment.members), *standbys} - set(absent):
                if index not in self._workers:
                    self._workers[index] = _Worker(Path(self._folder.name), index, self._prepare)
                self._workers[index].assign(replace(assignment, device=self._devices[index]), listener, pause)

    def step(self, layout, **options):
        """An attempt of one step. Returns that step."""
        self.begin(layout, pause=True, **options)
        return self.expect(Paused).step

    def expect(self, kind, index=None):
        """The present attempt's next message of that kind."""
        deadline = time.monotonic() + _WAIT_SECONDS
        while time.monotonic() < deadline:
            while self._unread:
                sender, message = self._unread.popleft()
                if isinstance(message, kind) and index in (None, sender):
                    return message
                assert not isinstance(message, Failure) or message.secondary, message
            self._listen()
        raise TimeoutError(f"no {kind.__name__} in attempt {self.attempt}, but {self.heard[-5:]}")

    def status(self, index):
        """Waits for that worker to end."""
        deadline, process = time.monotonic() + _WAIT_SECONDS, self._workers[index].process
        while process.exitcode is None and time.monotonic() < deadline:
            self._listen()
        assert process.exitcode is not None, self.heard[-5:]
        self._listen()
        self.kill(index)
        return process.exitcode

    def kill(self, index):
        self._workers.pop(index).end()

    def pid(self, index):
        return self._workers[index].process.pid

    def ask(self, index, question):
        """What that function returns in the worker."""
        pipe = self._workers[index].questions
        pipe.send(question)
        assert pipe.poll(_WAIT_SECONDS)
        return pipe.recv()

    def _listen(self):
        select.select([each.line for each in self._workers.values()], [], [], 0.02)
        for index, each in self._workers.items():
            for message in each.messages(self.attempt):
                self._unread.append((index, message))
                self.heard.append(message)


class _Worker:
    def __init__(self, folder, index, prepare):
        path, (self._listeners, theirs) = folder / secrets.token_hex(4), socket.socketpair()
        self.questions, asked = PROCESSES.Pipe()
        with socket.socket(socket.AF_UNIX) as server, theirs, asked:
            server.bind(str(path))
            server.listen()
            server.settimeout(_WAIT_SECONDS)
            self.process = PROCESSES.Process(target=_serve, args=(str(path), theirs, asked, index, prepare))
            self.process.start()
            self.line = server.accept()[0]
        self._unparsed, self._attempt = b"", 0

    def assign(self, assignment, listener, pause):
        if assignment.rank == 0:
            socket.send_fds(self._listeners, [b"l"], [listener.fileno()])
        self.line.sendall(encode(assignment) + encode(Directive(pause=pause)))

    def messages(self, attempt):
        try:
            self._unparsed += self.line.recv(1 << 20, socket.MSG_DONTWAIT)
        except (BlockingIOError, ConnectionError):
            return
        *lines, self._unparsed = self._unparsed.split(b"\n")
        for message in map(decode, lines):
            if message.kind == "joined":
                self._attempt = message.attempt
            if self._attempt == attempt and message.kind != "heartbeat":
                yield message

    def end(self):
        self.process.kill()
        self.process.join()
        for each in (self.line, self._listeners, self.questions):
            each.close()


def _serve(path, listeners, questions, index, prepare):
    memory = os.memfd_create("progress")
    os.ftruncate(memory, PROGRESS.size)
    os.environ.update({SOCKET_VARIABLE: path, DESCRIPTORS_VARIABLE: f"{memory} {listeners.detach()}"})
    torch.set_num_threads(1)
    if prepare:
        prepare(index)

    def answer():
        while True:
            questions.send(questions.recv()())

    threading.Thread(target=answer, daemon=True).start()
    status = worker.main()
    sys.stdout.flush()
    os._exit(status)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def belongings():
    """In a worker that is about to wait for its next attempt: how much it has of what could pile up."""
    main = threading.main_thread().ident
    while sys._current_frames()[main].f_back.f_code is not AgentLink.next_assignment.__code__:
        time.sleep(0.01)
    time.sleep(0.2)  # The threads that it does not wait for.
    gc.collect()
    objects = gc.get_objects()
    tensors = [each for each in objects if type(each) in (torch.Tensor, torch.nn.Parameter) and not each.is_meta]
    return {
        "threads": len(list(Path("/proc/self/task").iterdir())),
        "descriptors": len(list(Path("/proc/self/fd").iterdir())),
        "shared memory": Path("/proc/self/maps").read_text().count("memfd:"),
        "tensors": len(tensors),
        "hooks": sum(len(each._post_accumulate_grad_hooks or ()) for each in tensors),
        "groups": sum(issubclass(type(each), torch.distributed.ProcessGroup) for each in objects),
        "classes": sum(issubclass(type(each), type) for each in objects),
    }
