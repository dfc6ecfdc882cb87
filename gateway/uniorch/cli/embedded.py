"""All four services in one process, talking over real gRPC as they do in a fleet."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from uniorch.core.chip import chip_backends
from uniorch.core.cluster import ClusterFile
from uniorch.core.errors import InputError, UniOrchError
from uniorch.core.host.folders import cache_folder
from uniorch.core.host.plugin_loader import Plugins
from uniorch.core.job import Job
from uniorch.gateway.server import serve_gateway
from uniorch.hal.interpreters import Interpreters
from uniorch.hal.inventory import Inventory, split_cluster, with_health
from uniorch.hal.servicer import serve_hal
from uniorch.hhem.cost.factors import FactorFile
from uniorch.hhem.service import HeadSettings, serve_hhem
from uniorch.rpc.server import required_identity
from uniorch.rpc.state import StateFolder
from uniorch.sdk import AsyncClient
from uniorch.tccl.service.rank_tables import DEFAULT_STALL_SECONDS
from uniorch.tccl.service.servicer import serve_tccl

ANY_LOOPBACK_PORT = "127.0.0.1:0"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LocalFleet:
    """A cluster file's nodes that this machine can be, and those that it only describes."""

    plugins: Plugins
    present: Sequence[Inventory]
    described: ClusterFile | None

    @classmethod
    def load(cls, cluster: Path | None, *, to_run: bool) -> LocalFleet:
        plugins = Plugins.installed()
        declared = ClusterFile.from_file(cluster) if cluster else None
        present, absent = split_cluster(declared, chip_backends(plugins))
        if to_run and not present:
            chips = ", ".join(sorted({device.chip for node in absent for device in node.devices}))
            raise InputError(
                f"{cluster}: nodes: this machine is none of these nodes (chips: {chips}); such nodes serve only "
                "'uniorch plan', and 'uniorch doctor' lists the devices here"
            )
        return cls(plugins, present, declared.model_copy(update={"nodes": absent}) if declared and absent else None)


async def check_devices(job: Job, fleet: LocalFleet) -> None:
    """On a fleet a job would wait for its devices to be mended. Here nobody else will do that."""
    for node in fleet.described.nodes if fleet.described else ():
        log.warning("node '%s' is not on this machine, so the job runs without it", node.name)
    backends = chip_backends(fleet.plugins)
    problems, usable = [], 0
    for inventory in fleet.present:
        interpreters = Interpreters(backends, inventory.pythons)
        devices = (await interpreters.describe(with_health(inventory.node, backends))).devices
        problems += [f"{device.id}: {device.problem}" for device in devices if device.problem]
        await interpreters.check(healthy := [device for device in devices if not device.problem], job)
        usable += len(healthy)
    if problems and not usable:
        raise UniOrchError(f"{problems[0]}. To train on cores instead, list 'chip: cpu' in a cluster file")
    for problem in problems:
        log.warning("the job runs without %s", problem)


@asynccontextmanager
async def all_services(
    state: StateFolder,
    fleet: LocalFleet,
    settings: HeadSettings,
    listen: str = ANY_LOOPBACK_PORT,
    stall_seconds: float = DEFAULT_STALL_SECONDS,
    pythons: Mapping[str, str] | None = None,
    filters: Path | None = None,
    page: str | None = None,
) -> AsyncIterator[str]:
    """Yields the gateway's address once every node has joined. HHEM stops first, and so blames no job for it."""
    required_identity(state, listen)
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(serve_tccl(state, ANY_LOOPBACK_PORT, stall_seconds))
        agents = await stack.enter_async_context(AsyncExitStack())
        await stack.enter_async_context(serve_hhem(state, ANY_LOOPBACK_PORT, fleet.plugins, settings))
        for inventory in fleet.present:
            await agents.enter_async_context(
                serve_hal(state, ANY_LOOPBACK_PORT, inventory, fleet.plugins, pythons, wait_for_head=True)
            )
        yield await stack.enter_async_context(serve_gateway(state, listen, fleet.plugins, filters, page))


@asynccontextmanager
async def embedded_client(fleet: LocalFleet) -> AsyncIterator[AsyncClient]:
    with tempfile.TemporaryDirectory(prefix="uniorch-state-") as folder:
        state = StateFolder(Path(folder))
        state.create()
        factors = FactorFile(cache_folder() / "factors.json", lasting_nodes=False)
        settings = HeadSettings(factors=factors, shared=False)
        async with all_services(state, fleet, settings), AsyncClient(state=folder) as client:
            client._files.sending = False  # All is on this machine.
            yield client
