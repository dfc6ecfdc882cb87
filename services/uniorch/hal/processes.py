"""A command under a keeper, with the local socket on which its workers talk to the agent."""

from __future__ import annotations

import asyncio
import json
import os
import pwd
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from uniorch.core.worker_protocol import SOCKET_VARIABLE, Directive, Hello, Message, Ready, decode, encode
from uniorch.rpc.state import TOKEN_VARIABLE

MAX_LOG_LINE_BYTES = 8192
MAX_MESSAGE_BYTES = 4 << 20
_MAX_SOCKET_FOLDER_CHARACTERS = 70  # A socket's whole path must fit in 108 bytes.
_PERSONAL_VARIABLES = ("XDG_", "HF_HOME", "HF_TOKEN", "SSH_", "SUDO_")


class ProcessTree:
    """A running command and all its descendants.

    ``folder`` is private to this user, holds whatever the command needs, and goes when the command ends.

    More output is read only when ``room`` has returned.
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
        self._workers: dict[int, asyncio.StreamWriter] = {}
        self._conversations: list[asyncio.Task[Any]] = []
        self._directive = Directive()

    async def start(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        *,
        locks: Sequence[int] = (),
        pass_fds: Sequence[int] = (),
        job_id: str = "",
        output: str = "",
        account: pwd.struct_passwd | None = None,
        **settings: Any,
    ) -> None:
        """The keeper holds ``locks`` and hands ``pass_fds`` on. If the agent dies, it corrects ``output``'s status.

        ``settings`` are for :func:`uniorch.hal.keeper.settle_in`. With an ``account``, the command runs as that user.
        """
        self._server = await asyncio.start_unix_server(self._converse, self.socket, limit=MAX_MESSAGE_BYTES)
        inherited = {name: value for name, value in os.environ.items() if name != TOKEN_VARIABLE}
        if account:
            inherited = {name: value for name, value in inherited.items() if not name.startswith(_PERSONAL_VARIABLES)}
            inherited |= {"HOME": account.pw_dir, "USER": account.pw_name, "LOGNAME": account.pw_name}
            for path in (*self.folder.iterdir(), self.folder):
                os.chown(path, account.pw_uid, account.pw_gid)
        own_fds = [*locks, *filter(None, [settings.get("archive_fd")])]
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
        settings |= {"job_id": job_id, "output": output, "user": account and account.pw_name}
        self._order(command=command, pass_fds=pass_fds, folder=str(self.folder), **settings)

    def direct(self, directive: Directive) -> None:
        self._directive = directive
        if first := self._workers.get(0):
            first.write(encode(directive))

    def warn(self) -> None:
        """Sends SIGTERM to the command alone."""
        self._order(warn=True)

    def stop(self) -> None:
        self._order(stop=True)

    def abandon(self) -> None:
        """Stops the command as the agent's death would."""
        assert self._keeper.stdin is not None
        self._keeper.stdin.close()

    async def wait(self) -> int:
        """Returns the exit status once every process is gone and all that they said has been passed on."""
        logs = asyncio.ensure_future(self._pump_logs())
        while self._keeper.returncode is None and not logs.done():  # Process.wait would also wait for the pipe.
            await asyncio.wait([logs], timeout=2)
        if self._keeper.returncode is not None and self._keeper.returncode < 0:
            await asyncio.to_thread(self._kill_orphans)
        status = await self._keeper.wait()
        await asyncio.wait([logs], timeout=60 if self._room else 5)
        await asyncio.wait([logs, *self._conversations], timeout=5)
        self._server.close()
        shutil.rmtree(self.folder, ignore_errors=True)
        return status

    def _order(self, **order: Any) -> None:
        assert self._keeper.stdin is not None
        if not self._keeper.stdin.is_closing():
            self._keeper.stdin.write(json.dumps(order).encode() + b"\n")

    async def _pump_logs(self) -> None:
        assert self._keeper.stdout is not None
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
        if task := asyncio.current_task():
            self._conversations.append(task)
        with suppress(ConnectionError, ValueError):  # A user's script can write anything to the socket.
            while (line := await reader.readline()).endswith(b"\n"):
                message = decode(line)
                if isinstance(message, Hello):
                    self._workers[message.rank] = writer
                    writer.write(encode(self._directive))
                elif isinstance(message, Ready) and (fraction := self._throttles.get(message.rank, 1.0)) < 1:
                    self._order(throttle=message.pid, fraction=fraction)
                self._on_message(message)
        writer.close()

    def _kill_orphans(self) -> None:
        """The keeper itself was killed. Its descendants are those that inherited the name of our socket."""
        orphans = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(SOCKET_VARIABLE) == self.socket:
                    process.kill()
                    orphans.append(process)
        psutil.wait_procs(orphans, timeout=5)
