"""The weights of a job of inference: those of a model's files, or of a run's checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch

from uniorch.core.errors import InputError
from uniorch.core.family import ModelFamily
from uniorch.core.formats.checkpoints import DamagedError, manifest_of, verify_files
from uniorch.core.formats.hub import Commits
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.job import Job
from uniorch.core.worker_protocol import load_plan
from uniorch.train.checkpoint.dcp import SavedTensors
from uniorch.train.checkpoint.pretrained.parts import Trained
from uniorch.train.checkpoint.pretrained.weights import saved_names
from uniorch.train.model.files import Cut, copy_cut
from uniorch.train.model.lora import is_adapter
from uniorch.train.model.pretrained.base import RecordedBase, fingerprint
from uniorch.train.model.source import ModelSource


class FrozenSource(ModelSource):
    """No weight is trained, so each is held in its stage's type from the start."""

    def meta_model(self) -> Any:
        return super().meta_model().requires_grad_(False)

    @cached_property
    def outline(self) -> Any:
        """As in training, so that its trials allow the same cuts."""
        return super().meta_model()

    def identity(self) -> object:
        """Equal where the weights are."""
        return fingerprint(self.base.files) or self.job.seed


class RunSource(FrozenSource):
    """A run's base, with what one of its checkpoints has changed. Adapters stay apart from the base, as in training."""

    def __init__(self, job: Job, families: Mapping[str, ModelFamily], run: OutputFolder, step: int) -> None:
        trained_job, _ = load_plan(run.saved_plan)
        base = RecordedBase(job.model_copy(update={"model": job.model if job.lora else trained_job.model}), run)
        super().__init__(job.model_copy(update={"seed": trained_job.seed}), families, base=base)
        self.trained_job, self._folder = trained_job, run.checkpoint(step)
        self.drawn_whole = base.record.drawn_whole if base.record else self.was_drawn_whole
        self._trained = Trained(SavedTensors(self._folder))
        self.restored = self._trained.weight_names
        self._saved_as = saved_names(self, self._trained)
        if lacking := [name for name in self.outline.state_dict() if is_adapter(name) and name not in self._saved_as]:
            raise InputError(
                f"{self._folder}: lacks {lacking[0]}; use the releases of transformers and peft that trained it"
            )

    def identity(self) -> object:
        return manifest_of(self._folder)

    def verify(self, reader: int, readers: int) -> None:
        """This reader's part of the checkpoint."""
        try:
            if (files := manifest_of(self._folder).get("files")) is None:
                SavedTensors(self._folder).verify_archives(reader, readers)
            else:
                verify_files(self._folder, list(files.items())[reader::readers])
        except DamagedError as error:
            raise InputError(f"{error}; name another with --step") from None

    def read(self, model: Any, name: str, target: torch.Tensor, cut: Cut | None = None) -> None:
        if name in self._saved_as:
            copy_cut(target, self.tensor(name), cut)
        else:
            super().read(model, name, target, cut)

    def tensor(self, name: str) -> torch.Tensor:
        return self._trained.read(self._saved_as[name]) if name in self._saved_as else super().tensor(name)


def source_of(
    job: Job, families: Mapping[str, ModelFamily], commits: Commits, run: OutputFolder | None
) -> FrozenSource:
    if run and job.inference and job.inference.step:
        return RunSource(job, families, run, job.inference.step)
    return FrozenSource(job, families, commits)
