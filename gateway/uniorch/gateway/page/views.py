"""What the page's script is sent. Long lists are built in a thread, so that calls keep flowing meanwhile."""

from __future__ import annotations

import asyncio
import math
import time
from collections import deque
from contextlib import aclosing
from typing import Any

from uniorch.gateway.page.reader import Reader
from uniorch.rpc.convert import to_dict
from uniorch.rpc.paging import MAX_PAGE_SIZE

CURVE_POINTS = 300
LOG_LINES = 200
LOG_LINE_CHARACTERS = 2000
LOG_SECONDS = 1.0

_VENDORS = {"nvidia": "NVIDIA", "ascend": "Huawei Ascend", "rocm": "AMD", "cpu": "CPU"}
_JOB_FIELDS = ("id", "name", "team", "user", "priority", "reason", "step", "steps")
_JOB_TIMES = ("submitted_at", "started_at", "ended_at")


def vendor_of(device: Any) -> str:
    return "Hygon" if device.chip.startswith("dcu") else _VENDORS.get(device.backend, device.backend or "Other")


def state_of(status: Any) -> str:
    """Of a job or a node."""
    return str(status.State.Name(status.state)).removeprefix("STATE_").lower()


async def nodes(reader: Reader) -> dict[str, Any]:
    listed, quotas = await reader.listed("ListNodes"), await reader.listed("ListQuotas")
    return await asyncio.to_thread(lambda: {"nodes": list(map(_node, listed)), "quotas": list(map(to_dict, quotas))})


async def links(reader: Reader) -> dict[str, Any]:
    listed = await reader.listed("ListLinks")
    rows = (
        [each.host_a, each.host_b, _finite(each.bytes_per_second), _finite(each.latency_seconds)] for each in listed
    )
    return {"links": await asyncio.to_thread(list, rows)}


async def jobs(reader: Reader) -> dict[str, Any]:
    """All that are unfinished, and the ended ones among the newest."""
    unfinished = await reader.listed("ListJobs", unfinished_only=True)
    newest = await reader.get("ListJobs", newest_first=True, page_size=MAX_PAGE_SIZE)
    latest = {each.id: each for each in (*unfinished, *newest.jobs)}
    return {"jobs": await asyncio.to_thread(list, map(_job, latest.values())), "now": time.time()}


async def job(reader: Reader, job_id: str) -> dict[str, Any]:
    status = await reader.get("GetJob", job_id=job_id)
    sampled = await reader.get("SampleSteps", job_id=job_id, count=CURVE_POINTS)
    curve = [
        {
            "step": each.step,
            "loss": _finite(each.loss),
            "eval_loss": _finite(each.eval_loss) if each.HasField("eval_loss") else None,
            "measured": _finite(each.step_seconds),
            "predicted": _finite(each.predicted_step_seconds) or None,
        }
        for each in sampled.steps
    ]
    samples = list(sampled.steps[-1].samples) if sampled.steps else []
    return {**await asyncio.to_thread(_details, status), "curve": curve, "samples": samples, "now": time.time()}


async def log(reader: Reader, job_id: str, after_sequence: int) -> dict[str, Any]:
    """The last lines of as much as can be read quickly. If there is ``more``, the script asks again."""
    lines: deque[tuple[str, str]] = deque(maxlen=LOG_LINES)
    until, more = time.monotonic() + LOG_SECONDS, False
    async with aclosing(reader.past_events(job_id, after_sequence)) as responses:
        async for response in responses:
            logged = (each.log for each in response.events if each.HasField("log"))
            lines.extend((each.node, each.text[:LOG_LINE_CHARACTERS]) for each in logged)
            after_sequence = response.last_sequence
            if more := time.monotonic() > until:
                break
    return {"lines": list(lines), "keep": LOG_LINES, "after": after_sequence, "more": more}


def _node(node: Any) -> dict[str, Any]:
    holders = {each.device: each for each in node.holders}
    devices = [_device(each, holders.get(each.id)) for each in node.devices]
    return {"name": node.name, "state": state_of(node), "reason": node.reason, "devices": devices}


def _device(device: Any, holder: Any) -> dict[str, Any]:
    view = {"id": device.id, "chip": device.chip, "vendor": vendor_of(device), "memory": device.memory_bytes}
    if device.HasField("load"):
        view["load"] = _finite(round(device.load, 2))
    if device.HasField("used_memory_bytes"):
        view["used_memory"] = device.used_memory_bytes
    if holder:
        view.update(team=holder.team, job=holder.job_id)
    if device.problem:
        view["problem"] = device.problem
    if device.emulated:
        view["emulated"] = True
    return view


def _job(status: Any) -> dict[str, Any]:
    fields = {name: getattr(status, name) for name in (*_JOB_FIELDS, *_JOB_TIMES)}
    return {**fields, "state": state_of(status), "device_count": len(status.devices)}


def _details(status: Any) -> dict[str, Any]:
    return {
        **_job(status),
        **{name: getattr(status, name) for name in ("attempt", "saved_step", "error", "preemptions")},
        **{name: list(getattr(status, name)) for name in ("devices", "command", "failures")},
        "exit_status": status.exit_status if status.HasField("exit_status") else None,
        "chips": {each.id: f"{each.chip}, emulated" if each.emulated else each.chip for each in status.plan.devices},
        "left_out": [[each.device, each.reason] for each in status.plan.left_out],
        "replicas": [
            {"samples": each.samples, "stages": [[stage.layers, list(stage.devices)] for stage in each.stages]}
            for each in status.plan.replicas
        ],
    }


def _finite(value: float) -> float | None:
    """JSON has no word for the loss of a run that has diverged."""
    return value if math.isfinite(value) else None
