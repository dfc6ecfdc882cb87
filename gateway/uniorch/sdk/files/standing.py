"""Lets the jobs of a sweep share one offer of files, so that each submission stays one call."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from uniorch.core.job import Job
from uniorch.core.transfer.inputs import stamp_of
from uniorch.v1 import files_pb2 as pb
from uniorch.v1 import hhem_pb2

STANDING_SECONDS = 5.0
# Comparing more would hold up an event loop.
MAX_STAMPS = 500


@dataclass(frozen=True)
class StandingOffer:
    """An offer whose output the head saw. It serves for new outputs beside that one, while no input changes."""

    files: str
    subject: object
    stamps: dict[str, str]
    made_at: float

    @classmethod
    def of(cls, job: Job, offer: pb.OfferFilesRequest, files: str) -> StandingOffer | None:
        if offer.resume or offer.proof_folder in ("", offer.output):
            return None
        stamps = {file.path: file.stamp for each in offer.inputs for file in each.files if not file.unread}
        if len(stamps) > MAX_STAMPS or any(not Path(each.name).exists() for each in offer.inputs):  # A pattern.
            return None
        folders = {os.path.dirname(path) for each in offer.inputs for path in _folder_members(each)}  # noqa: PTH120
        with suppress(OSError):
            stamps |= {path: stamp_of(Path(path).stat()) for path in folders}
            return cls(files, _subject(job, offer.team, offer.output), stamps, time.monotonic())
        return None

    def serves(self, job: Job, request: hhem_pb2.SubmitJobRequest) -> bool:
        if request.resume or time.monotonic() - self.made_at > STANDING_SECONDS:
            return False
        if _subject(job, request.team, request.output) != self.subject:
            return False
        with suppress(OSError):
            unchanged = all(stamp_of(os.stat(path)) == stamp for path, stamp in self.stamps.items())  # noqa: PTH116
            return unchanged and not os.path.lexists(request.output)
        return False


def _subject(job: Job, team: str, output: str) -> object:
    paths = job.model, job.tokenizer, job.chat_template, job.layer_times, job.factory, job.data, job.eval_data
    return team, output.rpartition("/")[0], paths, job.inference and (job.inference.run, job.inference.step)


def _folder_members(offered: pb.Input) -> Iterable[str]:
    """A new file beside these could belong to the input too."""
    return [file.path for file in offered.files if file.path != offered.name or file.path.endswith(".py")]
