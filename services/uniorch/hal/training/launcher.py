"""Starts a training worker under a keeper of its own, once its device is free."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from uniorch.core.cluster import Device
from uniorch.core.formats.base_record import pinned_commits
from uniorch.core.formats.hub import hub_fields, local_folder
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.worker_protocol import DESCRIPTORS_VARIABLE, DEVICE_VARIABLE, Assignment
from uniorch.hal.affinity import nearby_cores
from uniorch.hal.files.relay import FileRelay
from uniorch.hal.interpreters import Interpreters
from uniorch.hal.inventory import DEVICE_WAIT_SECONDS, DeviceHeldError, DeviceLocks
from uniorch.hal.leftovers import MARK_VARIABLE
from uniorch.hal.orders import Order
from uniorch.hal.overlays import worker_environment
from uniorch.hal.processes import ProcessTree

WORKER_MODULE = "uniorch.train.worker"
# The last holder of a device is usually gone by then.
QUIET_WAIT_SECONDS = 5.0


@dataclass(frozen=True)
class Launcher:
    """What a node's workers start with. ``devices`` gives all the node's, and measuring them holds ``busy``."""

    node: str
    devices: Callable[[], Sequence[Device]]
    throttles: Mapping[str, float]
    interpreters: Interpreters
    locks: DeviceLocks
    busy: asyncio.Lock
    relay: FileRelay | None
    mark: str

    async def launch(
        self, tree: ProcessTree, order: Order, device: Device, descriptors: Sequence[int], say: Callable[[str], None]
    ) -> None:
        """The worker inherits ``descriptors``."""
        assert isinstance(order.work, Assignment)
        own, backends = {each.id: each for each in self.devices()}, self.interpreters.backends
        device, account = own[device.id], order.account()
        async with self.busy:
            await self.interpreters.check([device], order.work.job)
        if order.namespace:
            await asyncio.to_thread(_download, order.work)
        cores = await asyncio.to_thread(nearby_cores, list(own.values()), backends)
        # A vendor's library reaches only the devices that it sees.
        alike = [own[each.id] for each in order.devices_on(self.node) if own[each.id].backend == device.backend]
        environment = {
            "OMP_NUM_THREADS": "1",
            **(worker_environment(order.own_address) if order.namespace else {}),
            **backends[device.backend].worker_environment(alike if device in alike else [device]),
            MARK_VARIABLE: self.mark,
            DEVICE_VARIABLE: json.dumps(asdict(device)),
            DESCRIPTORS_VARIABLE: " ".join(map(str, descriptors)),
        }
        if not (lock := await self.locks.take(device, QUIET_WAIT_SECONDS)):
            say(f"waiting for {device.id}, which earlier processes still hold")
            if not (lock := await self.locks.take(device, DEVICE_WAIT_SECONDS - QUIET_WAIT_SECONDS)):
                raise DeviceHeldError(device.id)
        with lock:
            await tree.start(
                [self.interpreters.python(device), "-u", "-m", WORKER_MODULE],
                environment,
                locks=[lock.fileno()],
                pass_fds=descriptors,
                account=account,
                relay=partial(self.relay.converse, order.job_id, order.team, account) if self.relay else None,
                namespace=order.namespace,
                cores=cores.get(device.id),
                worker=True,
            )


def _download(assignment: Assignment) -> None:
    """A team's network has no route to the hub, so its workers must find the files in the cache."""
    for field in hub_fields(assignment.job):
        commits = pinned_commits(OutputFolder(Path(assignment.job.source_run or assignment.output)))
        local_folder(assignment.job, field, weights=field == "model", commits=commits)
