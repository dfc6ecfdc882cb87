"""Ends a round of a forked job: its copies' checkpoints become one, each weighted by the steps that it took."""

from __future__ import annotations

import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch

from uniorch.core.errors import UnavailableError
from uniorch.core.formats.run_folder import Holder, OutputFolder
from uniorch.core.worker_protocol import Assignment, Saved
from uniorch.train.agent_link import AgentLink
from uniorch.train.checkpoint.clock import CheckpointClock
from uniorch.train.checkpoint.dcp import SavedPiece, SavedTensors
from uniorch.train.checkpoint.loading import damage_of
from uniorch.train.checkpoint.manager import read_manifest
from uniorch.train.checkpoint.saver import Saver
from uniorch.train.fence import HeldFolder
from uniorch.train.files import home
from uniorch.train.metrics import MetricsWriter


def average_copies(assignment: Assignment, link: AgentLink) -> None:
    """The optimizer's moments are averaged like the weights. Counters, such as batch norm's, are the first copy's."""
    forks = assignment.average
    output = HeldFolder(Path(assignment.output), Holder.new(assignment.job_id, assignment.attempt))
    copies = [OutputFolder(Path(fork.folder)) for fork in forks]
    folders = [copy.checkpoint(fork.last_step) for copy, fork in zip(copies, forks, strict=True)]
    first, last = forks[0].first_step, forks[-1].last_step
    weights = [(fork.last_step - fork.first_step) / (last - first) for fork in forks]
    home().bring(*folders, *(copy.metrics for copy in copies))
    for folder in folders:
        if damage := damage_of(folder):
            raise UnavailableError(f"{damage}, so this round is taken again")
    saved, manifests = list(map(SavedTensors, folders)), list(map(read_manifest, folders))

    def averaged(key: str) -> torch.Tensor:
        total = saved[0].tensor(key)
        if total.is_floating_point():
            total.mul_(weights[0])
            for tensors, weight in zip(saved[1:], weights[1:], strict=True):
                total.add_(tensors.tensor(key), alpha=weight)
        return total

    updates = {name: max(each.updates[name] for each in manifests) for name in manifests[0].updates}
    manifest = replace(min(manifests, key=lambda each: each.loss_scale), step=last, updates=updates)
    with output.take(), closing(MetricsWriter(assignment, output, (), resuming=True)) as metrics:
        metrics.begin(first)
        for index, copy in enumerate(copies):
            for line in copy.metrics.read_text().splitlines():
                metrics.add_row({**json.loads(line), "copy": index})
        pieces = [SavedPiece.whole(key, averaged(key)) for key in saved[0].entries]
        with Saver(
            output,
            assignment.job.keep_checkpoints,
            pieces=lambda: pieces,
            on_saved=lambda step: link.send(Saved(step)),
            clock=CheckpointClock(),
            room_bytes=0,
        ) as saver:
            saver.save_last(manifest)
        if last == assignment.job.steps:
            output.drop_scratch()
        metrics.set_state("succeeded" if last == assignment.job.steps else "queued")
