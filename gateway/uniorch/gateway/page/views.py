"""What the page's script is sent. Long lists are built in a thread, so that calls keep flowing meanwhile."""

from __future__ import annotations

import asyncio
import math
import time
from typing import Any

from uniorch.core.status import Interruption, title_of
from uniorch.core.worker_protocol import RankTiming
from uniorch.gateway.page.reader import Reader
from uniorch.rpc.convert import from_message, to_dict
from uniorch.rpc.paging import MAX_PAGE_SIZE

CURVE_POINTS = 300
TITLE_CHARACTERS = 200

_VENDORS = {"nvidia": "NVIDIA", "ascend": "Huawei Ascend", "rocm": "AMD", "cpu": "CPU"}
_JOB_FIELDS = ("id", "team", "user", "priority", "reason", "step", "steps")
_JOB_TIMES = ("submitted_at", "queued_at", "started_at", "ended_at")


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
    sampled = await reader.get("SampleSteps", job_id=job_id, count=CURVE_POINTS, with_newest_ranks=True)
    return await asyncio.to_thread(lambda: {**_details(status), **_progress(status, sampled), "now": time.time()})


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
    fields["name"] = title_of(status.name, status.command)[:TITLE_CHARACTERS] or status.id
    return {**fields, "state": state_of(status), "device_count": len(status.devices)}


def _details(status: Any) -> dict[str, Any]:
    return {
        **_job(status),
        **{name: getattr(status, name) for name in ("attempt", "saved_step", "error", "preemptions")},
        **{name: list(getattr(status, name)) for name in ("devices", "command", "failures")},
        "exit_status": status.exit_status if status.HasField("exit_status") else None,
        "chips": {each.id: f"{each.chip}, emulated" if each.emulated else each.chip for each in status.plan.devices},
        "goodput": status.goodput if status.HasField("goodput") else None,
        "lost_seconds": status.lost_seconds,
        "interruptions": [_interruption(from_message(each, Interruption)) for each in status.interruptions],
        "left_out": [[each.device, each.reason] for each in status.plan.left_out],
        "replicas": [
            {"samples": each.samples, "stages": [[stage.layers, list(stage.devices)] for stage in each.stages]}
            for each in status.plan.replicas
        ],
    }


def _interruption(each: Interruption) -> dict[str, Any]:
    return {"at": each.began_at, "step": each.step, "cause": each.cause, "consequence": each.consequence}


def _progress(status: Any, sampled: Any) -> dict[str, Any]:
    curve = [
        {
            "step": each.step,
            "loss": _finite(each.loss),
            "measured": _finite(each.step_seconds),
            "predicted": _finite(each.predicted_step_seconds) or None,
        }
        for each in sampled.steps
    ]
    evaluations = [{"step": each.step, "eval_loss": _finite(each.eval_loss)} for each in sampled.evaluations]
    newest = sampled.steps[-1] if sampled.steps else None
    # The newest step may be from before the plan changed.
    fits = newest and (len(newest.samples), len(newest.ranks)) == (len(status.plan.replicas), len(status.plan.devices))
    samples = list(newest.samples) if newest else []
    return {
        "curve": curve,
        "evaluations": evaluations,
        "samples": samples,
        "ranks": _ranks(status, newest) if fits else [],
    }


def _ranks(status: Any, step: Any) -> list[dict[str, Any]]:
    """A device's ``share`` of a step's work: its replica's of the samples, times its own of the replica's layers."""
    timings = {
        device.id: from_message(each, RankTiming) for device, each in zip(status.plan.devices, step.ranks, strict=True)
    }
    rows = []
    for replica, samples in zip(status.plan.replicas, step.samples, strict=True):
        layers = sum(stage.layers for stage in replica.stages)
        for stage in replica.stages:
            share = samples / sum(step.samples) * (stage.layers / layers if layers else 1) / len(stage.devices)
            for device in stage.devices:
                timing = timings[device]
                waiting = timing.waiting_seconds(step.step_seconds) / step.step_seconds if step.step_seconds else 0.0
                mfu = {"mfu": timing.mfu and _finite(timing.mfu), "mfu_source": timing.mfu_source}
                rows.append({"device": device, "share": share, "waiting": _finite(waiting), **mfu})
    return rows


def _finite(value: float) -> float | None:
    """JSON has no word for the loss of a run that has diverged."""
    return value if math.isfinite(value) else None
