"""A factory whose workers die or wait in a chosen phase, once a test has set a trap for their process."""

import functools
import os
import signal
import time
from pathlib import Path

from tests.support.tasks import regression, squared_error, task_settings
from uniorch.train.checkpoint import saver
from uniorch.train.parallel.data_parallel import DistributedParameters
from uniorch.train.recovery.commit import RankState
from uniorch.train.recovery.handover import Handover
from uniorch.train.task import Task

PHASES = {
    "gradient sum": (DistributedParameters, "finish_reduction"),
    "update": (RankState, "commit"),
    "weights' return": (RankState, "update_mirrored"),
    "save": (saver, "write_shard"),
    "handover": (Handover, "load"),
}


def trapped_settings(traps, **changes):
    """The job runs until it is cancelled."""
    traps.mkdir()
    return {
        **task_settings(),
        "factory": f"{__file__}:trapped",
        "factory_args": {"traps": str(traps)},
        "optimizer": {"name": "adamw", "lr": 0.002},
        "steps": 1_000_000,
        "checkpoint_every": 7,
        **changes,
    }


def set_trap(traps, pid, phase, action="kill"):
    (traps / f"{pid} {phase} {action}").touch()


def trapped(traps, daemon_pids=None):
    def spring(phase):
        if Path(traps, f"{os.getpid()} {phase} kill").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        if (trap := Path(traps, f"{os.getpid()} {phase} wait")).exists():
            waiting = trap.rename(trap.with_name("waiting"))
            while waiting.exists():
                time.sleep(0.05)

    def guarded(phase, function):
        @functools.wraps(function)
        def call(*arguments, **keywords):
            spring(phase)
            return function(*arguments, **keywords)

        return call

    for phase, (owner, name) in PHASES.items():
        setattr(owner, name, guarded(phase, getattr(owner, name)))

    def loss(model, batch):
        time.sleep(0.02)  # Leaves the cores to the standbys.
        spring("forward")
        return squared_error(model, batch)

    task = regression(daemon_pids=daemon_pids)
    return Task(task.model, task.dataset, loss, eval_dataset=task.eval_dataset)
