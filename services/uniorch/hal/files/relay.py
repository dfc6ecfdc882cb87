"""Passes a worker's calls about files on to the head.

The agent opens none of those files. So each has the owner and the mode that the team's user gives it, and no link that
a worker has left can lead the agent anywhere.
"""

from __future__ import annotations

import asyncio
import json
import os
import pwd
import subprocess
import sys
from contextlib import closing, suppress
from functools import partial
from typing import Any

from uniorch.core.data.file_cache import LIMIT_VARIABLE
from uniorch.core.errors import UniOrchError
from uniorch.core.formats.file_relay import CHUNK_BYTES, frame, refusal
from uniorch.rpc.channels import SLOW_CALL_SECONDS, Peers
from uniorch.rpc.convert import to_dict
from uniorch.v1 import files_pb2 as pb

_CALLS = {
    "locate": ("GetJobFiles", pb.GetJobFilesRequest),
    "read": ("ReadFile", pb.ReadFileRequest),
    "list": ("ListRun", pb.ListRunRequest),
    "write": ("WriteRun", pb.WriteRunRequest),
    "change": ("ChangeRun", pb.ChangeRunRequest),
}


class FileRelay:
    """The agent, and not the worker, says which job and node a call is for."""

    def __init__(self, peers: Peers, node: str) -> None:
        self._peers, self._node, self._token = peers, node, peers.state.token()
        self._sweeping = asyncio.Lock()

    async def converse(
        self,
        job_id: str,
        team: str,
        account: pwd.struct_passwd | None,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        """Serves the one request of a connection whose greeting has been read."""
        # A user's code can write anything to the socket.
        with closing(writer), suppress(ConnectionError, EOFError, ValueError, LookupError, TypeError, AttributeError):
            fields = json.loads(await reader.readline())
            if not 0 <= (count := fields.pop("data_bytes")) <= CHUNK_BYTES:
                return
            if count:
                fields["data"] = await reader.readexactly(count)
            method = fields.pop("method")
            if method == "sweep_after":
                with suppress(ConnectionError):
                    await reader.read(1)  # The worker keeps this connection for as long as it lives.
                await asyncio.shield(self._sweep(str(fields["folder"]), account))
                return
            call = pb.NodeCall(job_id=job_id, attempt=fields.pop("attempt"), node=self._node, node_token=self._token)
            writer.write(await self._answer(method, {**fields, "call": call}, team))
            await writer.drain()

    async def _answer(self, method: str, fields: dict[str, Any], team: str) -> bytes:
        name, request = _CALLS[method]
        try:
            answer = await getattr(self._peers.files(), name)(request(**fields), timeout=SLOW_CALL_SECONDS)
        except UniOrchError as error:
            return frame(refusal(error))
        return frame({}, answer.data) if method == "read" else frame({**to_dict(answer), "team": team})

    async def _sweep(self, folder: str, account: pwd.struct_passwd | None) -> None:
        user: dict[str, Any] = {}
        if account:
            groups = os.getgrouplist(account.pw_name, account.pw_gid)
            user = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": groups}
        environment = {name: value for name, value in os.environ.items() if name in (LIMIT_VARIABLE, "PYTHONPATH")}
        command = [sys.executable, "-m", "uniorch.hal.files.sweep", folder]
        sweep = partial(subprocess.call, command, stdin=subprocess.DEVNULL, env=environment, cwd="/", **user)
        async with self._sweeping:
            with suppress(OSError):
                await asyncio.to_thread(sweep)
