"""The head: what callers can ask of it, each within the bounds of their team."""

from __future__ import annotations

import asyncio
import itertools
import os
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from uniorch.core.caller import Caller, team_of
from uniorch.core.cluster import ClusterFile
from uniorch.core.data.files import MISSING_DATA, named_paths
from uniorch.core.errors import InputError, LimitError, NotFoundError, PermissionDeniedError
from uniorch.core.formats.run_folder import STATUS, OutputFolder
from uniorch.core.job import Job, most_devices
from uniorch.core.plan import Plan
from uniorch.core.resources import Script
from uniorch.core.scheduling import Policy, Quota
from uniorch.core.status import Holder, JobStatus, NodeStatus, QuotaUse
from uniorch.hhem.execution.wiring import Wiring
from uniorch.hhem.files.hub import Hub
from uniorch.hhem.files.placement import Placement
from uniorch.hhem.planning.planner import plan_job
from uniorch.hhem.scheduling.admission import Admission
from uniorch.hhem.scheduling.scheduler import Scheduler
from uniorch.hhem.state.fleet import Member
from uniorch.hhem.state.jobs import known_steps
from uniorch.hhem.state.transitions import JobState
from uniorch.rpc.convert import work_from_message
from uniorch.v1 import hhem_pb2 as pb

MAX_UNFINISHED_JOBS = 10_000
MAX_REQUEST_ID_CHARACTERS = 128
SWEEP_SECONDS = 600.0

_PATH_FIELDS = ("model", "tokenizer", "layer_times", "factory")


class Head:
    """The operations behind HHEM's RPCs, which check the caller's rights."""

    def __init__(self, wiring: Wiring, policy: Policy, hub: Hub) -> None:
        self._hub = hub
        self.wiring, self._jobs, self._fleet = wiring, wiring.jobs, wiring.fleet
        self._admission = Admission(wiring.fleet, wiring.cost_models, wiring.fabric.leaves)
        self.scheduler = Scheduler(wiring, self._admission, policy)

    async def plan(self, caller: Caller, job: Job, described: ClusterFile | None, source: str) -> Plan:
        """On the nodes that are up, and those ``described`` in the cluster file that ``source`` names."""
        await self.check_paths(caller, job, "")
        if (offered := self._hub.by_id(job.files)) and not caller.sees(offered.team):
            raise NotFoundError("files: the team has made no such offer; offer the job's files again")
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
        cost = await self.wiring.cost_models.cost(job, present + absent, await self._fleet.links(present))
        return await asyncio.to_thread(plan_job, cost, compare=True)

    async def submit(self, caller: Caller, request: pb.SubmitJobRequest) -> JobStatus:
        team = team_of(caller, request.team)
        if known := self._jobs.store.by_request(team, request.request_id):
            return self.status(caller, known.id)
        work = work_from_message(request)
        placement = (
            self._hub.offered(team, work.files, request.output) if isinstance(work, Job) and work.files else None
        )
        steps_left = await self._check_submission(Caller(caller.user, team, caller.role), request, work, placement)
        self.wiring.teams.refresh()
        await self._admission.admit(work, self.wiring.teams.limits(team), steps_left)
        job_id = secrets.token_hex(6)
        if placement:
            await self._hub.prepare(job_id, placement)
        if known := self._jobs.store.by_request(team, request.request_id):  # A retry has overtaken this call.
            return self.status(caller, known.id)
        if len(self._jobs.entries) >= MAX_UNFINISHED_JOBS:
            raise LimitError(f"{MAX_UNFINISHED_JOBS:,} jobs are unfinished, which is the limit; try again later")
        if isinstance(work, Job) and self._is_taken(os.path.normpath(request.output), team, caller.user, placement):
            raise InputError(f"{request.output}: an unfinished job has this output; cancel it, or give a new folder")
        status = JobStatus(
            id=job_id,
            name=work.name,
            state=JobState.QUEUED.value,
            output=request.output and os.path.normpath(request.output),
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
        self._jobs.add(request, work, status)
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
        for device, job_id, team, _ in self._jobs.store.allocations():
            holders[device.rpartition("/")[0]].append(Holder(device, team, job_id if caller.sees(team) else ""))
        for member in members:
            node, held = member.node, tuple(holders[member.node.name])
            if not member.up or member.trouble:
                yield NodeStatus(node.name, "down", member.trouble or "its agent is silent", "", node.devices, held)
            elif member.drained is None:
                yield NodeStatus(node.name, "ready", "", node.address, node.devices, held)
            else:
                yield NodeStatus(
                    node.name, "draining" if held else "drained", member.drained, node.address, node.devices, held
                )

    def quotas(self) -> list[QuotaUse]:
        self.wiring.teams.refresh()
        quotas, used = self.wiring.teams.quotas, Counter(row[2:] for row in self._jobs.store.allocations())
        found = ((key, quotas.get(key, Quota())) for key in sorted(quotas.keys() | used.keys()))
        return [QuotaUse(*key, quota.share, used[key], quota.limit) for key, quota in found]

    async def sweep_uploads(self) -> None:
        while True:
            uploads, entries = self.wiring.uploads, self._jobs.entries.values()
            scripts = ((each.status.team, each.work) for each in entries if isinstance(each.work, Script))
            needed = {uploads.path(team, script.upload) for team, script in scripts if script.upload}
            await asyncio.to_thread(uploads.sweep, needed)
            await self._hub.sweep()
            await asyncio.sleep(SWEEP_SECONDS)

    def _is_taken(self, output: str, team: str, user: str, placement: Placement | None) -> bool:
        """The output of a run that the head keeps is a folder on its user's own machine."""
        if placement and self._hub.is_in_use(placement):
            return True
        if (other := self._jobs.outputs.get(output)) is None:
            return False
        kept = any(each and each.is_kept for each in (placement, self._hub.placements.get(other.status.id)))
        return not kept or (other.status.team, other.status.user) == (team, user)

    async def _check_submission(
        self, caller: Caller, request: pb.SubmitJobRequest, work: Job | Script, placement: Placement | None
    ) -> int:
        """Returns the steps that are known to be left to do."""
        if len(request.request_id) > MAX_REQUEST_ID_CHARACTERS:
            raise InputError(f"request_id: use at most {MAX_REQUEST_ID_CHARACTERS} characters")
        output = request.output
        if (output or isinstance(work, Job)) and not (
            output.startswith("/") and "\0" not in output and len(output) < 4096
        ):
            raise InputError("output: should be an absolute path")
        await self.check_paths(caller, work, output)
        if isinstance(work, Script):
            if work.upload and not self.wiring.uploads.path(caller.team, work.upload).exists():
                raise InputError("upload: the team has none with this id; send the working folder first")
            return 0
        if work.factory is None and work.data is None:
            raise work.error("data", MISSING_DATA)
        run = OutputFolder(Path(placement.home if placement and placement.is_kept else output))
        saved = await asyncio.to_thread(run.checkpoint_steps) if request.resume else []
        saved += placement.seeded_steps if placement else []
        return max(0, known_steps(work) - max(saved, default=0))

    async def check_paths(self, caller: Caller, work: Job | Script, output: str) -> None:
        """Refuses a path that lies in the output folder of another team's job."""
        if caller.is_admin:
            return
        named = [("output", output), *((name, getattr(work, name, None) or "") for name in _PATH_FIELDS)]
        paths = itertools.chain(named, named_paths(work) if isinstance(work, Job) else ())
        for field, path, job_id in await asyncio.to_thread(_enclosing_jobs, paths):
            if (owner := self._jobs.status(job_id)) and not caller.sees(owner.team):
                raise PermissionDeniedError(f"{field}: {path} belongs to a job of another team; use your own")


def _enclosing_jobs(paths: Iterable[tuple[str, str]]) -> list[tuple[str, str, str]]:
    """Each field and path that lies in a job's output folder, with that job's id."""
    fields: dict[str, tuple[str, str]] = {}
    for field, path in paths:
        folder = os.path.realpath(path) if path.startswith("/") else ""
        while folder:
            fields[folder], folder = (field, path), folder.rpartition("/")[0]
    outputs = (
        (named, OutputFolder(Path(each))) for each, named in fields.items() if os.access(f"{each}/{STATUS}", os.F_OK)
    )
    return [(*named, str(job_id)) for named, output in outputs if (job_id := output.read_status().get("job_id"))]
