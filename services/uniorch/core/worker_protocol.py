"""What an agent and its workers tell each other, as lines of JSON over a local socket.

The lines keep their order, which gives each its attempt: that of the last ``Assignment`` or ``Joined`` before it.
"""

from __future__ import annotations

import json
import signal
import struct
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, TypeAdapter, ValidationError

from uniorch.core.cluster import Device, Kernels
from uniorch.core.errors import InputError
from uniorch.core.formats.files import check_format_version, read_json, write_json
from uniorch.core.formats.schema import describe_problem
from uniorch.core.formats.units import format_bytes
from uniorch.core.job import Job, Lengths
from uniorch.core.plan import Plan

SOCKET_VARIABLE = "UNIORCH_AGENT_SOCKET"
DEVICE_VARIABLE = "UNIORCH_DEVICE"
# Two inherited descriptors: of the memory that holds PROGRESS, and of the socket over which stores' listeners come.
DESCRIPTORS_VARIABLE = "UNIORCH_AGENT_DESCRIPTORS"
# Asks a worker for its stacks. It is a real-time signal, since users' code may want SIGUSR1 and SIGUSR2.
STACK_SIGNAL = 39
HEARTBEAT_SECONDS = 2.0
DEFAULT_STALL_SECONDS = 60.0
# A worker exits with this status after it has sent its own report.
REPORTED = 3
MAX_RANKS_IN_LINE = 8
PLAN_FORMAT_VERSION = 3
OPERATOR_CLASSES = ("matmul", "attention", "elementwise")

Phase = Literal["start", "idle", "load", "step", "evaluate", "save"]
PHASES: tuple[Phase, ...] = get_args(Phase)
# The phase's index, the ticks so far, and the steps begun. They lie in memory that the agent shares,
# since a worker that holds the GIL can send nothing.
PROGRESS = struct.Struct("qqq")


@dataclass(frozen=True)
class Fork:
    """One copy of a forked job. It trains the steps after ``first_step`` up to ``last_step``, in its own folder."""

    folder: str
    first_step: int
    last_step: int


@dataclass(frozen=True)
class Assignment:
    """All that the workers of one attempt need. ``topology`` is TCCL's, which only TCCL reads.

    With ``average``, a single worker merges those copies' checkpoints instead of training.

    ``in_place`` says that workers of the attempt before may still hold its state. ``leavers`` are outside the plan, and
    only hand theirs over. ``device`` is the receiving worker's own, and None under a user's torchrun. Rank 0 hosts the
    store at ``store_address`` and ``store_port``.
    """

    job: Job
    plan: Plan
    output: str
    resume: bool = False
    job_id: str = ""
    attempt: int = 1
    topology: dict[str, Any] | None = None
    secret: str = field(default="", repr=False)
    fork: Fork | None = None
    average: tuple[Fork, ...] = ()
    in_place: bool = False
    leavers: tuple[Device, ...] = ()
    device: Device | None = None
    store_address: str = ""
    store_port: int = 0
    kind: Literal["assignment"] = "assignment"

    @property
    def members(self) -> tuple[Device, ...]:
        """The devices by rank, as in ``topology``: the plan's, and then the leavers."""
        return (*self.plan.devices, *self.leavers)

    @property
    def rank(self) -> int | None:
        """The place of ``device`` among the members. A standby has none."""
        own = self.device.id if self.device else None
        return next((rank for rank, device in enumerate(self.members) if device.id == own), None)

    @property
    def leaving(self) -> bool:
        return self.rank is not None and self.rank >= len(self.plan.devices)


@dataclass(frozen=True)
class Hello:
    """A worker has started. One that the agent started itself has no rank yet."""

    rank: int
    pid: int
    kind: Literal["hello"] = "hello"


@dataclass(frozen=True)
class Joined:
    """A worker has taken up the assignment of that attempt."""

    attempt: int
    kind: Literal["joined"] = "joined"


@dataclass(frozen=True)
class StandbyReady:
    """A worker outside the plan has warmed up, or handed its state over. The agent adds the ``device``."""

    device: str = ""
    kind: Literal["standby_ready"] = "standby_ready"


@dataclass(frozen=True)
class Ready:
    """A worker has loaded what it needs and starts to compute. A throttle, which emulates a chip, begins here."""

    rank: int
    pid: int
    kind: Literal["ready"] = "ready"


@dataclass(frozen=True)
class Heartbeat:
    """What a worker's main thread is in the middle of: ``waiting`` for other ranks, or ``compiling``."""

    waiting: bool = False
    compiling: bool = False
    kind: Literal["heartbeat"] = "heartbeat"


@dataclass(frozen=True)
class Training:
    """Every rank is ready, and ``step`` steps are already done. ``lengths`` are those of the training data.

    The state came from ``source``: "peers", "checkpoint" or "start". ``saved_step`` is the newest checkpoint's, or 0.
    """

    step: int
    lengths: Lengths | None = None
    kind: Literal["training"] = "training"
    source: str = ""
    saved_step: int = 0


@dataclass(frozen=True)
class Paused:
    """All ranks have committed ``step``, keep their state, and wait for the next attempt."""

    step: int
    kind: Literal["paused"] = "paused"


@dataclass(frozen=True)
class RankTiming:
    """``busy_seconds`` went into the forward and backward pass, which ended ``pass_seconds`` into the step.

    ``update_seconds`` is from the step before. ``operator_shares`` divides the busy time among the operator classes,
    in the few steps in which they are timed. ``work`` is the cost of its replica's samples, counted in typical ones.
    ``peak_memory_bytes`` is the most that the worker has held of its device's memory, or 0 where that is not known.
    ``mfu`` is its model FLOPs utilisation, of the peak rate that ``mfu_source`` names: "datasheet" or "measured".
    ``mirror_seconds`` went into updating the mirrors that it keeps for others, also in the step before.
    """

    busy_seconds: float
    pass_seconds: float
    input_tokens: int
    update_seconds: float = 0.0
    operator_shares: tuple[float, ...] = ()
    work: float = 0.0
    peak_memory_bytes: int = 0
    mfu: float | None = None
    mfu_source: str = ""
    mirror_seconds: float = 0.0

    def waiting_seconds(self, step_seconds: float) -> float:
        return max(0.0, step_seconds - self.busy_seconds - self.update_seconds - self.mirror_seconds)


@dataclass(frozen=True)
class StepReport:
    """A committed step. Nothing is to be learnt from the timings of one that is ``traced`` or ``disturbed``.

    The profiler has slowed the former, and a save, an evaluation or a regrouping the latter.
    """

    step: int
    loss: float
    grad_norm: float
    tokens: int
    input_tokens: int
    step_seconds: float
    predicted_step_seconds: float
    samples: tuple[int, ...]
    ranks: tuple[RankTiming, ...]
    eval_loss: float | None = None
    kind: Literal["step"] = "step"
    traced: bool = False
    disturbed: bool = False


@dataclass(frozen=True)
class Saved:
    step: int
    kind: Literal["saved"] = "saved"


@dataclass(frozen=True)
class InferenceReport:
    """``done`` of the ``total`` prompts or samples are finished. The present attempt took ``seconds`` for ``tokens``.

    Those are new tokens, or the tokens that were scored. Of a single prompt, ``text`` is the next part of its answer,
    which begins at the character ``text_offset``. After a retry, parts may come again.
    """

    done: int
    total: int
    tokens: int = 0
    seconds: float = 0.0
    text: str = ""
    text_offset: int = 0
    kind: Literal["inference"] = "inference"


def progress_line(event: StepReport | Saved | InferenceReport) -> str:
    if isinstance(event, InferenceReport):
        return f"{event.done:,} of {event.total:,} rows done  {event.tokens / max(event.seconds, 1e-9):,.0f} tokens/s"
    if isinstance(event, Saved):
        return f"step {event.step}: checkpoint saved"
    held_out = "" if event.eval_loss is None else f"  held-out loss {event.eval_loss:.4f}"
    line = f"step {event.step}  loss {event.loss:.4f}  {event.step_seconds:.2f} s{held_out}"
    if sources := " and ".join(sorted({rank.mfu_source for rank in event.ranks} - {""})):
        line += f"  MFU {_by_rank([rank.mfu for rank in event.ranks], '{:.1%}'.format)} of {sources} peak"
    if any(peaks := [rank.peak_memory_bytes or None for rank in event.ranks]):
        line += f"  peak memory {_by_rank(peaks, format_bytes)}"
    return line


def _by_rank(values: Sequence[float | None], spell: Callable[[float], str]) -> str:
    """Each rank's figure, or the range of many."""
    if len(values) <= MAX_RANKS_IN_LINE:
        return ", ".join("-" if value is None else spell(value) for value in values)
    known = [value for value in values if value is not None]
    return f"{spell(min(known))} to {spell(max(known))}"


@dataclass(frozen=True)
class Failure:
    """``secondary`` marks a failure that only follows from another rank's, and ``transient`` one worth a retry.

    ``blamed`` are the ranks that TCCL names. The agent adds the ``device`` whose worker failed, hung or died.
    Only the agent can find a ``device_fault``, for which the job is not to blame.
    """

    message: str
    bad_input: bool = False
    secondary: bool = False
    transient: bool = False
    exit_status: int | None = None
    kind: Literal["failure"] = "failure"
    device: str = ""
    blamed: tuple[int, ...] = ()
    device_fault: bool = False


def explain_exit(who: str, status: int, device: str = "") -> Failure:
    """``status`` is a process's exit status, or minus the signal that ended it."""
    where = f" on {device}" if device else ""
    if status >= 0:
        return Failure(f"{who} exited with status {status}{where}; its output is in the job's log", exit_status=status)
    hint = "; if nobody killed it, the machine ran out of memory" if status == -signal.SIGKILL else ""
    message = f"{who} was ended by signal {-status} ({signal.strsignal(-status)}){where}{hint}"
    return Failure(message, transient=True, exit_status=128 - status)


@dataclass(frozen=True)
class WorkerEnded:
    """The agent's word that a worker is gone. ``status`` is its exit status, or minus the signal that ended it."""

    device: str
    pid: int
    status: int


@dataclass(frozen=True)
class Measured:
    flops_per_second: float
    memory_bytes_per_second: float
    kernel_seconds: float
    bf16_flops_per_second: float = 0.0
    kernels: Kernels | None = None
    kind: Literal["measured"] = "measured"


@dataclass(frozen=True)
class Directive:
    """From the head to rank 0, which passes it to all ranks between two steps. Empty fields change nothing.

    ``stop`` saves and ends the attempt, and ``restart`` says that another will follow. Samples of equal cost are dealt
    by ``samples``, and others by ``shares``: each replica's part of the cost. ``pause`` ends the attempt after the next
    commit, with no save, and the workers keep their state for the next.
    """

    samples: tuple[int, ...] = ()
    predicted_step_seconds: float = 0.0
    stop: bool = False
    restart: bool = False
    shares: tuple[float, ...] = ()
    kind: Literal["directive"] = "directive"
    pause: bool = False


Report = Training | StepReport | InferenceReport | Saved | Paused | Failure
Message = Hello | Joined | StandbyReady | Ready | Heartbeat | Report | Measured | Assignment | Directive
_MESSAGE: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="kind")])
ASSIGNMENT = TypeAdapter(Assignment)


def encode(message: Message) -> bytes:
    if isinstance(message, Assignment):
        fields = ASSIGNMENT.dump_python(message, mode="json")
        fields["job"]["files"] = message.job.files  # A job's dump leaves it out.
    else:
        fields = asdict(message)
    return json.dumps(fields, default=dict).encode() + b"\n"


def decode(line: bytes) -> Message:
    return _MESSAGE.validate_json(line)


def plan_document(job: Job, plan: Plan) -> dict[str, Any]:
    """What ``plan --json`` prints. It holds the job too, so that a worker can run it without any service."""
    return {"format_version": PLAN_FORMAT_VERSION, **asdict(plan), "job": job.model_dump(mode="json")}


def save_plan(path: Path, job: Job, plan: Plan) -> None:
    write_json(path, plan_document(job, plan))


def load_plan(path: Path) -> tuple[Job, Plan]:
    document = read_json(path)
    if "replicas" not in document or "job" not in document:
        raise InputError(f"{path}: is not a saved plan; make one with 'uniorch plan JOB --json'")
    check_format_version(path, document, PLAN_FORMAT_VERSION)
    try:
        return Job.model_validate(document["job"]), TypeAdapter(Plan).validate_python(document)
    except ValidationError as error:
        first = error.errors()[0]
        problem = describe_problem(first["loc"], first["msg"])
        raise InputError(f"{path}: {problem}; make the plan again with 'uniorch plan JOB --json'") from None
