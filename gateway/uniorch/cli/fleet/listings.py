"""Jobs and nodes as tables or JSON."""

from __future__ import annotations

import itertools
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from uniorch.cli.output.terminal import make_console, make_table, print_json, print_json_list, print_rows, printable
from uniorch.cli.plan.text import chip_label
from uniorch.core.formats.units import format_duration
from uniorch.core.status import JobStatus, NodeStatus, QuotaUse, title_of


def show_jobs(jobs: Iterator[JobStatus], *, as_json: bool) -> None:
    """Prints them as they arrive."""
    if as_json:
        print_json_list("jobs", jobs)
    elif first := next(jobs, None):
        headers = ("id", "name", "team", "user", "state", "step", "time", "devices or reason")
        print_rows(headers, map(_job_row, itertools.chain([first], jobs)))
    else:
        print("There are no jobs.")


def show_why(job: JobStatus, *, as_json: bool) -> None:
    if as_json:
        print_json({**asdict(job), "explanation": job.explanation})
        return
    lines = [f"Job {job.id} {job.explanation}"]
    if job.state != "failed" or len(job.failures) > 1:
        lines += [f"  failure {number}: {cause}" for number, cause in enumerate(job.failures, start=1)]
    lines += [f"  after step {each.step}, {each.cause}: the job {each.consequence}" for each in job.interruptions]
    if job.standbys:
        lines.append(f"  warming up to join: {', '.join(job.standbys)}")
    if job.goodput_line:
        lines.append(f"  {job.goodput_line}")
    if job.preemptions:
        lines.append(f"  times preempted or moved: {job.preemptions}")
    if job.saved_step:
        lines.append(f"  step {job.saved_step} is saved in {job.output}")
    print(printable("\n".join(lines)))


def show_cancelled(jobs: Sequence[JobStatus], *, as_json: bool) -> None:
    if as_json:
        print_json({"jobs": [asdict(job) for job in jobs]})
        return
    for job in jobs:
        done = "is cancelled" if job.state == "cancelled" else f"has already {job.state}"
        print(f"job {job.id} {done if job.ended else 'is stopping'}")


def show_nodes(nodes: Sequence[NodeStatus], quotas: Sequence[QuotaUse], *, as_json: bool) -> None:
    if as_json:
        print_json({"nodes": [asdict(node) for node in nodes], "quotas": [asdict(quota) for quota in quotas]})
        return
    if not nodes:
        print("No node has joined. Start an agent with 'uniorch serve hal'.")
        return
    console, headers = make_console(), ("node", "state", "devices", "in use", "by", "reason")
    console.print(make_table(headers, map(_node_row, nodes), left_columns=len(headers)))
    if any(quota.share or quota.limit is not None for quota in quotas):
        rows = ((q.team, q.chip, q.used, q.share, "none" if q.limit is None else q.limit) for q in quotas)
        console.print("", make_table(("team", "chip", "in use", "share", "limit"), rows, left_columns=2))


def show_drained(node: NodeStatus, *, removed: bool, as_json: bool) -> None:
    if as_json:
        print_json(asdict(node))
    else:
        print(f"node {node.name} is {'removed' if removed else node.state}")


def show_released(name: str, node: NodeStatus, *, as_json: bool) -> None:
    if as_json:
        print_json(asdict(node))
        return
    for device in (each for each in node.devices if name in (each.id, node.name)):
        still = f", but it is unusable: {device.problem}" if device.problem else ""
        print(printable(f"{device.id} is not set aside any more{still}"))


def _job_row(job: JobStatus) -> tuple[str, ...]:
    """The time is how long it has waited, or how long ago it first ran."""
    began_at = job.started_at if job.started_at and job.state != "queued" else job.waiting_since
    seconds = (job.ended_at or time.time()) - began_at
    nodes = Counter(device.rpartition("/")[0] for device in job.devices)
    where = ", ".join(f"{count} on {node}" for node, count in nodes.items())
    if len(nodes) > 3:
        where = f"{nodes.total()} on {len(nodes)} nodes"
    name, step = title_of(job.name, job.command), f"{job.step}/{job.steps}" if job.steps else ""
    detail = job.error or job.reason or where
    return (
        job.id,
        _brief(name, 32),
        job.team,
        job.user,
        job.state,
        step,
        format_duration(max(0, seconds)),
        _brief(detail, 120),
    )


def _node_row(node: NodeStatus) -> tuple[str, ...]:
    chips = ", ".join(f"{count} {chip}" for chip, count in Counter(map(chip_label, node.devices)).items())
    holders = ", ".join(dict.fromkeys(f"{each.team} {each.job_id}".strip() for each in node.holders))
    problems = [f"{device.id}: {device.problem}" for device in node.devices if device.problem]
    reason = "; ".join(filter(None, [node.reason, *problems]))
    return node.name, node.state, chips, f"{len(node.holders)}/{len(node.devices)}", holders, _brief(reason, 400)


def _brief(text: str, characters: int) -> str:
    """On one line, so that no name can pass for another row."""
    line = " ".join(text.split())
    return line if len(line) <= characters else line[: characters - 3] + "..."
