"""Claims a run's output folder, and finds the checkpoint that the run goes on from."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from uniorch.core.data.recipe import Recipe, check_identity
from uniorch.core.data.summary import read_summary
from uniorch.core.errors import InputError, UnavailableError
from uniorch.core.formats.base_record import read_base_record
from uniorch.core.formats.checkpoints import newest_manifest
from uniorch.core.formats.files import read_json
from uniorch.core.formats.hub import hub_fields, local_folder
from uniorch.core.formats.run_folder import Holder, OutputFolder
from uniorch.core.job import Job
from uniorch.core.status import Worker
from uniorch.core.worker_protocol import Assignment
from uniorch.train.checkpoint.commit import set_aside
from uniorch.train.checkpoint.loading import damage_of
from uniorch.train.checkpoint.manager import Manifest, read_manifest
from uniorch.train.fence import FolderLostError, HeldFolder
from uniorch.train.parallel.host_group import from_first_rank, on_first_rank, to_first_rank

log = logging.getLogger(__name__)
# The folders that this process has held in earlier attempts.
_claimed: set[Path] = set()


@dataclass
class Claim:
    """The folders of a run, and what they held when it began. Only rank 0 has the ``workers`` and a ``recipe``.

    ``origin`` is the job's folder. It is also the ``output``, except that a copy of a forked job writes to its own.
    ``commits`` pins each hub id of the job. ``drawn_whole`` is the base record's, and None if there is no record.
    """

    origin: OutputFolder
    output: HeldFolder
    workers: Sequence[Worker]
    resuming: bool = False
    identity: dict[str, Any] = field(default_factory=dict)
    manifest: Manifest | None = None
    recipe: Recipe | None = None
    commits: dict[str, str] = field(default_factory=dict)
    drawn_whole: bool | None = None


@contextmanager
def claim_output(assignment: Assignment) -> Iterator[Claim]:
    """Collective. Rank 0 holds the folder's lock throughout, and older attempts are shut out for good."""
    job, rank = assignment.job, dist.get_rank()
    device = assignment.plan.devices[rank]
    holder = from_first_rank(Holder.new(assignment.job_id, assignment.attempt))
    output = HeldFolder(Path(assignment.fork.folder if assignment.fork else assignment.output), holder)
    origin = OutputFolder(Path(assignment.output)) if assignment.fork else output
    members = to_first_rank((Worker(rank, device.id, device.node, os.getpid()), output.path in _claimed))
    claim = Claim(origin, output, [worker for worker, _ in members])
    with ExitStack() as held:

        def take() -> tuple[dict[str, Any], dict[str, str], bool | None]:
            retry = _is_retry(output)
            if any(had_it for _, had_it in members) and not output.holders():
                raise FolderLostError(output.path)
            if not (assignment.fork or retry):
                output.check_usable(resume=assignment.resume)
            held.enter_context(output.take())
            claim.resuming = assignment.resume or retry
            claim.recipe = _recipe(job, origin, output) if job.model else None
            identity = _identity(job, claim.recipe)
            if saved := newest_manifest(origin):
                check_identity(job, origin, saved["identity"], identity)
                if claim.recipe:
                    claim.recipe.check_unchanged(origin)
            return identity, *_base_of(job, origin, claim.recipe)

        claim.identity, claim.commits, claim.drawn_whole = on_first_rank(take)
        if rank:
            output.join()
        _check_shared(claim)
        _claimed.add(output.path)
        yield claim


def find_checkpoint(assignment: Assignment, claim: Claim) -> Manifest | None:
    """Collective. Gives the claim the newest checkpoint that is intact, and sets the damaged ones after it aside.

    If all are damaged, a job whose steps are all its own takes them again. One that resumes another's is refused.
    """
    run, damaged = claim.origin, dict[int, str]()
    for step in on_first_rank(lambda: run.checkpoint_steps(incomplete=True)[::-1]):
        if not (damage := damage_of(run.checkpoint(step))):
            claim.manifest = on_first_rank(partial(read_manifest, run.checkpoint(step)))
            break
        damaged[step] = damage
    if not damaged:
        return claim.manifest
    if assignment.fork:  # The next round begins with an ordinary attempt, which falls back.
        raise UnavailableError(damaged[max(damaged)])
    if claim.manifest is None and assignment.resume:
        raise InputError(
            f"{damaged[max(damaged)]}, and no earlier one is intact; restore one from a backup, or train again into "
            "a new folder"
        )
    instead = f"the checkpoint of step {claim.manifest.step}" if claim.manifest else "step 0, since none is intact"

    def fall_back() -> None:
        for step, damage in damaged.items():
            log.warning("%s; falling back to %s", damage, instead)
            set_aside(claim.output, step)

    on_first_rank(fall_back)
    return claim.manifest


def _check_shared(claim: Claim) -> None:
    """Collective. Refuses a folder that a node neither sees nor reaches through its agent."""
    output = claim.output
    # Listing the folder makes a network file system drop what it has cached about it.
    seen = to_first_rank(output.holder in output.holders())
    if hosts := from_first_rank(() if all(seen) else (claim.workers[seen.index(False)].host, claim.workers[0].host)):
        raise InputError(
            f"{output.path}: node '{hosts[0]}' does not see the same folder as node '{hosts[1]}'; put the output on a "
            "file system that all nodes share"
        )


def _is_retry(output: HeldFolder) -> bool:
    """Whether an earlier attempt of the same job was the last to have this folder."""
    job_id = output.holder.job_id
    if holders := output.holders():
        return all(holder.is_of(job_id) for holder in holders)
    return bool(job_id) and output.read_status().get("job_id") == job_id


def _recipe(job: Job, origin: OutputFolder, output: HeldFolder) -> Recipe:
    """A job goes on with the samples that it began with while they are on disk, whatever its files hold now."""
    output.home.bring(output.data_record)
    record: dict[str, Any] = {}
    with suppress(InputError):
        record = read_json(output.data_record)
    if output.holder.is_of(record.get("job_id", "")):
        output.home.bring(output.tokens)
        if read_summary(output.tokens, record["key"]):
            return Recipe.recalled(job, origin, record)
    recipe = Recipe.of(job, origin)
    if output.holder.is_of(record.get("job_id", "")) and output.metrics.exists() and output.metrics.stat().st_size:
        check_identity(job, origin, record["identity"], recipe.identity)
    if output.holder.job_id:
        with suppress(OSError):  # On a full disk, a later attempt reads the files again.
            output.write_json(output.data_record, {"job_id": output.holder.job_id, **recipe.record()})
            output.home.send(output.data_record)
    return recipe


def _identity(job: Job, recipe: Recipe | None) -> dict[str, Any]:
    identity = job.model_dump(mode="json", include={"sequence_length", "global_batch_size", "seed", "shuffle"})
    identity["lora"] = job.lora and job.lora.model_dump(mode="json", exclude={"dropout"}, exclude_none=True)
    identity["optimizer.name"] = job.optimizer.name
    return identity | (recipe.identity if recipe else {})


def _base_of(job: Job, origin: OutputFolder, recipe: Recipe | None) -> tuple[dict[str, str], bool | None]:
    """A hub id means the commit that the run recorded, or else the one that the recipe has just been made of."""
    record = read_base_record(origin)
    commits = dict(record.commits) if record else {}
    for name in hub_fields(job) if recipe else ():
        if getattr(job, name) not in commits:
            folder = Path(recipe.model) if recipe and name == "model" else local_folder(job, name, weights=False)
            commits[getattr(job, name)] = folder.name
    return commits, record.drawn_whole if record else None
