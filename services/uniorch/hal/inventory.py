"""The devices of this node: all that the chip plugins find, or those that a cluster file asks for."""

from __future__ import annotations

import asyncio
import fcntl
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO

from uniorch.core.chip import ChipBackend, Health, find_devices, warn_unlisted
from uniorch.core.cluster import ClusterFile, Device, Node, NodeSpec
from uniorch.core.errors import UniOrchError
from uniorch.core.host.deadline import PluginError, within_deadline
from uniorch.core.worker_protocol import Failure

LOCAL_NODE = "local"
# A device that its last user has not let go of by then is stuck.
DEVICE_WAIT_SECONDS = 20.0
# Beyond these, a cluster file's CPU nodes describe a fleet; nobody means to run that on one machine.
MAX_EMBEDDED_NODES = 16


@dataclass(frozen=True)
class Inventory:
    """The devices that this node offers.

    ``throttles`` stays in the agent: the planner must measure a slow device like any other.
    """

    node: Node
    throttles: Mapping[str, float]
    pythons: Mapping[str, str] = field(default_factory=dict)


class DeviceHeldError(UniOrchError):
    """A device does not become free, though the head has given it to no other job."""

    def __init__(self, device: str) -> None:
        super().__init__(f"{device} is still held by processes that do not end; look for them on its node")
        self.failure = Failure(str(self), transient=True, device=device, device_fault=True)


@dataclass(frozen=True)
class DeviceLocks:
    """A device's lock is held by the keeper of its last user, even if the agent that started that is dead."""

    folder: Path

    async def take(self, device: Device, seconds: float) -> IO[bytes] | None:
        """The open file that holds the lock, or None if the device does not become free in that time."""
        self.folder.mkdir(exist_ok=True)
        deadline = time.monotonic() + seconds
        with ExitStack() as stack:
            file = stack.enter_context((self.folder / device.id.replace("/", "-")).open("ab"))
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    stack.pop_all()
                    return file
                await asyncio.sleep(0.05)
        return None


def discover(name: str, backends: Mapping[str, ChipBackend]) -> Inventory:
    return Inventory(Node(name, numbered(name, find_devices(backends))), {})


def with_health(node: Node, backends: Mapping[str, ChipBackend]) -> Node:
    """Blocks while it asks the backends. The devices of one that fails to answer count as unhealthy."""
    devices = {device.id: device for device in node.devices}
    for name in {device.backend for device in node.devices}:
        own = [device for device in node.devices if device.backend == name]
        try:
            found = within_deadline(f"health of {name}", partial(_health_by_id, backends[name], own))
        except PluginError as error:
            found = {device.id: Health(f"the {name} plugin cannot tell its state: {error}") for device in own}
        devices |= {device.id: replace(device, **asdict(found[device.id])) for device in own}
    return replace(node, devices=tuple(devices.values()))


def provide(
    name: str, spec: NodeSpec, backends: Mapping[str, ChipBackend], taken: Counter[str], source: str = ""
) -> Inventory | None:
    """The node that ``spec`` in the file ``source`` describes, if this machine has its chips beyond those ``taken``."""
    devices, throttles, used = [], {}, taken.copy()
    for index, wanted in enumerate(spec.each_device):
        device = _first_offer(backends, wanted.chip, used[wanted.chip])
        if device is None:
            return None
        used[wanted.chip] += 1
        if wanted.memory_gb is not None:
            limit = min(device.memory_bytes, int(wanted.memory_gb * (1 << 30)))
            device = replace(device, memory_bytes=limit, memory_pool="", pool_bytes=0)
        if wanted.throttle is not None and wanted.throttle < 1:
            throttles[f"{name}/{index}"] = wanted.throttle
            device = replace(device, emulated=True)
        devices.append(device)
    taken |= used
    folder = Path(source).absolute().parent if source else Path.cwd()
    pythons = {key: str(folder / Path(path).expanduser()) if "/" in path else path for key, path in spec.python.items()}
    return Inventory(Node(name, numbered(name, devices), spec.network_gbps or 0.0), throttles, pythons)


def split_cluster(
    cluster: ClusterFile | None, backends: Mapping[str, ChipBackend]
) -> tuple[list[Inventory], list[NodeSpec]]:
    """The nodes that this machine can be, and those that are only described."""
    if cluster is None:
        return [discover(LOCAL_NODE, backends)], []
    present: list[Inventory] = []
    described: list[NodeSpec] = []
    taken: Counter[str] = Counter()
    for spec in cluster.nodes:
        trial = taken.copy()
        room = len(present) + spec.count <= MAX_EMBEDDED_NODES
        found = [provide(name, spec, backends, trial, cluster.source) for name in spec.names] if room else [None]
        if all(found):
            present.extend(filter(None, found))
            taken = trial
        else:
            described.append(spec)
    return present, described


def _first_offer(backends: Mapping[str, ChipBackend], chip: str, position: int) -> Device | None:
    """The CPU is asked first, so that a file of CPUs wakes no driver."""
    for backend in sorted(backends.values(), key=lambda backend: backend.name != "cpu"):
        try:
            if offer := within_deadline(f"devices of {backend.name}", partial(backend.provide, chip, position)):
                return replace(offer, backend=backend.name)
        except PluginError as error:
            warn_unlisted(backend.name, str(error))
    return None


def _health_by_id(backend: ChipBackend, devices: Sequence[Device]) -> dict[str, Health]:
    return {device.id: health for device, health in zip(devices, backend.health(devices), strict=True)}


def numbered(node: str, devices: Sequence[Device]) -> tuple[Device, ...]:
    return tuple(replace(device, id=f"{node}/{index}") for index, device in enumerate(devices))
