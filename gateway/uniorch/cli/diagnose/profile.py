"""``uniorch profile``: measures a job's layers on each kind of device of this machine."""

from __future__ import annotations

import asyncio
import json
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from uniorch.cli.embedded import LocalFleet
from uniorch.cli.output.terminal import printable
from uniorch.core.chip import ChipBackend, chip_backends
from uniorch.core.cluster import Device
from uniorch.core.errors import InputError, UniOrchError
from uniorch.core.formats.files import write_json
from uniorch.core.formats.hub import read_config
from uniorch.core.formats.layer_times import LayerTimes, LayerTiming
from uniorch.core.job import Job
from uniorch.hal.interpreters import Interpreters
from uniorch.hal.processes import ProcessTree
from uniorch.hhem.planning.layout import choose_precision

MICROBATCH_SIZES = (1, 4)


def run_profile(job_path: Path, cluster: Path | None, target: Path) -> None:
    job, fleet = Job.from_file(job_path), LocalFleet.load(cluster, to_run=True)
    if job.model is None:
        raise job.error("factory", "only a job with a 'model' has layers to profile; this one is measured as it runs")
    read_config(job)
    if target.exists() or not target.absolute().parent.is_dir():
        raise InputError(f"{target}: already exists, or its folder does not; give a new file with --to")
    kinds, backends = defaultdict(list), chip_backends(fleet.plugins)
    for inventory in fleet.present:
        interpreters = Interpreters(backends, inventory.pythons)
        asyncio.run(interpreters.check(inventory.node.devices, job))
        for device in inventory.node.devices:
            throttle = inventory.throttles.get(device.id, 1.0)
            kinds[device.chip, device.description, throttle, interpreters.python(device)].append(device)
    timings = [
        timing
        for (*_, throttle, python), devices in kinds.items()
        for timing in _measure(job, devices, throttle, python, backends[devices[0].backend])
    ]
    write_json(target, LayerTimes(timings=tuple(timings)).model_dump(mode="json", exclude_none=True))
    print(printable(f"To plan with these times, add to the job file:  layer_times: {target.resolve()}"))


def _measure(
    job: Job, devices: list[Device], throttle: float, python: str, backend: ChipBackend
) -> Iterator[LayerTiming]:
    """CPU devices differ by their throttle, so their timings name them. An accelerator's serve its whole chip type."""
    device = devices[0]
    precision = choose_precision(job.precision, [device])
    if precision is None:
        return
    sizes = sorted({min(size, job.microbatch_size or job.global_batch_size) for size in MICROBATCH_SIZES})
    request = json.dumps([job.model_dump(mode="json", exclude={"layout"}), asdict(device), precision, sizes])
    logs: list[str] = []

    async def run(result: Path) -> int:
        tree = ProcessTree({0: throttle}, lambda _: None, logs.append)
        command = [python, "-m", "uniorch.train.profiling.layers", request, str(result)]
        await tree.start(command, backend.worker_environment([device]))
        return await tree.wait()

    with tempfile.TemporaryDirectory() as folder:
        if asyncio.run(run(result := Path(folder, "timings.json"))):
            raise UniOrchError(f"{device.id} could not run three layers of the model: {logs[-1] if logs else ''}")
        measured = LayerTimes.from_file(result).timings
    named = tuple(each.id for each in devices) if device.chip == "cpu" else ()
    for timing in measured:
        layer, head = (1e3 * sum(seconds) for seconds in (timing.layer_seconds, timing.head_seconds))
        print(f"{device.id}, micro-batch {timing.microbatch_size}: a layer {layer:.1f} ms, the two ends {head:.1f} ms")
        yield timing.model_copy(update={"devices": named})
