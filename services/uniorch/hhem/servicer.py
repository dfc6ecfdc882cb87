"""HHEM's gRPC face."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import grpc

from uniorch.core.caller import team_of
from uniorch.core.cluster import Node
from uniorch.core.errors import InputError, suggest
from uniorch.core.host.plugin_loader import Plugins
from uniorch.core.scheduling import DEFAULT_POLICY, policies
from uniorch.hhem.cost.factors import FactorFile
from uniorch.hhem.execution.wiring import Wiring
from uniorch.hhem.fabric.service import Fabric
from uniorch.hhem.files.hub import Hub
from uniorch.hhem.files.planning import UploadedCostModels
from uniorch.hhem.files.relay import Relay
from uniorch.hhem.files.servicer import FileServicer
from uniorch.hhem.head import Head
from uniorch.hhem.state.fleet import Fleet
from uniorch.hhem.state.jobs import Jobs
from uniorch.hhem.state.store import JobStore
from uniorch.hhem.state.teams import Teams
from uniorch.rpc.access import current_caller
from uniorch.rpc.channels import AgentAccess, Peers
from uniorch.rpc.convert import cluster_from_request, from_message, job_from_message, to_message
from uniorch.rpc.paging import page_of, paged
from uniorch.rpc.server import serving
from uniorch.rpc.state import StateFolder
from uniorch.rpc.tasks import in_background
from uniorch.rpc.uploads import Uploads
from uniorch.v1 import files_pb2_grpc, hhem_pb2_grpc, job_pb2, plan_pb2
from uniorch.v1 import hhem_pb2 as pb

DEFAULT_SAMPLED_STEPS, MAX_SAMPLED_STEPS = 200, 1000
MAX_PAGE_BYTES = 4 << 20
MAX_REASON_CHARACTERS = 200


class HhemServicer(hhem_pb2_grpc.HhemServiceServicer):
    def __init__(self, head: Head) -> None:
        self._head, self._fleet, self._jobs = head, head.wiring.fleet, head.wiring.jobs

    async def RegisterNode(self, request: pb.RegisterNodeRequest, context: Any) -> pb.RegisterNodeResponse:
        self._fleet.register(
            from_message(request.node, Node), from_message(request.access, AgentAccess), request.head_host
        )
        is_current = self._head.scheduler.is_current
        stale = [each for each in request.attempts if not is_current(each.job_id, each.attempt, request.node.name)]
        return pb.RegisterNodeResponse(head_host=self._fleet.head_host, stale_attempts=stale)

    async def ListNodes(self, request: pb.ListNodesRequest, context: Any) -> pb.ListNodesResponse:
        members, token = paged(list(self._fleet.members.values()), request)
        nodes = list(self._head.nodes(current_caller.get(), members))
        return to_message({"nodes": nodes, "next_page_token": token}, pb.ListNodesResponse)

    async def DrainNode(self, request: pb.DrainNodeRequest, context: Any) -> pb.NodeStatus:
        member = self._fleet.member(request.node)
        if len(request.reason) > MAX_REASON_CHARACTERS:
            raise InputError(f"reason: use at most {MAX_REASON_CHARACTERS} characters")
        if request.action == request.ACTION_REMOVE:
            self._fleet.remove(request.node)
        else:
            self._fleet.drain(request.node, None if request.action == request.ACTION_RESUME else request.reason)
        if request.action == request.ACTION_EVICT:
            self._head.scheduler.evict(request.node)
        return to_message(next(self._head.nodes(current_caller.get(), [member])), pb.NodeStatus)

    async def ListLinks(self, request: pb.ListLinksRequest, context: Any) -> pb.ListLinksResponse:
        known = [link for ends, link in self._fleet.measured_links.items() if ends <= self._fleet.members.keys()]
        links, token = paged(known, request)
        return to_message({"links": links, "next_page_token": token}, pb.ListLinksResponse)

    async def ListQuotas(self, request: pb.ListQuotasRequest, context: Any) -> pb.ListQuotasResponse:
        quotas, token = paged(self._head.quotas(), request)
        answer = {"quotas": quotas, "next_page_token": token, "policy": self._head.scheduler.policy.name}
        return to_message(answer, pb.ListQuotasResponse)

    async def PlanJob(self, request: pb.PlanJobRequest, context: Any) -> plan_pb2.Plan:
        job, described = job_from_message(request.job), cluster_from_request(request)
        plan = await self._head.plan(current_caller.get(), job, described, request.cluster_source)
        return to_message(plan, plan_pb2.Plan)

    async def PutUpload(self, request: job_pb2.UploadChunk, context: Any) -> job_pb2.UploadProgress:
        return await self._head.wiring.uploads.put(team_of(current_caller.get(), request.team), request)

    async def SubmitJob(self, request: pb.SubmitJobRequest, context: Any) -> pb.JobStatus:
        return to_message(await self._head.submit(current_caller.get(), request), pb.JobStatus)

    async def GetJob(self, request: pb.GetJobRequest, context: Any) -> pb.JobStatus:
        return to_message(self._head.status(current_caller.get(), request.job_id), pb.JobStatus)

    async def ListJobs(self, request: pb.ListJobsRequest, context: Any) -> pb.ListJobsResponse:
        """The token is the last job's number, so that jobs which end between two pages hide no others."""
        caller, (after, size), answer, total = current_caller.get(), page_of(request), pb.ListJobsResponse(), 0
        for number, stored in self._jobs.store.page(None if caller.is_admin else caller.team, request, after, size):
            status = pb.JobStatus.FromString(stored)
            if entry := self._jobs.entries.get(status.id):
                status = to_message(replace(entry.status, plan=None), pb.JobStatus)
            status.ClearField("plan")
            answer.jobs.append(status)
            if (total := total + status.ByteSize()) > MAX_PAGE_BYTES or len(answer.jobs) == size:
                answer.next_page_token = str(number)
                break
        return answer

    async def SampleSteps(self, request: pb.SampleStepsRequest, context: Any) -> pb.SampleStepsResponse:
        newest = self._head.status(current_caller.get(), request.job_id).step
        count = min(max(0, request.count) or DEFAULT_SAMPLED_STEPS, MAX_SAMPLED_STEPS, newest)
        wanted = [newest - (newest - 1) * back // max(1, count - 1) for back in reversed(range(count))]
        steps = [event.step for event in self._jobs.store.steps(request.job_id, wanted)]
        for step in steps[:-1] if request.with_newest_ranks else steps:
            step.ClearField("ranks")
        return pb.SampleStepsResponse(steps=steps)

    async def WatchJob(self, request: pb.WatchJobRequest, context: Any) -> AsyncIterator[pb.WatchJobResponse]:
        self._head.status(current_caller.get(), request.job_id)
        async for response in self._jobs.watch(request.job_id, request.after_sequence, past_only=request.past_only):
            yield response

    async def CancelJob(self, request: pb.CancelJobRequest, context: Any) -> pb.JobStatus:
        return to_message(self._head.cancel(current_caller.get(), request.job_id, force=request.force), pb.JobStatus)


@dataclass(frozen=True)
class HeadSettings:
    """The options of a head. Without ``teams``, that is teams.yaml in the state folder, if there is one."""

    policy: str = DEFAULT_POLICY
    teams: Path | None = None
    factors: FactorFile | None = None


@asynccontextmanager
async def serve_hhem(state: StateFolder, listen: str, plugins: Plugins, settings: HeadSettings) -> AsyncIterator[str]:
    """The HHEM service, which yields its address. Stopping it leaves the jobs running, for the next to adopt."""
    known = policies(plugins)
    if (policy := known.get(settings.policy.lower())) is None:
        raise InputError(f"--policy: there is no policy '{settings.policy:.80}'; {suggest(settings.policy, known)}")
    teams = Teams(settings.teams or state.path / "teams.yaml", required=settings.teams is not None)
    async with AsyncExitStack() as stack:
        stack.enter_context(state.exclusive("hhem"))
        store = stack.enter_context(closing(JobStore(state.path / "jobs.sqlite")))
        peers = await stack.enter_async_context(aclosing(Peers(state)))
        fleet, jobs = Fleet(peers, store), Jobs(store)
        fabric = Fabric(state.path, fleet, lambda: {team for _, _, team, _ in store.allocations()})
        hub = Hub(state.path / "files", jobs, teams)
        relay = await stack.enter_async_context(aclosing(Relay(hub, jobs, fleet, teams)))
        factors = settings.factors or FactorFile(state.path / "factors.json", lasting_nodes=True)
        cost_models, uploads = UploadedCostModels(plugins, factors, hub), Uploads(state.path / "uploads")
        head = Head(Wiring(peers, fleet, jobs, cost_models, teams, uploads, fabric, hub.home_of), policy, hub)

        def register(server: grpc.aio.Server) -> None:
            hhem_pb2_grpc.add_HhemServiceServicer_to_server(HhemServicer(head), server)
            files = FileServicer(hub, relay, head.status, head.check_paths)
            files_pb2_grpc.add_FileServiceServicer_to_server(files, server)
            fabric.register(server)

        relay.adopt()
        head.scheduler.adopt()
        await stack.enter_async_context(in_background(head.scheduler.run(), head.sweep_uploads(), fabric.run()))
        services = ["uniorch.v1.HhemService", "uniorch.v1.FabricService", "uniorch.v1.FileService"]
        address = await stack.enter_async_context(serving(listen, state, services, register))
        stack.enter_context(state.announced("hhem", address))
        yield address
