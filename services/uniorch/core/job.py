"""The job file: what to train, on what data, and optionally how to split it."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, JsonValue, Tag, field_validator, model_validator

from uniorch.core.errors import InputError
from uniorch.core.formats.files import read_settings
from uniorch.core.formats.schema import UNION_TAG, AnyCase, Real, Settings, Whole, describe_problem, validate
from uniorch.core.resources import Scheduling, Script

Precision = Literal["fp32", "bf16", "fp16"]
Count = Annotated[Whole, Field(ge=1, le=1 << 20)]
Steps = Annotated[Whole, Field(ge=0, le=10**9)]
Fraction = Annotated[Real, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]

BYTE_TOKENIZER = "bytes"

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


class Optimizer(Settings):
    name: Annotated[Literal["adamw", "sgd"], AnyCase] = "adamw"
    lr: Annotated[Real, Field(ge=0)] = 1e-4
    weight_decay: Annotated[Real, Field(ge=0)] = 0.0
    max_grad_norm: Annotated[Real, Field(ge=0)] | None = 1.0
    schedule: Annotated[Literal["constant", "linear", "cosine"], AnyCase] = "constant"
    warmup_steps: Steps = 0
    min_lr: Annotated[Real, Field(ge=0)] = 0.0
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: Annotated[Real, Field(gt=0)] = 1e-8
    momentum: Fraction = 0.0

    @field_validator("max_grad_norm")
    @classmethod
    def _null_is_off(cls, value: float | None) -> float:
        return value or 0.0


class Lora(Settings):
    rank: Count = 8
    alpha: Annotated[Real, Field(gt=0)] = 16.0
    dropout: Fraction = 0.0
    targets: tuple[Text, ...] = ()


class StageLayout(Settings):
    layers: Count | None = None
    devices: Annotated[tuple[Text, ...], Field(min_length=1)]
    precision: Annotated[Literal["auto", Precision], AnyCase] = "auto"


class ReplicaLayout(Settings):
    samples: Annotated[Whole, Field(ge=0, le=1 << 20)]
    stages: Annotated[tuple[StageLayout, ...], Field(min_length=1)]
    microbatch_size: Count | None = None
    interleave: Count = 1


class EvenLayout(Settings):
    dp: Count = 1
    pp: Count = 1
    tp: Count = 1
    microbatch_size: Count | None = None
    interleave: Count = 1


def _layout_form(value: Any) -> str:
    return UNION_TAG + ("replicas" if isinstance(value, list | tuple) else "even")


Layout = Annotated[
    Annotated[tuple[ReplicaLayout, ...], Field(min_length=1), Tag(UNION_TAG + "replicas")]
    | Annotated[EvenLayout, Tag(UNION_TAG + "even")],
    Discriminator(_layout_form),
]


class JobFile(Settings):
    """The keys of a job file; docs/files.md describes them."""

    name: Annotated[str, Field(max_length=200)] = ""
    model: Text | None = None
    tokenizer: Text | None = None
    factory: Text | None = None
    factory_args: dict[str, JsonValue] = Field(default_factory=dict)
    data: Text | None = None
    eval_data: Text | None = None
    eval_every: Steps = 100
    sequence_length: Annotated[Whole, Field(ge=2, le=1 << 20)] = 512
    global_batch_size: Count
    microbatch_size: Count | None = None
    steps: Annotated[Whole, Field(ge=1, le=10**9)] = 100
    seed: Annotated[Whole, Field(ge=0, lt=1 << 32)] = 0
    shuffle: bool = True
    precision: Annotated[Literal["auto", Precision], AnyCase] = "auto"
    recompute: Annotated[Literal["auto", "none", "full"], AnyCase] = "auto"
    checkpoint_every: Steps = 500
    keep_checkpoints: Steps = 3
    tensorboard: bool = False
    optimizer: Optimizer = Optimizer()
    lora: Lora | None = None
    layout: Layout | None = None
    layer_times: Text | None = None
    scheduling: Scheduling = Scheduling()

    @model_validator(mode="after")
    def _one_source_of_model(self) -> JobFile:
        if self.factory is None and self.model is None:
            raise ValueError("model: is missing; add a hub id or a folder")
        for key in ("model", "tokenizer", "data", "eval_data", "lora", "layer_times") if self.factory else ():
            if getattr(self, key) is not None:
                raise ValueError(f"{key}: does not go with 'factory', which supplies the model and data; remove one")
        if self.layout is not None and (self.scheduling.devices or self.scheduling.min_devices or self.scheduling.fork):
            raise ValueError("scheduling: a layout decides the devices, so leave out devices, min_devices and fork")
        return self


class Lengths(Settings):
    """The lengths of a job's samples, in tokens. ``samples`` is None where only the data's first rows were read."""

    samples: Annotated[Whole, Field(ge=1)] | None = None
    mean_tokens: Annotated[Real, Field(gt=0, le=1 << 20)]
    mean_squared_tokens: Annotated[Real, Field(gt=0, le=1 << 40)]
    mean_targets: Annotated[Real, Field(ge=0, le=1 << 20)]
    most_tokens: Count


class Job(JobFile):
    """A job whose paths are absolute. ``source`` names its file in error messages.

    ``lengths`` are those of its training data, once somebody has read it.
    """

    source: str = "job"
    lengths: Lengths | None = None

    @classmethod
    def from_file(cls, path: str | Path) -> Job:
        """Without a ``name`` the job takes the file's, or the folder's if the file is just called job."""
        path = Path(path)
        folder = path.absolute().parent
        job = _resolve(read_settings(path, JobFile), folder, str(path))
        name = folder.name if path.stem.lower() == "job" else path.stem
        return job.model_copy(update={"name": job.name or name.encode(errors="replace").decode().strip()[:200]})

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> Job:
        """From the keys of a job file. Paths are relative to the working directory."""
        written = validate(JobFile, settings, lambda *problem: InputError(f"job: {describe_problem(*problem)}"))
        return _resolve(written, Path.cwd(), "job")

    def with_lengths(self, lengths: Lengths) -> Job:
        return self.model_copy(update={"lengths": lengths})

    def error(self, field: str, problem: str) -> InputError:
        return InputError(f"{self.source}: {field}: {problem}")


def most_devices(work: Job | Script) -> int:
    """0 stands for as many as the fleet has."""
    if isinstance(work, Script):
        return work.scheduling.devices or (0 if work.scheduling.min_devices else 1)
    if isinstance(work.layout, EvenLayout):
        return work.layout.dp * work.layout.pp * work.layout.tp
    if work.layout:
        return sum(len(stage.devices) for replica in work.layout for stage in replica.stages)
    return work.scheduling.devices or 0


def _resolve(written: JobFile, folder: Path, source: str) -> Job:
    job = Job(**dict(written), source=source)

    def located(value: str) -> Path:
        try:
            path = folder / Path(value).expanduser()
            windows = folder / value.replace("\\", "/")
            return (windows if windows.exists() and not path.exists() else path).resolve()
        except (OSError, RuntimeError) as error:
            raise InputError(f"{source}: '{value:.200}' is not a usable path ({error}); correct it") from None

    paths = {}
    for field in ("data", "eval_data", "layer_times"):
        if value := getattr(job, field):
            paths[field] = str(located(value))
    for field in ("model", "tokenizer"):
        if (value := getattr(job, field)) and (field, value.lower()) == ("tokenizer", BYTE_TOKENIZER):
            paths[field] = BYTE_TOKENIZER
        elif value:
            path = located(value)
            if path.is_dir():
                paths[field] = str(path)
            elif path.exists():
                raise job.error(field, f"{path} is a file; name the folder that holds it")
            elif not _HUB_ID.fullmatch(value):
                raise job.error(field, f"there is no folder {path}; give a folder or a hub id such as org/name")
    if job.factory:
        module, _, function = job.factory.rpartition(":")
        if not module or not function.isidentifier():
            raise job.error("factory", "should read 'file.py:function' or 'package.module:function'")
        if module.endswith(".py"):
            if not located(module).is_file():
                raise job.error("factory", f"there is no file {located(module)}; paths are relative to the job file")
            paths["factory"] = f"{located(module)}:{function}"
    return job.model_copy(update=paths)
