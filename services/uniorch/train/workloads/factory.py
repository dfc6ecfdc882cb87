"""The workload of a job that names a Python factory."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.formats.stand_ins import located
from uniorch.core.job import Job
from uniorch.train.data.batch import upload
from uniorch.train.parallel.data_parallel import whole_shards
from uniorch.train.parallel.host_group import device_group
from uniorch.train.parallel.interruption import advance
from uniorch.train.parallel.rank_layout import RankLayout
from uniorch.train.task import Task
from uniorch.train.workloads.base import Backward, PassResult, persistent_buffers


class FactoryWorkload:
    """Weights stay fp32 and a lower precision comes from autocast, since we cannot know what the model tolerates."""

    nominal_targets = 1

    def __init__(self, job: Job, task: Task, layout: RankLayout) -> None:
        self._job, self._task, self._layout = job, task, layout
        model = self._task.model.to(layout.device, torch.float32)
        self.dataset, self.eval_dataset = self._task.dataset, self._task.eval_dataset
        self.shards, self.buffers = whole_shards(model), persistent_buffers(model)
        self.weight_users: dict[torch.nn.Module, list[torch.nn.Parameter]] = {}  # A loss may use any weight at once.
        if not self.shards or not len(self.dataset):
            raise job.error("factory", "the task needs a model with weights to train, and a data set with samples")
        # Nobody else knows where frozen weights came from, so checkpoints hold them too.
        frozen = {name: each.data for name, each in model.named_parameters() if not each.requires_grad}
        self.buffers |= frozen
        self.frozen = frozenset(frozen)

    def share_first_weights(self) -> None:
        """Collective. A factory may not heed the seed. As in DDP, rank 0's weights count."""
        for shard in self.shards:
            dist.broadcast(shard.parameter.data, 0, device_group())

    def save_config(self, output: OutputFolder) -> None:
        """For the export of a Hugging Face model."""
        config: Any = getattr(self._task.model, "config", None)
        if hasattr(config, "save_pretrained"):
            with output.staged(output.model_files) as folder:
                config.save_pretrained(folder)

    def start(self, *, quietly: bool) -> None:
        """The task's model is used as it is."""

    def costs(self, dataset: Any, indices: Sequence[int]) -> np.ndarray:
        return np.ones(len(indices))

    def run(self, dataset: Any, indices: Sequence[int], backward: Backward | None) -> PassResult:
        layout, task = self._layout, self._task
        groups = _in_groups(indices, layout.replica.microbatch_count(len(indices)))
        task.model.train(bool(backward))
        if backward:
            backward.begin(len(groups))
        loss_sum, count_sum = torch.zeros((), device=layout.device), 0.0
        for group in groups:
            advance()
            batch = _on_device(task.collate([dataset[index] for index in group]), layout.device)
            lower = torch.autocast(layout.device.type, layout.dtype, enabled=layout.dtype != torch.float32)
            with torch.set_grad_enabled(bool(backward)), lower:
                result = task.loss(task.model, batch)
            if not (isinstance(result, tuple) and len(result) == 2 and torch.is_tensor(result[0])):
                raise self._job.error("factory", "the task's loss must return (sum of the losses, their count)")
            loss, count = result[0], float(result[1])
            if count:
                if backward:
                    (loss * backward.scale).backward()
                loss_sum += loss.detach().reshape(())
                count_sum += count
        return PassResult(loss_sum, count_sum, len(indices))


def _in_groups(items: Sequence[Any], count: int) -> list[Sequence[Any]]:
    """``count`` runs of nearly equal length."""
    return [items[len(items) * index // count : len(items) * (index + 1) // count] for index in range(count)]


def build_task(job: Job) -> Task:
    """Calls the job's factory."""
    factory = _load(job)
    try:
        inspect.signature(factory).bind(**job.factory_args)
    except TypeError as error:
        raise job.error("factory_args", f"{error}; the factory takes {inspect.signature(factory)}") from None
    random.seed(job.seed)
    np.random.seed(job.seed)
    torch.manual_seed(job.seed)
    task = factory(**job.factory_args)
    if not isinstance(task, Task):
        raise job.error("factory", f"returned {type(task).__name__}; return a uniorch.train.task.Task")
    return task


def _load(job: Job) -> Callable[..., Any]:
    """A file runs as a script would from its own folder: it finds its neighbours and its relative paths."""
    assert job.factory is not None
    name, _, function = job.factory.rpartition(":")
    if name.endswith(".py"):
        path = located(name)
        os.chdir(path.parent)
        if sys.path[:1] != [str(path.parent)]:
            sys.path.insert(0, str(path.parent))
        spec = importlib.util.spec_from_file_location("uniorch_factory", path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except (ImportError, SyntaxError) as error:
            raise job.error(
                "factory", f"{path} cannot be imported ({error}); mend it, or install what it needs"
            ) from None
    else:
        try:
            module = importlib.import_module(name)
        except ImportError as error:
            raise job.error("factory", f"{error}; install it on every node, or name a .py file") from None
    if not callable(factory := getattr(module, function, None)):
        raise job.error("factory", f"{name} has no function '{function}'; check the name")
    return factory


def _on_device(value: Any, device: torch.device) -> Any:
    if type(value) is torch.Tensor:
        return upload(value, device)
    if hasattr(value, "to"):
        return value.to(device)
    if isinstance(value, Mapping):
        return {key: _on_device(item, device) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_on_device(item, device) for item in value)
    return value
