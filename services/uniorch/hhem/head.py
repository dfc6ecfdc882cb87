"""The head: what callers can ask of it, each within the bounds of their team."""

from __future__ import annotations

import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from uniorch.core.caller import Caller, team_of
from uniorch.core.cluster import ClusterFile
from uniorch.core.errors import InputError, LimitError, NotFoundError
from uniorch.core.job import Job, most_devices
from uniorch.core.plan import Plan
from uniorch.core.resources import Script
from uniorch.core.scheduling import Policy, Quota
from uniorch.core.status import Holder, JobStatus, NodeStatus, Problem, QuotaUse, Usage
from uniorch.hhem.execution.wiring import Wiring
from uniorch.hhem.files.hub import Hub
from uniorch.hhem.planning.planner import plan_job
from uniorch.hhem.scheduling.admission import Admission
from uniorch.hhem.scheduling.scheduler import Scheduler
from uniorch.hhem.state import usage
from uniorch.hhem.state.entry import known_steps
from uniorch.hhem.state.member import Member
from uniorch.hhem.state.transitions import JobState
from uniorch.hhem.submission import Submissions
from uniorch.rpc.convert import check_size, work_from_message
from uniorch.rpc.tasks import Lanes
from uniorch.v1 import hhem_pb2 as pb

MAX_UNFINISHED_JOBS = 10_000

# What those who are no admin are told, since the details may name paths and other teams' jobs.
_PROBLEMS = {
    "task": "a background task of the head has failed, and was started again",
    "scheduler": "the scheduler has stopped deciding",
    "database": "the job database is damaged",
    "disk": "the head's disk is nearly full",
}


class Head:
    """The operations behind HHEM's RPCs, which check the caller's rights."""

    def __init__(self, wiring: Wiring, policy: Policy, hub: Hub) -> None:
        self._hub = hub
        self.wiring, self._jobs, self._fleet = wiring, wiring.jobs, wiring.fleet
        self._admission = Admission(wiring.fleet, wiring.cost_models, wiring.errands, wiring.fabric.leaves)
        self.submissions = Submissions(wiring, hub, self._admission)
        self._queries = Lanes(1)
        self.scheduler = Scheduler(wiring, self._admission, policy)

    async def plan(self, caller: Caller, job: Job, described: ClusterFile | None, source: str) -> Plan:
        """On the nodes that are up, and those ``described`` in the cluster file that ``source`` names."""
        self.wiring.teams.refresh()
        await self.submissions.check_paths(caller, job, "")
        if (offered := self._hub.by_id(job.files)) and not caller.sees(offered.team):
            raise NotFoundError("files: the team has made no such offer; offer the job's files again")
        facts = await self.wiring.facts.read(caller.team, job, trusted=caller.is_admin, again=True)
        await self._fleet.profile()
        catalogue = self.wiring.cost_models.catalogue(described.chips if described else ())
        absent = list(catalogue.described(described.nodes, source or "cluster")) if described else []
        up = {node.name for node in self._fleet.nodes()}
        kinds = self._admission.kinds if absent else await self._admission.usable_kinds()
        present = [node for node in kinds.nodes if node.name in up]
        if not present + absent:
            raise InputError("every node is down; see 'uniorch nodes'")
        if twice := up & {node.name for node in absent}:
            raise InputError(
                f"{source or 'cluster'}: node '{min(twice)}' has joined already; describe it by another name"
            )
        cost = self.wiring.cost_models.cost(job, facts, present + absent, await self._fleet.links(present))
        return await self.wiring.errands.plan_for(caller.team, job, partial(plan_job, cost))

    async def submit(self, caller: Caller, request: pb.SubmitJobRequest) -> JobStatus:
        team = team_of(caller, request.team)
        if known := self._jobs.store.by_request(team, request.request_id):
            return self.status(caller, known.id)
        check_size(request)
        checked = await self.submissions.check(replace(caller, team=team), request, work := work_from_message(request))
        job_id, placement = secrets.token_hex(6), checked.placement
        if placement:
            await self._hub.prepare(job_id, placement)
        if known := self._jobs.store.by_request(team, request.request_id):  # A retry has overtaken this call.
            return self.status(caller, known.id)
        if len(self._jobs.entries) >= MAX_UNFINISHED_JOBS:
            raise LimitError(f"{MAX_UNFINISHED_JOBS:,} jobs are unfinished, which is the limit; try again later")
        self.submissions.check_folders(checked)
        status = JobStatus(
            id=job_id,
            name=work.name,
            state=JobState.QUEUED.value,
            output=checked.output,
            steps=known_steps(work),
            team=team,
            user=caller.user,
            priority=work.scheduling.priority,
            command=work.command if isinstance(work, Script) else (),
            submitted_at=time.time(),
            request_id=request.request_id,
            max_devices=most_devices(work),
            chips=work.scheduling.chips,
        )
        self._jobs.add(request, work, status, checked.facts)
        if placement:
            self._hub.placements[job_id] = placement
        self.scheduler.wake(urgent=False)
        return status

    def status(self, caller: Caller, job_id: str) -> JobStatus:
        status = self._jobs.status(job_id)
        if status is None or not caller.sees(status.team):
            raise NotFoundError(f"there is no job '{job_id:.64}'; 'uniorch queue --all' lists the jobs and their ids")
        return status

    def cancel(self, caller: Caller, job_id: str, *, force: bool) -> JobStatus:
        if not self.status(caller, job_id).ended:
            self.scheduler.cancel(self._jobs.entries[job_id], force=force)
        return self.status(caller, job_id)

    def nodes(self, caller: Caller, members: list[Member]) -> Iterator[NodeStatus]:
        holders = defaultdict(list)
        for device, job_id, team, *_ in self._jobs.allocations():
            holders[device.rpartition("/")[0]].append(Holder(device, team, job_id if caller.sees(team) else ""))
        for member in members:
            node, held, devices = member.node, tuple(holders[member.node.name]), self._fleet.devices_of(member)
            reason = "; ".join(filter(None, (member.drained, *member.problems)))
            if not member.up or member.trouble:
                yield NodeStatus(node.name, "down", member.trouble or "its agent is silent", "", devices, held)
            elif member.drained is None:
                yield NodeStatus(node.name, "ready", reason, node.address, devices, held)
            else:
                yield NodeStatus(node.name, "draining" if held else "drained", reason, node.address, devices, held)

    def quotas(self) -> list[QuotaUse]:
        self.wiring.teams.refresh()
        quotas, used = self.wiring.teams.quotas, Counter((each.team, each.chip) for each in self._jobs.allocations())
        found = ((key, quotas.get(key, Quota())) for key in sorted(quotas.keys() | used.keys()))
        return [QuotaUse(*key, quota.share, used[key], quota.limit) for key, quota in found]

    def problems(self, caller: Caller) -> list[Problem]:
        found = self.wiring.vitals.problems()
        return (
            found if caller.is_admin else [Problem(kind, _PROBLEMS[kind]) for kind in sorted({p.kind for p in found})]
        )

    async def usage(self, caller: Caller, since: float, until: float) -> list[Usage]:
        """``until`` is 0 for now."""
        now, database = time.time(), self._jobs.store.database
        if not 0 <= since <= (until := until or max(now, since)):
            raise InputError("since: should be a time before until, in seconds since 1970")
        team, current = None if caller.is_admin else caller.team, list(self._jobs.current_usage(now))
        with database.explained():
            return await self._queries.in_thread(
                team, partial(usage.totals, database.path, team, since, until, now, current)
            )
