"""The asyncio client."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing, closing
from pathlib import Path
from typing import Any, TypeVar

import grpc

from uniorch.core.errors import UnavailableError
from uniorch.core.plan import Plan
from uniorch.core.status import JobEvent, JobStatus, NodeStatus, Problem, Pruned, QuotaUse, Usage
from uniorch.rpc.channels import SLOW_CALL_SECONDS, Peer, open_channel
from uniorch.rpc.convert import from_message
from uniorch.sdk import calls
from uniorch.sdk.arguments import request_of
from uniorch.sdk.calls import ClusterSource, JobSource, Patience
from uniorch.sdk.files import sending
from uniorch.sdk.files.link import Connection, Link, OnProgress
from uniorch.sdk.files.transfers import Transfers, fetch_run
from uniorch.v1 import hhem_pb2 as pb
from uniorch.v1 import hhem_pb2_grpc

T = TypeVar("T")


class AsyncClient:
    """The methods of :class:`Client` as coroutines. Create it inside the event loop that will use it."""

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        state: str | Path | None = None,
        ca: str | Path | None = None,
        on_transfer: OnProgress | None = None,
    ) -> None:
        endpoint = calls.locate(address, token, state, ca)
        self._channel = open_channel(grpc.aio, endpoint.address, endpoint.authority)
        self._head = Peer(endpoint.name, hhem_pb2_grpc.HhemServiceStub(self._channel), endpoint.token)
        self._files = Transfers(Connection(endpoint), on_transfer)

    async def __aenter__(self) -> AsyncClient:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._files.connection.close()
        await self._channel.close()

    async def nodes(self) -> list[NodeStatus]:
        pages = self._pages(self._head.ListNodes, pb.ListNodesRequest())
        return [from_message(node, NodeStatus) async for page in pages for node in page.nodes]

    async def quotas(self) -> list[QuotaUse]:
        pages = self._pages(self._head.ListQuotas, pb.ListQuotasRequest())
        return [from_message(quota, QuotaUse) async for page in pages for quota in page.quotas]

    async def drain(self, node: str, *, reason: str = "", evict: bool = False) -> NodeStatus:
        return await self._drain(node=node, reason=reason, action="ACTION_EVICT" if evict else "ACTION_DRAIN")

    async def undrain(self, node: str) -> NodeStatus:
        return await self._drain(node=node, action="ACTION_RESUME")

    async def remove_node(self, node: str) -> NodeStatus:
        return await self._drain(node=node, action="ACTION_REMOVE")

    async def release(self, device: str) -> NodeStatus:
        return from_message(
            await self._head.ReleaseDevice(request_of(pb.ReleaseDeviceRequest, device=device)), NodeStatus
        )

    async def problems(self) -> list[Problem]:
        return [from_message(each, Problem) for each in (await self._head.GetHealth(pb.GetHealthRequest())).problems]

    async def usage(self, *, since: float = 0.0, until: float = 0.0) -> list[Usage]:
        answer = await self._head.GetUsage(request_of(pb.GetUsageRequest, since=since, until=until))
        return [from_message(each, Usage) for each in answer.usage]

    async def prune(
        self,
        *,
        logs_seconds: float | None = None,
        jobs_seconds: float | None = None,
        uploads_seconds: float | None = None,
        dry_run: bool = False,
    ) -> Pruned:
        request = calls.prune_request(logs_seconds, jobs_seconds, uploads_seconds, dry_run)
        return from_message(await self._head.Prune(request, SLOW_CALL_SECONDS), Pruned)

    async def plan(self, job: JobSource, *, described: ClusterSource | None = None) -> Plan:
        request = calls.plan_request(job := calls.as_job(job), described)
        if self._files.sending:
            await _in_thread(sending.add_planning_files, self._files.link(0), job, request)
        return from_message(await self._head.PlanJob(request, SLOW_CALL_SECONDS), Plan)

    async def submit(
        self, job: JobSource, output: str | Path, *, resume: bool = False, team: str = "", request_id: str | None = None
    ) -> JobStatus:
        submission = calls.training(job := calls.as_job(job), output, resume, team, request_id)
        if self._files.is_ready(job, submission.request):
            with self._files.unless_forgotten():
                return await self._submit(submission)
        return from_message(await _in_thread(sending.submit, self._files.link(), job, submission.request), JobStatus)

    async def fetch(self, output: str | Path, *, job_id: str | None = None, drop: bool = False) -> JobStatus | None:
        return await _in_thread(fetch_run, self._files.link(), output, job_id, drop)

    async def run(
        self,
        command: Sequence[str],
        *,
        folder: str | Path | None = ".",
        exclude: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        output: str | Path | None = None,
        name: str = "",
        scheduling: Mapping[str, Any] | None = None,
        team: str = "",
        request_id: str | None = None,
    ) -> JobStatus:
        arguments = command, folder, exclude, environment, output, name, scheduling, team, request_id
        return await self._submit(await asyncio.to_thread(calls.script, *arguments))

    async def status(self, job_id: str) -> JobStatus:
        return from_message(await self._head.GetJob(calls.job_request(job_id)), JobStatus)

    async def why(self, job_id: str) -> str:
        return f"job {job_id} {(await self.status(job_id)).explanation}"

    async def jobs(self, *, unfinished_only: bool = False) -> list[JobStatus]:
        return [job async for job in self.each_job(unfinished_only=unfinished_only)]

    def each_job(self, *, unfinished_only: bool = False) -> AsyncIterator[JobStatus]:
        pages = self._pages(self._head.ListJobs, request_of(pb.ListJobsRequest, unfinished_only=unfinished_only))
        return (from_message(job, JobStatus) async for page in pages for job in page.jobs)

    async def queue(self) -> list[JobStatus]:
        return await self.jobs(unfinished_only=True)

    async def logs(self, job_id: str, *, follow: bool = False) -> AsyncIterator[JobEvent]:
        with closing(self._files.follower()) as follower:
            async with aclosing(self._events(job_id, follow)) as events:
                async for event in events:
                    if follow and follower.note(event):
                        await asyncio.to_thread(follower.finish)
                    yield event

    async def _events(self, job_id: str, follow: bool) -> AsyncGenerator[JobEvent, None]:
        request, patience = calls.watch_request(job_id, follow), Patience(0)
        while True:
            try:
                async for response in self._head.WatchJob(request):
                    request.after_sequence, patience = response.last_sequence, Patience(calls.WATCH_PATIENCE_SECONDS)
                    for event in calls.events_of(response):
                        yield event
                return
            except UnavailableError as error:
                await asyncio.sleep(patience.pause_seconds(error))

    def watch(self, job_id: str) -> AsyncIterator[JobEvent]:
        return self.logs(job_id, follow=True)

    async def wait(self, job_id: str) -> JobStatus:
        return [event async for event in self.watch(job_id) if isinstance(event, JobStatus) and event.ended][-1]

    async def cancel(self, job_id: str, *, force: bool = False) -> JobStatus:
        return from_message(await self._head.CancelJob(calls.cancel_request(job_id, force)), JobStatus)

    async def _drain(self, **fields: Any) -> NodeStatus:
        return from_message(await self._head.DrainNode(request_of(pb.DrainNodeRequest, **fields)), NodeStatus)

    async def _submit(self, submission: calls.Submission) -> JobStatus:
        received, patience = None, Patience(calls.SUBMIT_PATIENCE_SECONDS)
        while True:
            try:
                while chunk := submission.chunk(received):
                    received = (await self._head.PutUpload(chunk, SLOW_CALL_SECONDS)).received_bytes
                return from_message(await self._head.SubmitJob(submission.request, SLOW_CALL_SECONDS), JobStatus)
            except UnavailableError as error:
                await asyncio.sleep(patience.pause_seconds(error))

    async def _pages(self, method: Any, request: Any) -> AsyncIterator[Any]:
        request.page_size = calls.PAGE_SIZE
        while True:
            yield (page := await method(request))
            request.page_token = page.next_page_token
            if not request.page_token:
                return


async def _in_thread(transfer: Callable[..., T], link: Link, *arguments: Any) -> T:
    """Cancelling it ends the transfer after its present piece."""
    try:
        return await asyncio.to_thread(transfer, link, *arguments)
    finally:
        link.stop()
