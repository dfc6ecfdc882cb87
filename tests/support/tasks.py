"""Factories for jobs that are not language models."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, TensorDataset

from uniorch.train.task import Task

STUBBORN = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if os.fork():
    os._exit(0)
os.setsid()
with open(sys.argv[1], "a") as file:
    print(os.getpid(), file=file)
time.sleep(300)
"""


class Regression(nn.Module):
    def __init__(self, width, batch_norm):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.frozen = nn.Linear(4, width).requires_grad_(False)
        self.norm = nn.BatchNorm1d(width) if batch_norm else nn.Identity()
        self.head = nn.Linear(width, 1)
        self.unused = nn.Linear(3, 3)

    def forward(self, inputs):
        return self.gain * self.head(self.norm(self.frozen(inputs)).tanh()).squeeze(1)


def squared_error(model, batch):
    inputs, targets = batch
    return (model(inputs) - targets).square().sum(), len(targets)


def regression(width=16, batch_norm=False, loader_workers=0, daemon_pids=None, broken=False, gate=None):
    inputs = torch.randn(20, 4)
    data = TensorDataset(inputs, inputs.sum(dim=1))
    if daemon_pids:  # A grandchild that has left its parent and its session, and ignores SIGTERM.
        subprocess.run([sys.executable, "-c", STUBBORN, str(Path(daemon_pids))], check=True)

    def loss(model, batch):
        if loader_workers:
            loader = DataLoader(data, batch_size=5, num_workers=loader_workers, multiprocessing_context="fork")
            assert len(list(loader)) == 4
        if gate and Path(gate).exists():  # While the file is there, the job crawls, so that a test can disturb it.
            time.sleep(0.5)
            while Path(gate).with_suffix(".shut").exists():
                Path(gate).with_suffix(".reached").touch()
                time.sleep(0.1)
        if broken:
            raise ZeroDivisionError("a fault in the user's code")
        return squared_error(model, batch)

    return Task(Regression(width, batch_norm), data, loss, eval_dataset=TensorDataset(*data[:7]))


def crashing(device, gate):
    """On that device, as soon as it computes."""
    task = regression(gate=gate)

    def loss(model, batch):
        if json.loads(os.environ["UNIORCH_DEVICE"])["id"] == device:
            os.abort()
        return task.loss(model, batch)

    return Task(task.model, task.dataset, loss)


def sluggish(slow):
    """A sample takes 10 ms, and an update 20. In the process whose id is in the file ``slow``, five times that."""

    def take(seconds):
        time.sleep(seconds * (5 if Path(slow).exists() and Path(slow).read_text() == str(os.getpid()) else 1))

    def loss(model, batch):
        take(0.01 * len(batch[1]))
        return squared_error(model, batch)

    register_optimizer_step_pre_hook(lambda *_: take(0.02))
    task = regression()
    return Task(task.model, task.dataset, loss)


def task_settings(**arguments):
    return {
        "factory": f"{__file__}:regression",
        "factory_args": arguments,
        "global_batch_size": 8,
        "steps": 5,
        "shuffle": False,
        "optimizer": {"name": "sgd", "lr": 0.05, "weight_decay": 0.1},
    }


def plain_curve(settings):
    """The loss and gradient norm of each step of an undisturbed run in one process."""
    from tests.support.reference import train_plainly

    torch.manual_seed(0)
    task = regression()
    return train_plainly(settings, task.model, lambda step: mean_loss(task, step))[1]


def mean_loss(task, step):
    total, count = squared_error(task.model, task.dataset[[(step * 8 + index) % 20 for index in range(8)]])
    return total / count
