"""The checks of a submission, from its fields and its paths to its admission."""

from __future__ import annotations

import asyncio
import os
from dataclasses import dataclass
from typing import Any

from uniorch.core.caller import Caller
from uniorch.core.data.files import MISSING_DATA
from uniorch.core.errors import InputError, NotFoundError, PermissionDeniedError
from uniorch.core.host.python_env import release_of
from uniorch.core.job import DATA_FIELDS, Job
from uniorch.core.resources import Script
from uniorch.core.status import JobStatus
from uniorch.core.transfer.inputs import input_names
from uniorch.hhem.cost.builder import JobFacts
from uniorch.hhem.execution.wiring import Wiring
from uniorch.hhem.files.hub import NO_SUCH_OFFER, Hub
from uniorch.hhem.files.paths import Enclosure, Look, Sight
from uniorch.hhem.files.placement import Placement
from uniorch.hhem.scheduling.admission import Admission
from uniorch.hhem.state.entry import known_steps
from uniorch.v1 import hal_pb2
from uniorch.v1 import hhem_pb2 as pb

MAX_REQUEST_ID_CHARACTERS = 128
MAX_PATH_CHARACTERS = 4095
# A node that has not said by then whether it has a file is taken to have it.
FIND_SECONDS = 0.8


@dataclass(frozen=True)
class Checked:
    """A submission that may be accepted, unless another has taken its folders meanwhile."""

    caller: Caller
    work: Job | Script
    output: str
    placement: Placement | None
    facts: JobFacts | None
    enclosures: list[Enclosure]


class Submissions:
    """Each ``caller`` has the team that the job will have."""

    def __init__(self, wiring: Wiring, hub: Hub, admission: Admission) -> None:
        self._wiring, self._hub, self._admission, self._jobs = wiring, hub, admission, wiring.jobs

    async def check(self, caller: Caller, request: pb.SubmitJobRequest, work: Job | Script) -> Checked:
        self._check_fields(caller, request, work)
        self._wiring.teams.refresh()
        team, output = caller.team, request.output and os.path.normpath(request.output)
        if isinstance(work, Script):
            sight = await self.check_paths(caller, work, output)
            await self._admission.admit(team, work, JobFacts(), self._wiring.teams.limits(team), 0)
            return Checked(caller, work, output, None, None, sight.enclosures)
        placement, new_folder = self._hub.offered(team, work.files, output) if work.files else (None, "")
        is_kept = bool(placement and placement.is_kept)
        run = (placement.home if placement and is_kept else output) if request.resume else ""
        unplaced = tuple(name for name in input_names(work) if not (placement and name in placement.inputs))
        sight = await self.check_paths(
            caller, work, output, inputs=unplaced, run=run, run_is_kept=is_kept, new_folder=new_folder
        )
        if sight.new_folder_exists:
            raise NotFoundError(NO_SUCH_OFFER)
        facts = await self._wiring.facts.read(team, work, trusted=caller.is_admin)
        await self._find_on_nodes(work, sight.unseen_inputs, facts.unknown_to)
        saved_step = max([sight.saved_step, *(placement.seeded_steps if placement else ())])
        steps_left = max(0, known_steps(work) - saved_step)
        await self._admission.admit(team, work, facts, self._wiring.teams.limits(team), steps_left)
        return Checked(caller, work, output, placement, facts, sight.enclosures)

    async def check_paths(self, caller: Caller, work: Job | Script, output: str, **questions: Any) -> Sight:
        """Refuses a path that lies in the output folder of another team's job."""
        look = Look(work, output, self._wiring.teams.unix_user(caller.team), not caller.is_admin, **questions)
        if not look.is_needed:
            return Sight([], [], 0, False)
        doing = f"{getattr(work, 'source', 'output')}: looking at its paths"
        sight = await self._wiring.errands.read(caller.team, doing, look)
        self._check_owners(caller, sight.enclosures)
        return sight

    def check_folders(self, checked: Checked) -> None:
        """The last check, after which nothing may be awaited."""
        caller, output, placement = checked.caller, checked.output, checked.placement
        self._check_owners(caller, checked.enclosures)
        if isinstance(checked.work, Script):
            return
        is_kept = bool(placement and placement.is_kept)
        # The output of a run that the head keeps is a folder on its user's own machine.
        taken = any(
            not (is_kept or self._is_kept(other)) or (other.team, other.user) == (caller.team, caller.user)
            for other in self._jobs.outputs.at(output)
            if not other.command
        )
        if taken or (placement and self._hub.is_in_use(placement)):
            raise InputError(f"{output}: an unfinished job has this output; cancel it, or give a new folder")
        if not (is_kept or all(map(caller.sees, self._jobs.outputs.teams_below(output)))):
            raise PermissionDeniedError(
                f"output: {output} holds that of a job of another team; use a folder of your own"
            )

    def _check_fields(self, caller: Caller, request: pb.SubmitJobRequest, work: Job | Script) -> None:
        if len(request.request_id) > MAX_REQUEST_ID_CHARACTERS:
            raise InputError(f"request_id: use at most {MAX_REQUEST_ID_CHARACTERS} characters")
        output = request.output
        is_path = output.startswith("/") and "\0" not in output and len(output) <= MAX_PATH_CHARACTERS
        if (output or isinstance(work, Job)) and not is_path:
            raise InputError(f"output: should be an absolute path of up to {MAX_PATH_CHARACTERS:,} characters")
        if isinstance(work, Job) and work.lacks_data:
            raise work.error("data", MISSING_DATA)
        if (
            isinstance(work, Script)
            and work.upload
            and not self._wiring.uploads.path(caller.team, work.upload).exists()
        ):
            raise InputError("upload: the team has none with this id; send the working folder first")

    def _check_owners(self, caller: Caller, enclosures: list[Enclosure]) -> None:
        """Scripts may share one folder for their results."""
        for field, path, folder, job_id in enclosures:
            waiting = self._jobs.outputs.at(folder)
            owners = [each for each in waiting if not (self._is_kept(each) or (each.command and path == folder))]
            owners += filter(None, [self._jobs.status(job_id)] if job_id else ())
            if not all(caller.sees(owner.team) for owner in owners):
                raise PermissionDeniedError(f"{field}: {path} belongs to a job of another team; use your own")

    def _is_kept(self, status: JobStatus) -> bool:
        return bool((placement := self._hub.placements.get(status.id)) and placement.is_kept)

    async def _find_on_nodes(self, job: Job, paths: list[str], unknown_to: str) -> None:
        """Refuses a file, or a type of model, that neither the caller, nor the head, nor any node that is up has."""
        fleet, request = self._wiring.fleet, hal_pb2.FindInputsRequest(paths=paths)
        if not (paths or unknown_to) or not (nodes := [node.name for node in fleet.nodes() if node.devices]):
            return
        calls = (fleet.agent(node).FindInputs(request, FIND_SECONDS) for node in nodes)
        answers = await asyncio.gather(*calls, return_exceptions=True)
        if len(found := [each for each in answers if not isinstance(each, BaseException)]) < len(nodes):
            return
        if missing := set(paths).difference(*(each.paths for each in found)):
            problem = f"there is no file {min(missing)}, on the head or on any node; paths are relative to the job file"
            raise job.error(_field_naming(job, min(missing)), problem)
        releases = (release_of(version) for each in found for version in each.transformers)
        if unknown_to and not any(each > release_of(unknown_to) for each in releases):
            problem = f"transformers {unknown_to} does not know its model_type, and no node has a newer release"
            raise job.error("model", f"{problem}; correct its config.json, or upgrade transformers on the nodes")


def _field_naming(job: Job, path: str) -> str:
    named = {source.path: field for field in DATA_FIELDS for source in job.sources(field)}
    named |= {str(getattr(job, field)): field for field in ("model", "tokenizer", "chat_template", "layer_times")}
    return named.get(path, "factory" if job.factory else "model")
