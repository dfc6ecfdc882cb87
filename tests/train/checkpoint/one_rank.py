"""The parts of a worker that write to the output folder, in the test's own process."""

import math
from contextlib import contextmanager, suppress

import torch

from tests.support.ranks import plan_for
from tests.support.tasks import task_settings
from uniorch.core.worker_protocol import Assignment
from uniorch.train.checkpoint.clock import CheckpointClock
from uniorch.train.checkpoint.dcp import SavedPiece
from uniorch.train.checkpoint.manager import Manifest
from uniorch.train.checkpoint.saver import Saver
from uniorch.train.claim import claim_output
from uniorch.train.metrics import MetricsWriter


class Writer:
    """Its one weight always equals the step. It is saved as two views of a larger storage."""

    def __init__(self, assignment, claim, keep, room_bytes, clock):
        self.assignment, self.claim, self.output, self.clock = assignment, claim, claim.output, clock
        self.weight, self.saved = torch.zeros(40, 500), []
        pieces = [SavedPiece("weight/w", (40, 500), (start, 0), self.weight[start : start + 20]) for start in (0, 20)]
        self.saver = Saver(
            self.output, keep, pieces=lambda: pieces, on_saved=self.saved.append, clock=clock, room_bytes=room_bytes
        )
        self.metrics = MetricsWriter(assignment, self.output, claim.workers, resuming=claim.resuming)
        self.metrics.save_plan(assignment.job)

    def step(self, step):
        self.saver.before_update()
        self.weight.fill_(step)
        self.metrics.add_row({"step": step, "step_seconds": 1.0, "input_tokens": 1})
        return Manifest(step, self.claim.identity, {"w": step}, 1.0, 0)

    def save(self, *steps):
        for step in steps:
            self.saver.save(self.step(step))
            self.saver.wait()


def assignment_for(folder, attempt=1, job_id="job", settings=None, *, resume=False):
    return Assignment(*plan_for(settings or task_settings(), 1), str(folder), resume, job_id, attempt)


@contextmanager
def writing(folder, attempt=1, *, start=0, keep=0, room_bytes=math.inf, clock=None, **options):
    assignment = assignment_for(folder, attempt, **options)
    with claim_output(assignment) as claim:
        writer = Writer(assignment, claim, keep, room_bytes, clock or CheckpointClock())
        writer.metrics.begin(start)
        try:
            with writer.saver:
                yield writer
        finally:
            writer.metrics.close()


def flip_a_bit(path, at=0.3):
    content = bytearray(path.read_bytes())
    content[int(at * len(content))] ^= 1
    path.write_bytes(content)


def fill(disk):
    with suppress(OSError), (disk / "filler").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    return disk / "filler"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
