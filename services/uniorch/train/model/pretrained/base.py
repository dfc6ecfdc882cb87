"""The files of the model that a job starts from, and the check that they are still those that a run started from."""

from __future__ import annotations

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from uniorch.core.errors import InputError
from uniorch.core.formats.base_record import BaseRecord, read_base_record
from uniorch.core.formats.files import read_json
from uniorch.core.formats.hub import Commits, local_folder
from uniorch.core.formats.model_folder import CONFIG, weight_paths
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.job import Job
from uniorch.train.model.files import WeightFiles
from uniorch.train.model.pretrained.dequantize import can_dequantize, method_of, open_weights

_FINGERPRINT_BYTES = 128 << 20


class Base:
    """Nothing is downloaded or opened before it is asked for."""

    def __init__(self, job: Job, commits: Commits | None = None) -> None:
        self.job, self._commits = job, commits

    @cached_property
    def folder(self) -> Path:
        return local_folder(self.job, "model", weights=True, commits=self._commits)

    @property
    def config_folder(self) -> Path:
        return self.folder

    @cached_property
    def raw_config(self) -> dict[str, Any]:
        return read_json(self.folder / CONFIG)

    @property
    def quantization(self) -> dict[str, Any] | None:
        """How the weights are stored, if not plainly."""
        levels = (self.raw_config, self.raw_config.get("text_config") or {})
        return next((level["quantization_config"] for level in levels if level.get("quantization_config")), None)

    @property
    def has_weights(self) -> bool:
        return self.files is not None

    @cached_property
    def files(self) -> WeightFiles | None:
        """None for a config alone."""
        return self._open()

    @property
    def headers(self) -> dict[str, torch.Tensor] | None:
        return self.files.headers if self.files else None

    def _open(self) -> WeightFiles | None:
        if not (paths := weight_paths(self.folder)):
            return None
        if self.quantization is not None and not can_dequantize(self.quantization):
            raise self.job.error(
                "model",
                f"{self.job.model} is stored quantized with {method_of(self.quantization)}, which cannot be trained; "
                "name the model that it was made from, and set lora.base_bits to 4 or 8 if memory is short",
            )
        return open_weights(paths, self.quantization)


class RecordedBase(Base):
    """The base of a run, whose config and stored names are known even if its files are gone."""

    def __init__(self, job: Job, run: OutputFolder) -> None:
        self.record, self._run = read_base_record(run), run
        super().__init__(job, self.record.commits if self.record else None)

    @property
    def config_folder(self) -> Path:
        return self._run.model_files

    @cached_property
    def raw_config(self) -> dict[str, Any]:
        if self.record:
            return self.record.config
        return read_json((self.folder if self.is_at_hand else self.config_folder) / CONFIG)

    @cached_property
    def is_at_hand(self) -> bool:
        try:
            return self.folder.is_dir()
        except InputError:
            return False

    @property
    def has_weights(self) -> bool:
        if self.record:
            return self.record.weights is not None
        return not self.is_at_hand or self.files is not None

    @property
    def headers(self) -> dict[str, torch.Tensor] | None:
        if self.record is None:
            return super().headers if self.is_at_hand else None
        return {key: torch.empty(shape, device="meta") for key, shape in self.record.tensors.items()} or None

    def _open(self) -> WeightFiles | None:
        try:
            files = super()._open()
        except InputError as error:
            raise InputError(f"{self._run.path}: this needs weights of the run's base model, but {error}") from None
        if self.record:
            check_same_weights(self.job, self._run, self.record, fingerprint(files))
        return files


def fingerprint(files: WeightFiles | None) -> str | None:
    """A digest of the tensors' names, shapes and values, whatever files they lie in.

    Of a large model it takes samples from every tensor, so that it costs about the same at any size.
    """
    if files is None:
        return None
    digest, keys = hashlib.sha256(), files.stored_keys()
    for key in keys:
        digest.update(key.encode())
        for sample in files.samples(key, _FINGERPRINT_BYTES // len(keys)):
            digest.update(f"{sample.dtype}{tuple(sample.shape)}".encode())
            digest.update(sample.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def check_same_weights(job: Job, run: OutputFolder, record: BaseRecord, weights: str | None) -> None:
    if weights != record.weights:
        began = "a config without weights" if record.weights is None else "other weights"
        raise job.error(
            "model",
            f"{job.model} is not the base model of the run in {run.path}, which started from {began}; restore that "
            "base (a copy of it will do)",
        )
