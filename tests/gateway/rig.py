"""A real gateway in front of a stand-in for HHEM, whose answers a test decides."""

import asyncio
import json
import time
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import grpc
import pytest

from uniorch.core.hooks import hookimpl
from uniorch.core.host.plugin_loader import Plugins
from uniorch.gateway.server import serve_gateway
from uniorch.rpc.access import current_caller
from uniorch.rpc.channels import bearer, open_channel
from uniorch.rpc.paging import paged
from uniorch.rpc.server import serving
from uniorch.rpc.state import StateFolder
from uniorch.rpc.tokens import Tokens
from uniorch.v1 import hhem_pb2 as pb
from uniorch.v1 import hhem_pb2_grpc

LOOPBACK = "127.0.0.1:0"


class StandIn(hhem_pb2_grpc.HhemServiceServicer):
    """The job id picks the behaviour: "slow" hangs, "broken" fails, "flood" streams without end."""

    def __init__(self, name="first"):
        self.name = name
        self.nodes, self.links, self.jobs, self.steps, self.problems = [], [], [], [], []
        self.lines = asyncio.Queue()
        self.waiting = self.sent_bytes = 0
        self.seconds_left = None

    async def GetJob(self, request, context):
        self.seconds_left = context.time_remaining()
        await self._act(request, context)
        made_up = pb.JobStatus(id=request.job_id, name=self.name, user=current_caller.get().user)
        return next((each for each in self.jobs if each.id == request.job_id), made_up)

    async def WatchJob(self, request, context):
        if request.past_only:
            return
        yield _logged("started")
        await self._act(request, context)
        self.waiting += 1
        try:
            while request.job_id == "flood":
                self.sent_bytes += 1 << 16
                yield _logged("x" * (1 << 16))
            while line := await self.lines.get():
                yield _logged(line)
        finally:
            self.waiting -= 1

    async def SubmitJob(self, request, context):
        await asyncio.sleep(0.01)
        asked = request.script.scheduling
        job = pb.JobStatus(id=str(len(self.jobs)), max_devices=asked.devices, chips=asked.chips)
        self.jobs.append(job)
        return job

    async def CancelJob(self, request, context):
        return pb.JobStatus(id=request.job_id)

    async def RegisterNode(self, request, context):
        return pb.RegisterNodeResponse(head_host=self.name)

    async def ListNodes(self, request, context):
        return pb.ListNodesResponse(**_page("nodes", self.nodes, request))

    async def ListLinks(self, request, context):
        return pb.ListLinksResponse(**_page("links", self.links, request))

    async def ListJobs(self, request, context):
        return pb.ListJobsResponse(**_page("jobs", self.jobs, request))

    async def ListQuotas(self, request, context):
        return pb.ListQuotasResponse()

    async def GetHealth(self, request, context):
        return pb.HeadHealth(problems=self.problems)

    async def SampleSteps(self, request, context):
        return pb.SampleStepsResponse(steps=self.steps)

    async def _act(self, request, context):
        if request.job_id == "broken":
            await context.abort(grpc.StatusCode.OUT_OF_RANGE, "désolé", (("grpc-status-details-bin", b"\x00\xff"),))
        if request.job_id == "slow":
            self.waiting += 1
            try:
                await self.lines.get()
            finally:
                self.waiting -= 1


def _logged(text):
    return pb.WatchJobResponse(events=[{"log": {"text": text}}])


def _page(field, entries, request):
    return dict(zip((field, "next_page_token"), paged(entries, request), strict=True))


def serve_stand_in(state, hhem):
    return serving(LOOPBACK, state, [], partial(hhem_pb2_grpc.add_HhemServiceServicer_to_server, hhem))


class Rig:
    def __init__(self, state, hhem, channel):
        self.state, self.hhem, self.channel = state, hhem, channel
        self.tokens = Tokens(state.path)

    def token(self, user="ann", team="vision", role="member"):
        return self.tokens.create(user, team, role)[1]

    def caller(self, *who, token=None):
        """Calls by name: ``ann("GetJob", job_id="x")``."""
        stub, metadata = hhem_pb2_grpc.HhemServiceStub(self.channel), bearer(token or self.token(*who))

        def call(method, timeout=60, **fields):
            request = getattr(pb, f"{method}Request")(**fields)
            return getattr(stub, method)(request, metadata=metadata, timeout=timeout)

        return call

    def configure(self, text):
        (self.state.path / "gateway.yaml").write_text(text)

    def audit(self):
        return [json.loads(line) for line in (self.state.path / "audit.jsonl").read_text().splitlines()]


@asynccontextmanager
async def rig_in(folder, config=None, filters=(), page=None):
    class Plugin:
        @hookimpl
        def uniorch_gateway_filters(self):
            return filters

    (state := StateFolder(folder)).create()
    (plugins := Plugins.installed()).register(Plugin(), "test")
    if config is not None:
        (folder / "gateway.yaml").write_text(config)
    async with AsyncExitStack() as stack:
        behind = await stack.enter_async_context(serve_stand_in(state, hhem := StandIn()))
        stack.enter_context(state.announced("hhem", behind))
        address = await stack.enter_async_context(serve_gateway(state, LOOPBACK, plugins, page=page))
        yield Rig(state, hhem, await stack.enter_async_context(open_channel(grpc.aio, address)))


async def refusal(call, code):
    with pytest.raises(grpc.aio.AioRpcError) as raised:
        await call
    assert raised.value.code().name == code, raised.value.details()
    return raised.value.details()


async def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        await asyncio.sleep(0.01)


async def next_line(stream):
    return (await stream.read()).events[0].log.text
