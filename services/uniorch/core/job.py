"""The job file: what to train, on what data, and optionally how to split it."""

from __future__ import annotations

import fractions
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    JsonValue,
    Tag,
    field_validator,
    model_serializer,
    model_validator,
)

from uniorch.core.errors import InputError
from uniorch.core.formats.files import read_document
from uniorch.core.formats.schema import (
    UNION_TAG,
    AnyCase,
    Location,
    Real,
    Settings,
    Whole,
    describe_problem,
    normalise_key,
    refuse_repeats,
    validate,
)
from uniorch.core.job_keys.inference import Inference
from uniorch.core.job_keys.overrides import Override, parse_overrides
from uniorch.core.job_keys.paths import BYTE_TOKENIZER as BYTE_TOKENIZER
from uniorch.core.job_keys.paths import DATA_FIELDS as DATA_FIELDS
from uniorch.core.job_keys.paths import TRACKERS as TRACKERS
from uniorch.core.job_keys.paths import absolute_paths, overridden
from uniorch.core.job_keys.trackers import Mlflow, Switch, Wandb
from uniorch.core.resources import Scheduling, Script

Precision = Literal["fp32", "bf16", "fp16"]
Sharding = Literal["optimizer", "full"]
Recovery = Literal["peers", "checkpoint"]
Count = Annotated[Whole, Field(ge=1, le=1 << 20)]
Steps = Annotated[Whole, Field(ge=0, le=10**9)]
Fraction = Annotated[Real, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]

MAX_STEPS = 10**9
MAX_OUTLINE_CHARACTERS = 1 << 20
EPOCHS_OR_STEPS = "epochs: takes the place of steps; remove one of the two"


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
    base_bits: Whole | None = None

    @field_validator("base_bits")
    @classmethod
    def _four_or_eight(cls, bits: int | None) -> int | None:
        if bits not in (None, 4, 8):
            raise ValueError(f"should be 4 or 8, found {bits}; leave it out for a base that is not quantized")
        return bits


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


def _lower_keys(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    keys = [normalise_key(key) for key in value]
    refuse_repeats(keys, "keep one of the two")
    return dict(zip(keys, value.values(), strict=True))


class DataSource(Settings):
    """A file, folder, glob or hub id with rows. ``columns`` maps our names to those that the rows have."""

    path: Text
    split: Text | None = None
    subset: Text | None = None
    revision: Text | None = None
    columns: Annotated[dict[str, Text], BeforeValidator(_lower_keys)] = Field(default_factory=dict)
    weight: Annotated[Real, Field(gt=0, le=10**6)] = 1.0

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, data: Any) -> Any:
        return {"path": data} if isinstance(data, str) else data

    @property
    def is_on_hub(self) -> bool:
        return not self.path.startswith("/")


def _data_form(value: Any) -> str:
    return UNION_TAG + ("list" if isinstance(value, list | tuple) else "source" if _is_source(value) else "path")


def _is_source(value: Any) -> bool:
    return isinstance(value, dict | DataSource)


Data = Annotated[
    Annotated[Text, Tag(UNION_TAG + "path")]
    | Annotated[DataSource, Tag(UNION_TAG + "source")]
    | Annotated[tuple[DataSource, ...], Field(min_length=1, max_length=1000), Tag(UNION_TAG + "list")],
    Discriminator(_data_form),
]


class JobFile(Settings):
    """The keys of a job file; docs/files.md describes them."""

    name: Annotated[str, Field(max_length=200)] = ""
    model: Text | None = None
    tokenizer: Text | None = None
    factory: Text | None = None
    factory_args: dict[str, JsonValue] = Field(default_factory=dict)
    data: Data | None = None
    eval_data: Data | None = None
    eval_fraction: Fraction | None = None
    chat_template: Text | None = None
    eval_every: Steps = 100
    sequence_length: Annotated[Whole, Field(ge=2, le=1 << 20)] = 512
    global_batch_size: Count
    microbatch_size: Count | None = None
    steps: Annotated[Whole, Field(ge=1, le=MAX_STEPS)] = 100
    epochs: Annotated[Real, Field(gt=0, le=10**6)] | None = None
    seed: Annotated[Whole, Field(ge=0, lt=1 << 32)] = 0
    shuffle: bool = True
    precision: Annotated[Literal["auto", Precision], AnyCase] = "auto"
    recompute: Annotated[Literal["auto", "none", "full"], AnyCase] = "auto"
    sharding: Annotated[Literal["auto", Sharding], AnyCase] = "auto"
    recovery: Annotated[Literal["auto", Recovery], AnyCase] = "auto"
    compile: bool = False
    checkpoint_every: Steps = 500
    checkpoint_minutes: Annotated[Real, Field(ge=0, le=10**6)] = 15.0
    keep_checkpoints: Steps = 3
    hang_seconds: Annotated[Real, Field(ge=0, le=10**9)] | None = None
    tensorboard: bool = False
    wandb: Annotated[Wandb | None, Switch] = None
    mlflow: Annotated[Mlflow | None, Switch] = None
    trace_steps: Annotated[Whole, Field(ge=0, le=20)] = 0
    optimizer: Optimizer = Optimizer()
    lora: Lora | None = None
    layout: Layout | None = None
    layer_times: Text | None = None
    scheduling: Scheduling = Scheduling()

    @model_validator(mode="after")
    def _one_source_of_model(self) -> JobFile:
        if self.factory is None and self.model is None:
            raise ValueError("model: is missing; add a hub id or a folder")
        of_a_model = ("model", "tokenizer", *DATA_FIELDS, "eval_fraction", "chat_template", "epochs", "lora")
        for key in (*of_a_model, "layer_times") if self.factory else ():
            if getattr(self, key) is not None:
                raise ValueError(f"{key}: does not go with 'factory', which supplies the model and data; remove one")
        if self.factory and self.compile:
            raise ValueError("compile: does not go with 'factory'; remove it, and call model.compile() in the factory")
        if self.layout is not None and (self.scheduling.devices or self.scheduling.min_devices or self.scheduling.fork):
            raise ValueError("scheduling: a layout decides the devices, so leave out devices, min_devices and fork")
        if self.recovery == "peers" and self.scheduling.fork:
            raise ValueError("recovery: the copies of a forked job keep no state for each other; use auto")
        return self

    @model_validator(mode="after")
    def _no_rival_keys(self) -> JobFile:
        # A Job holds the steps that its epochs come to.
        if self.epochs and "steps" in self.model_fields_set and not isinstance(self, Job):
            raise ValueError(EPOCHS_OR_STEPS)
        if self.eval_fraction and self.eval_data:
            raise ValueError("eval_fraction: takes the place of eval_data; remove one of the two")
        if any(source.weight != 1 for source in self.sources("eval_data")):
            raise ValueError("eval_data: every held-out sample counts once; remove the weight")
        return self

    @property
    def checkpoint_seconds(self) -> float:
        """The time after which a checkpoint is due whatever the step, or 0 for never."""
        return 60 * self.checkpoint_minutes if self.checkpoint_every else 0.0

    def sources(self, field: str) -> tuple[DataSource, ...]:
        """Those of ``data`` or ``eval_data``, in whichever form they were written."""
        written = getattr(self, field) or ()
        if isinstance(written, tuple):
            return written
        return (DataSource.model_construct(path=written) if isinstance(written, str) else written,)


class Lengths(Settings):
    """The lengths of a job's samples, in tokens. ``samples`` is None where only some of the rows were read."""

    samples: Annotated[Whole, Field(ge=1)] | None = None
    mean_tokens: Annotated[Real, Field(gt=0, le=1 << 20)]
    mean_squared_tokens: Annotated[Real, Field(gt=0, le=1 << 40)]
    mean_targets: Annotated[Real, Field(ge=0, le=1 << 20)]
    most_tokens: Count

    @property
    def ragged(self) -> bool:
        return self.mean_tokens < 0.95 * self.most_tokens


class Job(JobFile):
    """A job whose paths are absolute. ``source`` names its file in error messages.

    ``lengths`` are those of its training data, once somebody has read it. ``outline`` is what its client found out
    about the model, as JSON, for a head that has no transformers to ask. ``files`` is the head's id for the job's
    files, from ``OfferFiles``. Neither is in a dump. With ``inference``, the job's steps are its prompts or samples.
    """

    source: str = "job"
    lengths: Lengths | None = None
    inference: Inference | None = None
    outline: Annotated[str, Field(max_length=MAX_OUTLINE_CHARACTERS)] | None = Field(None, exclude=True, repr=False)
    files: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")] | None = Field(None, exclude=True, repr=False)

    @model_validator(mode="after")
    def _infers_with_a_model(self) -> Job:
        if self.inference and (self.factory or self.scheduling.fork or self.recovery == "peers"):
            raise ValueError("inference: does not go with factory, scheduling.fork or recovery: peers; remove those")
        if self.inference and self.inference.prompt is not None and (self.data or not self.inference.generates):
            raise ValueError("inference: a prompt is for generating, and takes the place of data; remove one")
        return self

    @model_serializer(mode="wrap")
    def _without_unset_additions(self, dump: Callable[[Job], dict[str, Any]]) -> dict[str, Any]:
        """So that a job's dump, less its ``source``, is a job file."""
        added = ("lengths", "inference")
        return {key: value for key, value in dump(self).items() if key not in added or value is not None}

    @property
    def lacks_data(self) -> bool:
        return self.factory is None and self.data is None and not (self.inference and self.inference.prompt is not None)

    @property
    def generates(self) -> bool:
        return bool(self.inference and self.inference.generates)

    @property
    def source_run(self) -> str | None:
        """The folder of the run whose weights a job of inference uses."""
        return self.inference.run if self.inference else None

    @property
    def samples_field(self) -> str:
        """Names the store that the job goes through."""
        return "eval_data" if self.inference and self.eval_fraction else "data"

    @classmethod
    def from_file(cls, path: str | Path, overrides: Sequence[str | Override] = ()) -> Job:
        """``overrides`` read KEY=VALUE. Without a ``name`` the job takes the file's, or for job.yaml its folder's."""
        path = Path(path)
        folder = path.absolute().parent
        job = cls.from_document(*read_document(path), folder, str(path), overrides)
        name = folder.name if path.stem.lower() == "job" else path.stem
        return job.model_copy(update={"name": job.name or name.encode(errors="replace").decode().strip()[:200]})

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> Job:
        """From the keys of a job file. Paths are relative to the working directory."""
        return cls.from_document(settings, lambda *problem: InputError(f"job: {describe_problem(*problem)}"))

    @classmethod
    def from_document(
        cls,
        document: dict[str, Any],
        fail: Callable[[Location, str], InputError],
        folder: Path | None = None,
        source: str = "job",
        overrides: Sequence[str | Override] = (),
    ) -> Job:
        """``fail`` words a problem with a key, unless an override has set that key."""
        changes = parse_overrides(overrides)
        document = overridden(document, changes)

        def blamed(location: Location, problem: str) -> InputError:
            key = location or (problem.partition(":")[0],)
            if not (change := next((each for each in reversed(changes) if each.concerns(key)), None)):
                return fail(location, problem)
            named = describe_problem(location, problem) if location != change.location else problem
            return InputError(f"{change.flag}: {named}")

        job = cls(**dict(validate(JobFile, document, blamed)), source=source)
        return job.model_copy(update=absolute_paths(job, folder or Path.cwd()))

    def with_lengths(self, lengths: Lengths) -> Job:
        """The job with its data's lengths, and with the steps that its ``epochs`` come to, if those are known."""
        steps = self.steps
        if self.inference:
            steps = lengths.samples or steps
        elif self.epochs and lengths.samples:
            steps = math.ceil(fractions.Fraction(str(self.epochs)) * lengths.samples / self.global_batch_size)
            if steps > MAX_STEPS:
                raise self.error("epochs", f"that is {steps:,} steps, and the limit is {MAX_STEPS:,}; lower it")
        return self.model_copy(update={"lengths": lengths, "steps": steps})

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
