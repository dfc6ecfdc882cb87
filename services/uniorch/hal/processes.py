"""A command under a keeper, with the local socket on which its workers talk to the agent."""

from __future__ import annotations

import asyncio
import json
import os
import pwd
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import psutil

from uniorch.core.formats.file_relay import GREETING
from uniorch.core.worker_protocol import SOCKET_VARIABLE, Directive, Hello, Message, Ready, decode, encode
from uniorch.rpc.state import TOKEN_VARIABLE

MAX_LOG_LINE_BYTES = 8192
MAX_MESSAGE_BYTES = 4 << 20
# A command's socket closes with it, unless a descendant has inherited that.
LAST_WORDS_SECONDS = 0.1
_MAX_SOCKET_FOLDER_CHARACTERS = 70  # A socket's whole path must fit in 108 bytes.
_PERSONAL_VARIABLES = ("XDG_", "HF_HOME", "HF_TOKEN", "SSH_", "SUDO_")

Conversation = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


class ProcessTree:
    """A running command and all its descendants.

    ``folder`` is private to this user, holds whatever the command needs, and goes when the command ends.

    More output is read only when ``room`` has returned. Once it is ``starting``, only :meth:`stop` can end it.
    """

    def __init__(
        self,
        throttles: Mapping[int, float],
        on_message: Callable[[Message], None],
        on_log: Callable[[str], None],
        room: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        short = len(tempfile.gettempdir()) <= _MAX_SOCKET_FOLDER_CHARACTERS
        self.folder = Path(tempfile.mkdtemp(prefix="uniorch-", dir=None if short else "/tmp"))
        self.socket = str(self.folder / "agent.sock")
        self._throttles, self._on_message, self._on_log = throttles, on_message, on_log
        self._room = room
        self.starting = False
        self._server: asyncio.Server | None = None
        self._keeper: asyncio.subprocess.Process | None = None
        self._news = asyncio.StreamReader()
        self._first: tuple[asyncio.StreamWriter, asyncio.Task[Any]] | None = None
        self._throttled: set[int] = set()
        self._conversations: set[asyncio.Task[Any]] = set()

    async def start(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        *,
        locks: Sequence[int] = (),
        pass_fds: Sequence[int] = (),
        account: pwd.struct_passwd | None = None,
        relay: Conversation | None = None,
        **settings: Any,
    ) -> None:
        """The keeper holds ``locks`` and hands ``pass_fds`` on.

        ``settings`` are for :mod:`uniorch.hal.keeper`. With an ``account``, the command runs as that user.
        ``relay`` takes the connections that ask for files.
        """
        self.starting = True
        self._relay = relay
        self._server = await asyncio.start_unix_server(self._converse, self.socket, limit=MAX_MESSAGE_BYTES)
        inherited = {name: value for name, value in os.environ.items() if name != TOKEN_VARIABLE}
        if account:
            inherited = {name: value for name, value in inherited.items() if not name.startswith(_PERSONAL_VARIABLES)}
            inherited |= {"HOME": account.pw_dir, "USER": account.pw_name, "LOGNAME": account.pw_name}
            for path in (*self.folder.iterdir(), self.folder):
                os.chown(path, account.pw_uid, account.pw_gid)
        reading, writing = os.pipe()
        own_fds = [*locks, writing, *filter(None, [settings.get("archive_fd")])]
        try:
            protocol = asyncio.StreamReaderProtocol(self._news)
            await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, os.fdopen(reading, "rb", 0))
            self._keeper = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "uniorch.hal.keeper"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={**inherited, **environment, "PYTHONUNBUFFERED": "1", SOCKET_VARIABLE: self.socket},
                cwd=self.folder,  # With -m, a tokenize.py in the user's folder would be imported in place of Python's.
                pass_fds=(*own_fds, *pass_fds),
                start_new_session=True,  # Ctrl-C is for the CLI, which has the workers save first.
            )
        finally:
            os.close(writing)
        settings |= {"news_fd": writing, "user": account and account.pw_name}
        self._order(command=command, pass_fds=pass_fds, folder=str(self.folder), **settings)

    def send(self, message: Message) -> None:
        """To the first process that has said hello."""
        if self._first and not self._first[0].is_closing():
            self._first[0].write(encode(message))

    def throttle(self, pid: int, fraction: float) -> None:
        if fraction < 1 and pid not in self._throttled:
            self._throttled.add(pid)
            self._order(pid=pid, throttle=fraction)

    def signal(self, pid: int, number: int) -> None:
        """Goes through the keeper, which knows whether that process is one of its own."""
        self._order(pid=pid, signal=number)

    def answer_for(self, output: str, job_id: str, attempt: int) -> None:
        """If the agent dies, the keeper corrects that attempt's status in ``output``, unless that is empty."""
        self._order(output=output, job_id=job_id, attempt=attempt)

    def warn(self) -> None:
        """Sends SIGTERM to the command alone."""
        self._order(warn=True)

    def stop(self) -> None:
        self._order(stop=True)
        self._thaw_keeper()

    def abandon(self) -> None:
        """Stops the command as the agent's death would."""
        if self._keeper and self._keeper.stdin:
            self._keeper.stdin.close()
            self._thaw_keeper()

    async def command_pid(self) -> int:
        """0 if it could not start."""
        return int(await self._news.readline() or 0)

    async def command_status(self) -> int:
        """After :meth:`command_pid`: the exit status or minus the signal, without waiting for any descendant."""
        assert self._keeper is not None
        line = await self._news.readline()
        while not line and self._keeper.returncode is None:
            await asyncio.sleep(0.005)
        if self._first:
            await asyncio.wait([self._first[1]], timeout=LAST_WORDS_SECONDS)
        return int(line) if line else self._keeper.returncode or 1

    async def wait(self) -> int:
        """Returns the exit status once every process is gone and all that they said has been passed on."""
        assert self._keeper is not None
        logs = asyncio.ensure_future(self._pump_logs())
        while self._keeper.returncode is None and not logs.done():  # Process.wait would also wait for the pipe.
            await asyncio.wait([logs], timeout=2)
        if self._keeper.returncode is not None and self._keeper.returncode < 0:
            await asyncio.to_thread(self._kill_orphans)
        status = await self._keeper.wait()
        await asyncio.wait([logs], timeout=60 if self._room else 5)
        await asyncio.wait([logs, *self._conversations], timeout=5)
        self.discard()
        return status

    def discard(self) -> None:
        """Frees what a command that has ended, or never started, leaves behind."""
        if self._server:
            self._server.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _order(self, **order: Any) -> None:
        if self._keeper and self._keeper.stdin and not self._keeper.stdin.is_closing():
            self._keeper.stdin.write(json.dumps(order).encode() + b"\n")

    async def _pump_logs(self) -> None:
        assert self._keeper is not None and self._keeper.stdout is not None
        pending = b""
        while block := await self._keeper.stdout.read(MAX_LOG_LINE_BYTES):
            *lines, pending = (pending + block).replace(b"\r", b"\n").split(b"\n")
            if len(pending) >= MAX_LOG_LINE_BYTES:
                lines, pending = [*lines, pending], b""
            for line in filter(bytes.strip, lines):
                self._on_log(line.decode(errors="replace"))
            if self._room:
                await self._room()
        if pending.strip():
            self._on_log(pending.decode(errors="replace"))

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._conversations.add(task)
        task.add_done_callback(self._conversations.discard)
        with closing(writer), suppress(ConnectionError, ValueError):  # A user's script can write anything to it.
            while (line := await reader.readline()).endswith(b"\n"):
                if line == GREETING and self._relay:
                    self._conversations.discard(task)  # It may outlast the command.
                    return await self._relay(reader, writer)
                message = decode(line)
                if isinstance(message, Hello):
                    self._first = self._first or (writer, task)
                    writer.write(encode(Directive()))  # A script's rank waits for an answer.
                elif isinstance(message, Ready):
                    self.throttle(message.pid, self._throttles.get(message.rank, 1.0))
                self._on_message(message)

    def _thaw_keeper(self) -> None:
        if self._keeper and self._keeper.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self._keeper.pid, signal.SIGCONT)

    def _kill_orphans(self) -> None:
        """The keeper itself was killed. Its descendants are those that inherited the name of our socket."""
        orphans = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(SOCKET_VARIABLE) == self.socket:
                    process.kill()
                    orphans.append(process)
        psutil.wait_procs(orphans, timeout=5)
