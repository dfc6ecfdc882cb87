"""Brings a job's model and tokens to every node, and what it names on the Hugging Face hub with one download each.

A node that cannot reach the hub gets those files from one that can, by way of the run's home.
"""

from __future__ import annotations

import socket
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch.distributed as dist

from uniorch.core.errors import InputError
from uniorch.core.formats.base_record import pinned_commits
from uniorch.core.formats.hub import Commits, hub_fields
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.formats.stand_ins import located
from uniorch.core.job import DATA_FIELDS, Job
from uniorch.core.worker_protocol import Assignment
from uniorch.train.files import home
from uniorch.train.files.hub_items import HubData, HubItem, HubModel
from uniorch.train.parallel.host_group import (
    ends_soon,
    from_first_rank,
    holds_everywhere,
    in_background,
    on_first_rank,
    to_first_rank,
)

T = TypeVar("T")


def gather_inputs(job: Job, node: str, origin: OutputFolder) -> None:
    """Collective, before the claim. All nodes get the model or factory at once, and rank 0 what it needs of the hub."""
    if job.files:
        _on_each_rank(partial(_locate_inputs, job))
    if not (hub_fields(job) or _hub_data(job, origin)):
        return
    commits = on_first_rank(partial(pinned_commits, origin))
    for item in [*(HubModel(job, field, commits, origin) for field in hub_fields(job)), *_hub_data(job, origin)]:
        if not on_first_rank(item.is_usable):
            _share(item, node)


def download_weights(job: Job, commits: Commits, node: str, origin: OutputFolder) -> None:
    """Collective. The first of the ranks that share a cache downloads, and all wait, however long it takes."""
    if "model" in hub_fields(job):
        _share(HubModel(job, "model", commits, origin), node)


def bring_tokens(output: OutputFolder) -> None:
    """Collective, once rank 0 has made them."""
    _on_each_rank(partial(home().bring, output.tokens))


def prefetch(assignment: Assignment) -> None:
    """Gets what a standby will need, beside the training. What it cannot get yet waits until it joins."""
    job, origin = assignment.job, OutputFolder(Path(assignment.output))
    _locate_inputs(job)
    if job.model:
        home().bring(origin.tokens, origin.base_record)
    if "model" in hub_fields(job):
        model = HubModel(job, "model", pinned_commits(origin), origin)
        try:
            model.download()
        except InputError:
            model.receive()


def _locate_inputs(job: Job) -> None:
    for name in filter(None, (job.model, job.factory and job.factory.rpartition(":")[0])):
        if name.startswith("/"):
            located(name)


def _hub_data(job: Job, origin: OutputFolder) -> list[HubItem]:
    sources = ((field, source) for field in DATA_FIELDS for source in job.sources(field))
    return [HubData(job, field, source, origin) for field, source in sources if source.is_on_hub]


def _share(item: HubItem, node: str) -> None:
    from huggingface_hub.constants import HF_HUB_CACHE

    caches = to_first_rank((node, socket.gethostname(), HF_HUB_CACHE))
    downloaders: Sequence[int] = from_first_rank([caches.index(cache) for cache in caches])
    rank = dist.get_rank()

    def try_download() -> InputError | None:
        try:
            if rank in downloaders:
                item.download()
        except InputError as error:
            return error
        return None

    errors = from_first_rank(to_first_rank(_on_each_rank(try_download)))
    if not any(errors):
        return
    able = [each for each in downloaders if not errors[each]]
    _on_each_rank(item.pass_on if able and rank == able[0] else lambda: None)
    error = errors[downloaders[rank]]
    if not holds_everywhere([_on_each_rank(lambda: not error or item.receive())])[0]:
        raise next(filter(None, errors))


def _on_each_rank(work: Callable[[], T]) -> T:
    """Collective. Returns when every rank has done its own, however long that takes."""
    pending = in_background(work)
    while True:
        if done := ends_soon(pending):
            pending.result()
        if holds_everywhere([done])[0]:
            return pending.result()
