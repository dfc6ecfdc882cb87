"""Measures devices in a subprocess, and remembers the results."""

from __future__ import annotations

import hashlib
import json
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import psutil
from pydantic import TypeAdapter

from uniorch.core.cluster import Device, Node, Profile
from uniorch.core.errors import UniOrchError
from uniorch.core.formats.files import write_json
from uniorch.core.host.folders import cache_folder
from uniorch.core.worker_protocol import Measured, Message
from uniorch.hal.interpreters import Interpreters
from uniorch.hal.processes import ProcessTree

FORMAT_VERSION = 4
FRESH_SECONDS = 30 * 24 * 3600
# With fewer cores idle than this, other work has probably slowed the measurement, and it is soon taken again.
MIN_IDLE_CORES, DISTURBED_FRESH_SECONDS = 0.25, 3600


async def profiled(node: Node, throttles: Mapping[str, float], interpreters: Interpreters, *, refresh: bool) -> Node:
    """The node, described and measured. A device that has a problem, or whose Python has no torch, gets no profile."""
    devices, by_kind = [], {}
    for device in (await interpreters.describe(node)).devices:
        throttle, torch = (
            throttles.get(device.id, 1.0),
            (await interpreters.environment([device])).packages.get("torch"),
        )
        if torch and not device.problem:
            # Devices of one kind on one machine share a profile.
            kind = (socket.gethostname(), device.chip, device.description, throttle, torch)
            path = cache_folder() / "profiles" / f"{hashlib.sha256(repr(kind).encode()).hexdigest()[:16]}.json"
            if kind not in by_kind:
                known = None if refresh else device.profile or _stored(path)
                by_kind[kind] = known or await _measure(device, throttle, interpreters, path)
            device = replace(device, profile=by_kind[kind])
        devices.append(device)
    return replace(node, devices=tuple(devices))


def _stored(path: Path) -> Profile | None:
    """One that is old or unreadable is measured again."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(path.read_text())
        age_seconds = time.time() - stored["measured_at"]
        fresh_seconds = DISTURBED_FRESH_SECONDS if stored.get("disturbed") else FRESH_SECONDS
        if stored["format_version"] == FORMAT_VERSION and age_seconds < fresh_seconds:
            return TypeAdapter(Profile).validate_python(stored["profile"])
    return None


async def measured(device: Device, throttle: float, interpreters: Interpreters) -> Measured:
    messages: list[Message] = []
    logs: list[str] = []
    tree = ProcessTree({0: throttle}, messages.append, logs.append)
    command = [interpreters.python(device), "-m", "uniorch.train.profiling.device", json.dumps(asdict(device))]
    await tree.start(command, interpreters.backends[device.backend].worker_environment([device]))
    try:
        await tree.wait()
    finally:
        tree.stop()
    found = next((message for message in messages if isinstance(message, Measured)), None)
    if found is None:
        raise UniOrchError(
            f"{device.id} could not be measured: {logs[-1] if logs else 'no output'}; run uniorch doctor"
        )
    return found


async def _measure(device: Device, throttle: float, interpreters: Interpreters, path: Path) -> Profile:
    started, idle_before = time.monotonic(), psutil.cpu_times().idle
    found = await measured(device, throttle, interpreters)
    disturbed = (psutil.cpu_times().idle - idle_before) / (time.monotonic() - started) < MIN_IDLE_CORES
    profile = Profile(
        found.flops_per_second,
        found.memory_bytes_per_second,
        "measured",
        found.kernel_seconds,
        found.bf16_flops_per_second,
        found.kernels,
    )
    with suppress(OSError):  # Without a cache, the next run just measures again.
        path.parent.mkdir(parents=True, exist_ok=True)
        stored = {"format_version": FORMAT_VERSION, "measured_at": time.time(), "profile": asdict(profile)}
        write_json(path, {**stored, "device": device.description, "throttle": throttle, "disturbed": disturbed})
    return profile
