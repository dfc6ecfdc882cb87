"""The agent's gRPC face."""

from __future__ import annotations

import asyncio
import itertools
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, ExitStack, aclosing, asynccontextmanager
from typing import Any

import grpc

from uniorch.core.chip import chip_backends
from uniorch.core.cluster import Device
from uniorch.core.data.files import is_there
from uniorch.core.host.network import is_loopback
from uniorch.core.host.plugin_loader import Plugins
from uniorch.core.job import Job
from uniorch.core.plan import Plan
from uniorch.core.resources import Script
from uniorch.core.worker_protocol import DEFAULT_STALL_SECONDS, Assignment, Directive, Fork
from uniorch.hal.agent import Agent
from uniorch.hal.files.relay import FileRelay
from uniorch.hal.interpreters import Interpreters
from uniorch.hal.inventory import Inventory
from uniorch.hal.leftovers import end_leftovers, mark_of
from uniorch.hal.orders import Order
from uniorch.hal.overlays import Overlays
from uniorch.hal.registration import Registration
from uniorch.hal.training.attempt import TrainingAttempt
from uniorch.rpc.channels import Peers, split_address
from uniorch.rpc.convert import event_to_message, from_message, to_dict, to_message, work_from_message
from uniorch.rpc.server import serving
from uniorch.rpc.state import StateFolder
from uniorch.rpc.tasks import Lanes, in_background
from uniorch.rpc.uploads import Uploads
from uniorch.rpc.vitals import Vitals
from uniorch.tccl.connect.probe import ProbeServer, measure_link
from uniorch.v1 import hal_pb2 as pb
from uniorch.v1 import hal_pb2_grpc, job_pb2, plan_pb2, tccl_pb2

PROBE_SECONDS = 15.0


class HalServicer(hal_pb2_grpc.HalServiceServicer):
    def __init__(self, agent: Agent, uploads: Uploads, overlays: Overlays) -> None:
        self._agent, self._uploads, self._overlays = agent, uploads, overlays
        self._looks = Lanes(4)

    async def GetNode(self, request: pb.GetNodeRequest, context: Any) -> plan_pb2.Node:
        return to_message(self._agent.node, plan_pb2.Node)

    async def ProfileDevices(self, request: pb.ProfileDevicesRequest, context: Any) -> plan_pb2.Node:
        return to_message(await self._agent.profile(refresh=request.refresh), plan_pb2.Node)

    async def CheckDevice(self, request: pb.CheckDeviceRequest, context: Any) -> pb.CheckDeviceResponse:
        await self._agent.check(request.device)
        return pb.CheckDeviceResponse()

    async def FindInputs(self, request: pb.FindInputsRequest, context: Any) -> pb.FindInputsResponse:
        paths = await self._looks.in_thread(None, lambda: list(filter(is_there, request.paths)))
        return pb.FindInputsResponse(paths=paths, transformers=await self._agent.releases_of("transformers"))

    async def PutUpload(self, request: job_pb2.UploadChunk, context: Any) -> job_pb2.UploadProgress:
        if not request.data:
            self._uploads.sweep()
        return await self._uploads.put(request.team, request)

    async def StartWorkers(self, request: pb.StartWorkersRequest, context: Any) -> pb.StartWorkersResponse:
        order = _order_of(request, self._overlays.namespace(request.team, request.own_address))
        upload = order.work.upload if isinstance(order.work, Script) else ""
        archive = self._uploads.path(order.team, upload) if upload else None
        # Shielded, so that a caller who hangs up cannot leave workers that the agent does not know of.
        attempt = await asyncio.shield(self._agent.start(order, archive))
        return pb.StartWorkersResponse(rendezvous_port=attempt.rendezvous_port)

    async def WatchWorkers(
        self, request: pb.WatchWorkersRequest, context: Any
    ) -> AsyncIterator[pb.WatchWorkersResponse]:
        attempt = await self._agent.to_watch(request.job_id, request.attempt)
        async for events, last in attempt.watch(request.after_sequence):
            messages = [event_to_message(event, pb.WorkerEvent) if event else pb.WorkerEvent() for event in events]
            yield pb.WatchWorkersResponse(events=messages, last_sequence=last)

    async def DirectWorkers(self, request: pb.DirectWorkersRequest, context: Any) -> pb.DirectWorkersResponse:
        self._agent.attempt(request.job_id, request.attempt).direct(from_message(request.directive, Directive))
        return pb.DirectWorkersResponse()

    async def GetSilence(self, request: tccl_pb2.CommunicatorRef, context: Any) -> pb.Silence:
        attempt = self._agent.attempt(request.job_id, request.attempt)
        ranks = attempt.ranks if isinstance(attempt, TrainingAttempt) else []
        return pb.Silence(ranks=ranks, seconds=[0.0] * len(ranks))

    async def StopWorkers(self, request: pb.StopWorkersRequest, context: Any) -> pb.StopWorkersResponse:
        await self._agent.stop(request.job_id, request.attempt)
        return pb.StopWorkersResponse()

    async def OpenProbe(self, request: pb.OpenProbeRequest, context: Any) -> pb.ProbeTarget:
        address, secret, stack = self._agent.node.data_address, secrets.token_bytes(32), ExitStack()
        server = stack.enter_context(ProbeServer(address, secret))
        asyncio.get_running_loop().call_later(PROBE_SECONDS, stack.close)
        return pb.ProbeTarget(address=address, port=server.port, secret=secret)

    async def RunProbe(self, request: pb.ProbeTarget, context: Any) -> pb.RunProbeResponse:
        latency, rate = await asyncio.to_thread(measure_link, request.address, request.port, request.secret)
        return pb.RunProbeResponse(latency_seconds=latency, bytes_per_second=rate)


def _order_of(request: pb.StartWorkersRequest, namespace: str | None) -> Order:
    work, plan = work_from_message(request), from_message(request.plan, Plan)
    return Order(
        job_id=request.job_id,
        attempt=request.attempt,
        work=_assignment(request, work, plan) if isinstance(work, Job) else work,
        devices=plan.devices,
        address=request.rendezvous_address,
        port=request.rendezvous_port,
        own_address=request.own_address,
        team=request.team,
        unix_user=request.unix_user,
        output=request.output,
        namespace=namespace,
        standbys=tuple(from_message(each, Device) for each in request.standbys),
        replaced=frozenset(request.replaced),
        kept=frozenset(request.kept),
        stall_seconds=request.communicator.stall_seconds or DEFAULT_STALL_SECONDS,
    )


def _assignment(request: pb.StartWorkersRequest, job: Job, plan: Plan) -> Assignment:
    return Assignment(
        job=job,
        plan=plan,
        output=request.output,
        resume=request.resume,
        job_id=request.job_id,
        attempt=request.attempt,
        topology=to_dict(request.communicator.topology),
        secret=request.communicator.secret,
        fork=from_message(request.fork, Fork) if request.HasField("fork") else None,
        average=tuple(from_message(each, Fork) for each in request.average),
        in_place=request.in_place,
        leavers=tuple(from_message(each, Device) for each in request.leavers),
    )


@asynccontextmanager
async def serve_hal(
    state: StateFolder,
    listen: str,
    inventory: Inventory,
    plugins: Plugins,
    pythons: Mapping[str, str] | None = None,
    *,
    wait_for_head: bool = False,
) -> AsyncIterator[str]:
    name, backends, identity = f"hal-{inventory.node.name}", chip_backends(plugins), None
    if not is_loopback(split_address(listen)[0]):
        from uniorch.rpc.certificates import agent_identity  # Slow to import.

        identity = agent_identity()
    interpreters = Interpreters(backends, {**inventory.pythons, **(pythons or {})})
    overlays = Overlays(inventory.node.name, plugins)

    def register(server: grpc.aio.Server) -> None:
        servicer = HalServicer(agent, Uploads(state.path / "received" / inventory.node.name), overlays)
        hal_pb2_grpc.add_HalServiceServicer_to_server(servicer, server)
        overlays.register(server)

    async with AsyncExitStack() as stack:
        is_first = not state.lock_of(name).exists()
        stack.enter_context(state.exclusive(name))
        mark, vitals = mark_of(state.lock_of(name)), Vitals(state.path)
        if not is_first:
            await asyncio.to_thread(end_leftovers, mark)
        peers = await stack.enter_async_context(aclosing(Peers(state)))
        agent = Agent(inventory, backends, state.path, interpreters, FileRelay(peers, inventory.node.name), mark)
        services = ["uniorch.v1.HalService", "uniorch.v1.FabricAgentService"]
        address = await stack.enter_async_context(
            serving(listen, state, services, register, vitals=vitals, identity=identity)
        )
        stack.push_async_callback(overlays.aclose)
        stack.push_async_callback(agent.aclose)
        stack.enter_context(state.announced(name, address))
        registration = Registration(agent, peers, vitals, split_address(listen)[0], split_address(address)[1], identity)
        loops = {
            "the report to the head": registration.keep_registered,
            "the heartbeat": registration.send_heartbeats,
            "the watch over the devices": agent.watch_health,
        }
        async with in_background(*itertools.starmap(vitals.keep_running, loops.items())):
            if wait_for_head:
                await asyncio.wait_for(registration.joined.wait(), timeout=30)
            yield address
