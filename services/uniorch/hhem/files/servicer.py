"""The gRPC face of the head's files."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from uniorch.core.caller import Caller, team_of
from uniorch.core.job import Job
from uniorch.core.status import JobStatus
from uniorch.hhem.files.hub import Hub
from uniorch.hhem.files.relay import Relay
from uniorch.rpc.access import current_caller
from uniorch.rpc.convert import check_size, job_from_message
from uniorch.v1 import files_pb2 as pb
from uniorch.v1 import files_pb2_grpc, job_pb2


class FileServicer(files_pb2_grpc.FileServiceServicer):
    """``status`` and ``check_paths`` are the head's, and refuse what belongs to another team."""

    def __init__(
        self,
        hub: Hub,
        relay: Relay,
        status: Callable[[Caller, str], JobStatus],
        check_paths: Callable[[Caller, Job, str], Awaitable[object]],
    ) -> None:
        self._hub, self._relay, self._status, self._check_paths = hub, relay, status, check_paths

    async def OfferFiles(self, request: pb.OfferFilesRequest, context: Any) -> pb.OfferFilesResponse:
        caller = replace(current_caller.get(), team=team_of(current_caller.get(), request.team))
        check_size(request.job)
        job = job_from_message(request.job)
        await self._check_paths(caller, job, request.output)
        return await self._hub.offer(caller, job, request)

    async def PutFile(self, request: job_pb2.UploadChunk, context: Any) -> job_pb2.UploadProgress:
        return await self._hub.store.put(team_of(current_caller.get(), request.team), request)

    async def ListKeptRun(self, request: pb.KeptRunRequest, context: Any) -> pb.RunListing:
        status = self._status(current_caller.get(), request.job_id)
        return await self._relay.for_user(status, lambda home: home.listing([""], digests=True), slow=True)

    async def ReadKeptRun(self, request: pb.ReadKeptRunRequest, context: Any) -> pb.FilePiece:
        status = self._status(current_caller.get(), request.job_id)
        data = await self._relay.for_user(status, lambda home: home.read(request.name, request.offset_bytes))
        return pb.FilePiece(data=data)

    async def DropKeptRun(self, request: pb.KeptRunRequest, context: Any) -> pb.DropKeptRunResponse:
        await self._hub.drop(self._status(current_caller.get(), request.job_id))
        return pb.DropKeptRunResponse()

    async def GetJobFiles(self, request: pb.GetJobFilesRequest, context: Any) -> pb.JobFiles:
        return await self._relay.job_files(request.call, set(request.digests_of))

    async def ReadFile(self, request: pb.ReadFileRequest, context: Any) -> pb.FilePiece:
        return pb.FilePiece(data=await self._relay.read(request))

    async def ListRun(self, request: pb.ListRunRequest, context: Any) -> pb.RunListing:
        return await self._relay.listing(request)

    async def WriteRun(self, request: pb.WriteRunRequest, context: Any) -> job_pb2.UploadProgress:
        return job_pb2.UploadProgress(received_bytes=await self._relay.write(request))

    async def ChangeRun(self, request: pb.ChangeRunRequest, context: Any) -> pb.ChangeRunResponse:
        await self._relay.change(request)
        return pb.ChangeRunResponse()
