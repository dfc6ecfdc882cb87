"""HHEM as a service: its settings, and how its parts are put together."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from uniorch.core.errors import InputError, suggest
from uniorch.core.host.plugin_loader import Plugins
from uniorch.core.scheduling import DEFAULT_POLICY, policies
from uniorch.hhem.cost.builder import CostModelBuilder
from uniorch.hhem.cost.factors import FactorFile
from uniorch.hhem.errands import Bounds, Errands
from uniorch.hhem.errands.processes import ErrandProcesses
from uniorch.hhem.execution.wiring import Wiring
from uniorch.hhem.fabric.service import Fabric
from uniorch.hhem.files.facts import FactReader
from uniorch.hhem.files.hub import Hub
from uniorch.hhem.files.relay import Relay
from uniorch.hhem.files.servicer import FileServicer
from uniorch.hhem.head import Head
from uniorch.hhem.servicer import HhemServicer
from uniorch.hhem.state.database import FILE_NAME
from uniorch.hhem.state.event_log import DEFAULT_LIMIT_BYTES
from uniorch.hhem.state.fleet import Fleet
from uniorch.hhem.state.jobs import Jobs
from uniorch.hhem.state.store import JobStore
from uniorch.hhem.state.teams import Teams
from uniorch.hhem.upkeep import Retention, Upkeep
from uniorch.rpc.channels import Peers
from uniorch.rpc.server import serving
from uniorch.rpc.state import StateFolder
from uniorch.rpc.tasks import in_background
from uniorch.rpc.uploads import Uploads
from uniorch.rpc.vitals import Vitals
from uniorch.v1 import files_pb2_grpc, hhem_pb2_grpc


@dataclass(frozen=True)
class HeadSettings:
    """The options of a head. Without ``teams``, that is teams.yaml in the state folder, if there is one.

    One that is not ``shared`` serves one command of its own user. Its errands run in threads, and it has no upkeep.
    """

    policy: str = DEFAULT_POLICY
    teams: Path | None = None
    factors: FactorFile | None = None
    shared: bool = True
    bounds: Bounds = field(default_factory=Bounds)
    retention: Retention = field(default_factory=Retention)
    log_limit_bytes: int = DEFAULT_LIMIT_BYTES


@asynccontextmanager
async def serve_hhem(state: StateFolder, listen: str, plugins: Plugins, settings: HeadSettings) -> AsyncIterator[str]:
    """The HHEM service, which yields its address. Stopping it leaves the jobs running, for the next to adopt."""
    known = policies(plugins)
    if (policy := known.get(settings.policy.lower())) is None:
        raise InputError(f"--policy: there is no policy '{settings.policy:.80}'; {suggest(settings.policy, known)}")
    teams = Teams(settings.teams or state.path / "teams.yaml", required=settings.teams is not None)
    async with AsyncExitStack() as stack:
        stack.enter_context(state.exclusive("hhem"))
        store = stack.enter_context(closing(JobStore(state.path / FILE_NAME, log_limit_bytes=settings.log_limit_bytes)))
        peers = await stack.enter_async_context(aclosing(Peers(state)))
        errands = ErrandProcesses(settings.bounds, [Head.__module__]) if settings.shared else Errands(settings.bounds)
        fleet, jobs, vitals = Fleet(peers, store), Jobs(store), Vitals(state.path)
        fabric = Fabric(state.path, fleet, lambda: {each.team for each in jobs.allocations()})
        hub = Hub(state.path / "files", jobs, teams, errands)
        relay = Relay(hub, jobs, fleet, teams)
        for part in (errands, fleet.profiler, relay):
            stack.push_async_callback(part.aclose)
        factors = settings.factors or FactorFile(state.path / "factors.json", lasting_nodes=True)
        cost_models, uploads = CostModelBuilder(plugins, factors), Uploads(state.path / "uploads")
        facts = FactReader(plugins, errands, hub, teams)
        wiring = Wiring(peers, fleet, jobs, cost_models, teams, uploads, fabric, errands, facts, vitals, hub.home_of)
        head, upkeep = Head(wiring, policy, hub), Upkeep(wiring, hub, settings.retention)

        def register(server: grpc.aio.Server) -> None:
            hhem_pb2_grpc.add_HhemServiceServicer_to_server(HhemServicer(head, upkeep), server)
            files = FileServicer(hub, relay, head.status, head.submissions.check_paths)
            files_pb2_grpc.add_FileServiceServicer_to_server(files, server)
            fabric.register(server)

        relay.adopt()
        head.scheduler.adopt()
        work = [head.scheduler.run(), vitals.keep_running("the fabric's controller", fabric.run)]
        if settings.shared:
            work.append(vitals.keep_running("the upkeep", upkeep.run))
        await stack.enter_async_context(in_background(*work))
        services = ["uniorch.v1.HhemService", "uniorch.v1.FabricService", "uniorch.v1.FileService"]
        address = await stack.enter_async_context(serving(listen, state, services, register, vitals=vitals))
        stack.enter_context(state.announced("hhem", address))
        yield address
