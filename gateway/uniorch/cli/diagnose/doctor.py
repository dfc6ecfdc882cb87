"""``uniorch doctor``."""

from __future__ import annotations

import asyncio
import shutil
from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from uniorch.cli.embedded import LocalFleet
from uniorch.cli.output.terminal import print_json, printable
from uniorch.cli.plan.text import chip_label
from uniorch.core.chip import ChipBackend, chip_backends, devices_of
from uniorch.core.cluster import Device
from uniorch.core.errors import UniOrchError
from uniorch.core.formats.units import format_bytes
from uniorch.core.host.network import LOOPBACK, listen
from uniorch.hal.interpreters import Interpreters, by_backend
from uniorch.hal.inventory import Inventory, with_health
from uniorch.hal.processes import ProcessTree
from uniorch.hal.profiles import profiled
from uniorch.hal.torchrun import torchrun_command

ENOUGH_SHARED_BYTES = 256 << 20
ALL_REDUCE_SECONDS = 90


@dataclass(frozen=True)
class Finding:
    """The result of one check."""

    check: str
    result: Literal["ok", "warning", "failed"]
    detail: str
    remedy: str = ""


def run_doctor(cluster: Path | None, *, as_json: bool) -> None:
    report(_examine(LocalFleet.load(cluster, to_run=True)), as_json=as_json)


def report(examination: AsyncIterator[Finding], *, as_json: bool) -> None:
    """Prints each finding as it comes, and raises at the end if any has failed."""

    async def collect() -> list[Finding]:
        findings = []
        async for finding in examination:
            findings.append(finding)
            if not as_json:
                remedy = f"\n{'':<9}remedy: {finding.remedy}" if finding.remedy else ""
                print(printable(f"{finding.result:<9}{finding.check}: {finding.detail}{remedy}"), flush=True)
        return findings

    findings = asyncio.run(collect())
    if as_json:
        print_json({"checks": [asdict(finding) for finding in findings]})
    if failed := [finding.check for finding in findings if finding.result == "failed"]:
        raise UniOrchError(f"these checks failed: {', '.join(failed)}")


async def torch_finding(devices: Sequence[Device], interpreters: Interpreters) -> Finding:
    """For devices of one backend."""
    name = "torch" if devices[0].backend == "cpu" else f"torch for {devices[0].backend}"
    try:
        await interpreters.check(devices, None)
    except UniOrchError as error:
        return Finding(name, "failed", *str(error).split("; ", 1))
    found = await interpreters.environment(devices)
    versions = [f"{found.packages['torch']} in {interpreters.python(devices[0])}", found.runtime]
    versions += {f"{d.library} {d.library_version}": None for d in found.devices if d.library_version}
    return Finding(name, "ok", ", ".join(filter(None, versions)))


async def _examine(fleet: LocalFleet) -> AsyncIterator[Finding]:
    backends, working = chip_backends(fleet.plugins), list[str]()
    used = {device.backend for inventory in fleet.present for device in inventory.node.devices}
    for name in sorted(backends.keys() - used - {"cpu"}):
        yield unused_finding(backends[name])
    for name, reason in fleet.plugins.failures.items():
        yield Finding(f"plugin {name}", "warning", f"disabled ({reason})", "reinstall or uninstall its package")
    if not used:
        yield Finding("devices", "failed", "none found", "reinstall UniOrch, and install the plugin for your chips")
    shown = set()
    for inventory in fleet.present:
        interpreters = Interpreters(backends, inventory.pythons)
        for name, devices in by_backend(inventory.node.devices).items():
            if (name, python := interpreters.python(devices[0])) not in shown:
                shown.add((name, python))
                yield (torch := await torch_finding(devices, interpreters))
                if torch.result == "ok":
                    working.append(python)
                    yield await _transformers(devices, interpreters)
        async for finding in _devices(inventory, interpreters):
            yield finding
    yield _shared_memory()
    for transport in ("shm", "tcp") if working else ():
        yield await _all_reduce(transport, working[0])


def unused_finding(backend: ChipBackend) -> Finding:
    try:
        chips = ", ".join(device.chip for device in devices_of(backend))
    except UniOrchError as error:
        return Finding(f"plugin {backend.name}", "warning", *str(error).split("; ", 1))
    return Finding(f"plugin {backend.name}", "ok", f"{chips}, not in the cluster file" if chips else "no device")


async def _transformers(devices: Sequence[Device], interpreters: Interpreters) -> Finding:
    found = await interpreters.environment(devices)
    if problem := found.lacks(["transformers"]):
        return Finding("transformers", "failed", *f"{interpreters.python(devices[0])} {problem}".split("; ", 1))
    return Finding("transformers", "ok", found.packages["transformers"])


async def _devices(inventory: Inventory, interpreters: Interpreters) -> AsyncIterator[Finding]:
    try:
        node = with_health(inventory.node, interpreters.backends)
        node = await profiled(node, inventory.throttles, interpreters, refresh=True)
    except UniOrchError as error:
        yield Finding("devices", "failed", str(error), "check that 'import torch' works and sees the device")
        return
    for device in node.devices:
        speed = f"{device.profile.flops_per_second / 1e9:,.0f} GFLOP/s measured" if device.profile else "not measured"
        memory = format_bytes(device.memory_bytes) + (" shared" if device.memory_pool else "")
        detail = f"{chip_label(device)}, {device.description}, {memory}, {device.problem or speed}"
        yield Finding(f"device {device.id}", "failed" if device.problem else "ok", detail)


def _shared_memory() -> Finding:
    remedy = "TCCL falls back to TCP, which is slower; start the container with --shm-size=1g, or enlarge /dev/shm"
    try:
        free = shutil.disk_usage("/dev/shm").free
    except OSError as error:
        return Finding("shared memory", "warning", f"/dev/shm: {error.strerror}", remedy)
    detail = f"{format_bytes(free)} free in /dev/shm"
    if free < ENOUGH_SHARED_BYTES:
        return Finding("shared memory", "warning", detail, remedy)
    return Finding("shared memory", "ok", detail)


async def _all_reduce(transport: str, python: str) -> Finding:
    name, logs = f"all-reduce over {transport}", list[str]()
    tree = ProcessTree({}, lambda _: None, logs.append)
    with listen(LOOPBACK) as store:
        port = store.getsockname()[1]
        command = torchrun_command(
            "uniorch.train.profiling.selfcheck", 2, LOOPBACK, port, store, tree.folder, python=python
        )
        environment = {"OMP_NUM_THREADS": "1", "UNIORCH_TCCL_TRANSPORT": transport}
        await tree.start(command, environment, pass_fds=[store.fileno()])
    timer = asyncio.get_running_loop().call_later(ALL_REDUCE_SECONDS, tree.stop)
    status = await tree.wait()
    timer.cancel()
    if status == 0:
        return Finding(name, "ok", "two ranks summed 4 MiB, and every value is right")
    reason = logs[-1] if logs else f"no result within {ALL_REDUCE_SECONDS} s"
    if transport == "shm":
        return Finding(name, "warning", reason, "enlarge /dev/shm, or set UNIORCH_TCCL_TRANSPORT=tcp")
    return Finding(name, "failed", reason, "allow connections on loopback, and check UNIORCH_INTERFACE if it is set")
