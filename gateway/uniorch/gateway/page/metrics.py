"""The gateway's and the fleet's figures, for Prometheus."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from uniorch.core.errors import UnavailableError, UniOrchError
from uniorch.gateway.counts import BUCKET_SECONDS
from uniorch.gateway.page.reader import Reader
from uniorch.gateway.page.views import state_of, vendor_of
from uniorch.gateway.proxy import Proxy
from uniorch.rpc.vitals import Vitals

# Each costs a call.
MAX_JOBS_WITH_CURVES = 100
PROBLEM_KINDS = ("task", "scheduler", "database", "disk")


async def exposition(proxy: Proxy, vitals: Vitals, reader: Reader) -> bytes:
    """Jobs are those that the token may see. While HHEM is down, the gateway's own figures still come."""
    reader.caller()
    families = [*_gateway(proxy), *ProcessCollector(registry=None).collect()]
    fleet: Iterable[Metric] = ()
    problems = Counter({(service, kind): 0 for service in ("gateway", "hhem") for kind in PROBLEM_KINDS})
    problems.update(("gateway", each.kind) for each in vitals.problems())
    try:
        health = await reader.get("GetHealth")
        problems.update(("hhem", each.kind) for each in health.problems)
        families.append(_gauge("state_free_bytes", "The free space of the head's disk.", "", {(): health.free_bytes}))
        nodes, quotas = await reader.listed("ListNodes"), await reader.listed("ListQuotas")
        jobs = await reader.listed("ListJobs", unfinished_only=True)
        training = [job for job in jobs if job.step and job.devices][:MAX_JOBS_WITH_CURVES]
        sampled = [
            (job, await reader.get("SampleSteps", job_id=job.id, count=1, with_newest_ranks=True)) for job in training
        ]
        fleet = _fleet(nodes, quotas, jobs, {(job.id, job.team): each.steps[-1] for job, each in sampled if each.steps})
    except UniOrchError as error:
        if not (isinstance(error, UnavailableError) or problems["hhem", "database"]):
            raise
    families.append(_gauge("hhem_up", "Whether HHEM answered.", "", {(): bool(fleet)}))
    families.append(_gauge("problems", "What 'uniorch health' finds wrong.", "service kind", problems))
    families.append(_gauge("healthy", "Whether it finds nothing.", "", {(): bool(fleet) and not problems.total()}))
    collector: Any = SimpleNamespace(collect=lambda: [*families, *fleet])
    return await asyncio.to_thread(generate_latest, collector)


def _gateway(proxy: Proxy) -> Iterator[Metric]:
    counts = proxy.counts
    yield _counter("gateway_calls", "Calls that have ended.", "method code", counts.calls)
    yield _counter("gateway_refusals", "Calls that the gateway refused.", "filter", counts.refusals)
    yield _gauge("gateway_open_calls", "Calls in progress, streams included.", "method", counts.open_calls)
    yield _gauge("gateway_config_ok", "Whether the filters' file is in force.", "", {(): not proxy.chain.problem})
    seconds = HistogramMetricFamily("uniorch_gateway_call_seconds", "How long forwarded calls took.", labels=["method"])
    bounds = [*map(str, BUCKET_SECONDS), "+Inf"]
    for method, buckets in counts.buckets.items():
        seconds.add_metric([method], list(zip(bounds, accumulate(buckets), strict=True)), counts.seconds[method])
    yield seconds


def _fleet(
    nodes: Sequence[Any], quotas: Sequence[Any], jobs: Sequence[Any], steps: Mapping[Any, Any]
) -> Iterator[Metric]:
    yield _gauge("nodes", "Nodes that have joined.", "state", Counter(map(state_of, nodes)))
    yield _gauge("devices", "Devices.", "vendor chip state", Counter(each for node in nodes for each in _states(node)))
    devices = {(each.id, each.chip): each for node in nodes if state_of(node) != "down" for each in node.devices}
    for name, field, text in (
        ("device_load", "load", "How busy a device is, from 0 to 1."),
        ("device_used_memory_bytes", "used_memory_bytes", "A device's memory in use."),
    ):
        known = {key: getattr(each, field) for key, each in devices.items() if each.HasField(field)}
        yield _gauge(name, text, "device chip", known)
    for field, text in (("used", "Devices that a team holds."), ("share", "Devices that a team is sure of.")):
        yield _gauge(f"team_{field}_devices", text, "team chip", {(q.team, q.chip): getattr(q, field) for q in quotas})
    yield _gauge("jobs", "Unfinished jobs.", "team state", Counter((job.team, state_of(job)) for job in jobs))
    for field in ("step", "loss", "step_seconds", "predicted_step_seconds"):
        latest = {key: getattr(each, field) for key, each in steps.items()}
        yield _gauge(f"job_{field}", f"The newest {field} of a running job.", "job_id team", latest)
    ranks = {
        (job.id, job.team, worker.device): timings[worker.rank]
        for job in jobs
        if (job.id, job.team) in steps and len(timings := steps[job.id, job.team].ranks) == len(job.workers)
        for worker in job.workers
    }
    mfu = {(*key, each.mfu_source): each.mfu for key, each in ranks.items() if each.HasField("mfu")}
    yield _gauge("job_mfu", "A device's model FLOPs utilisation, from 0 to 1.", "job_id team device source", mfu)
    peaks = {key: each.peak_memory_bytes for key, each in ranks.items() if each.peak_memory_bytes}
    yield _gauge("job_peak_memory_bytes", "The most that a job has held of a device.", "job_id team device", peaks)


def _states(node: Any) -> Iterator[tuple[str, str, str]]:
    held, state = {each.device for each in node.holders}, state_of(node)
    for device in node.devices:
        idle = "free" if state == "ready" else "drained"
        use = "down" if state == "down" else "unhealthy" if device.problem else "held" if device.id in held else idle
        yield vendor_of(device), device.chip, use


def _gauge(name: str, text: str, labels: str, values: Mapping[Any, float]) -> Metric:
    return _filled(GaugeMetricFamily(f"uniorch_{name}", text, labels=labels.split()), values)


def _counter(name: str, text: str, labels: str, values: Mapping[Any, float]) -> Metric:
    return _filled(CounterMetricFamily(f"uniorch_{name}", text, labels=labels.split()), values)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, values: Mapping[Any, float]) -> Metric:
    for key, value in values.items():
        family.add_metric([key] if isinstance(key, str) else key, float(value))
    return family
