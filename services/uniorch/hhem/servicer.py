"""HHEM's gRPC face."""

from __future__ import annotations

from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from uniorch.core.caller import team_of
from uniorch.core.cluster import Node
from uniorch.core.errors import InputError
from uniorch.hhem.head import Head
from uniorch.hhem.upkeep import Upkeep
from uniorch.rpc.access import current_caller
from uniorch.rpc.channels import AgentAccess
from uniorch.rpc.convert import check_size, cluster_from_request, from_message, job_from_message, to_dict, to_message
from uniorch.rpc.paging import page_of, paged
from uniorch.v1 import hhem_pb2 as pb
from uniorch.v1 import hhem_pb2_grpc, job_pb2, plan_pb2

DEFAULT_SAMPLED_STEPS, MAX_SAMPLED_STEPS = 200, 1000
MAX_PAGE_BYTES = 4 << 20
MAX_REASON_CHARACTERS = 200


class HhemServicer(hhem_pb2_grpc.HhemServiceServicer):
    def __init__(self, head: Head, upkeep: Upkeep) -> None:
        self._upkeep = upkeep
        self._head, self._fleet, self._jobs = head, head.wiring.fleet, head.wiring.jobs

    async def RegisterNode(self, request: pb.RegisterNodeRequest, context: Any) -> pb.RegisterNodeResponse:
        node, access = from_message(request.node, Node), from_message(request.access, AgentAccess)
        self._fleet.register(node, access, request.head_host, [each.text[:400] for each in request.problems[:4]])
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

    async def ReleaseDevice(self, request: pb.ReleaseDeviceRequest, context: Any) -> pb.NodeStatus:
        member = self._fleet.release(request.device)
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
        check_size(request)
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
        page = self._jobs.store.page(None if caller.is_admin else caller.team, request, after, size)
        for seen, (number, status) in enumerate(page, start=1):
            if entry := self._jobs.in_memory(status.id):
                status = to_message(replace(entry.status, plan=None), pb.JobStatus)
            status.ClearField("plan")
            if not (request.unfinished_only and status.ended_at):
                answer.jobs.append(status)
            if (total := total + status.ByteSize()) > MAX_PAGE_BYTES or seen == size:
                answer.next_page_token = str(number)
                break
        return answer

    async def SampleSteps(self, request: pb.SampleStepsRequest, context: Any) -> pb.SampleStepsResponse:
        newest = self._head.status(current_caller.get(), request.job_id).step
        count, log = min(max(0, request.count) or DEFAULT_SAMPLED_STEPS, MAX_SAMPLED_STEPS), self._jobs.store.log
        steps = [event.step for event in log.steps(request.job_id, newest, count)]
        most = MAX_SAMPLED_STEPS if count > 1 else 1
        evaluations = [event.step for event in log.evaluations(request.job_id, newest, most)]
        for step in (*evaluations, *(steps[:-1] if request.with_newest_ranks else steps)):
            step.ClearField("ranks")
        return pb.SampleStepsResponse(steps=steps, evaluations=evaluations)

    async def WatchJob(self, request: pb.WatchJobRequest, context: Any) -> AsyncIterator[pb.WatchJobResponse]:
        self._head.status(current_caller.get(), request.job_id)
        async for response in self._jobs.watch(request):
            yield response

    async def CancelJob(self, request: pb.CancelJobRequest, context: Any) -> pb.JobStatus:
        return to_message(self._head.cancel(current_caller.get(), request.job_id, force=request.force), pb.JobStatus)

    async def GetHealth(self, request: pb.GetHealthRequest, context: Any) -> pb.HeadHealth:
        problems = self._head.problems(current_caller.get())
        return to_message({"problems": problems, "free_bytes": self._head.wiring.vitals.free_bytes}, pb.HeadHealth)

    async def GetUsage(self, request: pb.GetUsageRequest, context: Any) -> pb.GetUsageResponse:
        usage = await self._head.usage(current_caller.get(), request.since, request.until)
        return to_message({"usage": usage}, pb.GetUsageResponse)

    async def Prune(self, request: pb.PruneRequest, context: Any) -> pb.Pruned:
        ages = to_dict(request)
        retention = replace(self._upkeep.retention, **{key: ages[key] for key in ages.keys() - {"dry_run"}})
        return to_message(await self._upkeep.prune(retention, dry_run=request.dry_run), pb.Pruned)
