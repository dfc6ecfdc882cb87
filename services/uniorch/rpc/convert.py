"""Between protobuf messages and core types, whose fields have the same names."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

from google.protobuf import json_format
from google.protobuf.descriptor import EnumDescriptor, FieldDescriptor
from google.protobuf.message import Message
from google.protobuf.struct_pb2 import Struct
from pydantic import TypeAdapter, ValidationError

from uniorch.core.cluster import ClusterFile
from uniorch.core.errors import InputError
from uniorch.core.formats.config_limits import is_deeper_than
from uniorch.core.formats.files import MAX_DOCUMENT_VALUES
from uniorch.core.formats.schema import describe_problem, validate
from uniorch.core.job import DATA_FIELDS, EPOCHS_OR_STEPS, DataSource, Job
from uniorch.core.resources import Script
from uniorch.core.status import Exited, JobStatus, LogLine, Worker
from uniorch.core.worker_protocol import (
    Failure,
    InferenceReport,
    Paused,
    Saved,
    StandbyReady,
    StepReport,
    Training,
    WorkerEnded,
)
from uniorch.v1 import hhem_pb2, job_pb2

MessageT = TypeVar("MessageT", bound=Message)
T = TypeVar("T")

# Each level is three of protobuf's, which reads 100.
MAX_ARGUMENT_DEPTH = 30

# The branches of the oneofs in WorkerEvent and JobEvent.
_EVENTS: dict[str, type] = {
    "worker": Worker,
    "training": Training,
    "step": StepReport,
    "inference": InferenceReport,
    "saved": Saved,
    "log": LogLine,
    "failure": Failure,
    "exited": Exited,
    "worker_ended": WorkerEnded,
    "standby_ready": StandbyReady,
    "paused": Paused,
    "status": JobStatus,
}
_BRANCHES = {kind: branch for branch, kind in _EVENTS.items()}


def to_message(value: Any, kind: type[MessageT]) -> MessageT:
    """From a dataclass, a settings model or a mapping."""
    message = kind()
    _fill(message, value)
    return message


def from_message(message: Message, kind: type[T]) -> T:
    adapter: Callable[[Any], TypeAdapter[T]] = _adapter
    try:
        return adapter(kind).validate_python(to_dict(message))
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{message.DESCRIPTOR.name}: {describe_problem(first['loc'], first['msg'])}") from None


def event_to_message(event: Any, kind: type[MessageT]) -> MessageT:
    return to_message({_BRANCHES[type(event)]: event}, kind)


def event_from_message(message: Message) -> Any:
    """None for an event that a newer peer knows and this release does not."""
    branch = message.WhichOneof("event")
    return from_message(getattr(message, branch), _EVENTS[branch]) if branch else None


def job_to_message(job: Job) -> job_pb2.JobSpec:
    _check_arguments(job)
    form = "replica_layout" if isinstance(job.layout, tuple) else "even_layout"
    fields = {**dict(job), form: job.layout}
    for field in DATA_FIELDS:
        if not isinstance(fields[field], str):
            del fields[field]
            fields[f"{field}_sources"] = [_source_fields(source) for source in job.sources(field)]
    if job.epochs:
        del fields["steps"]  # They follow from the lengths.
    if job.inference:
        fields["inference"] = {**dict(job.inference), "global_batch_size": fields.pop("global_batch_size")}
    return to_message(fields, job_pb2.JobSpec)


def _check_arguments(job: Job) -> None:
    """A Struct holds every number as a float, which would round a long one without a word."""
    if is_deeper_than(job.factory_args, MAX_ARGUMENT_DEPTH):
        raise job.error("factory_args", f"is nested beyond the limit of {MAX_ARGUMENT_DEPTH} levels; flatten it")
    values: list[Any] = [job.factory_args]
    for value in values:
        if isinstance(value, dict | list):
            values.extend(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, int) and (value.bit_length() > 1023 or float(value) != value):
            raise job.error("factory_args", "a whole number beyond 2**53 cannot be passed exactly; give it as text")


def check_size(message: Message) -> None:
    """Refuses a request of more values than a file may have, before any time goes into them."""
    if message.ByteSize() <= MAX_DOCUMENT_VALUES:  # A value takes a byte at least.
        return
    pending, count = [message], 0
    while pending:
        for field, value in pending.pop().ListFields():
            if (count := count + (len(value) if _is_repeated(field) else 1)) > MAX_DOCUMENT_VALUES:
                raise InputError(f"the request has more than {MAX_DOCUMENT_VALUES:,} values, which is the limit")
            if field.message_type and field.message_type.GetOptions().map_entry:
                pending.extend(value.values())
            elif field.message_type:
                pending.extend(value if _is_repeated(field) else [value])


def _source_fields(source: DataSource) -> dict[str, Any]:
    return {**dict(source), "columns": [{"name": name, "named": named} for name, named in source.columns.items()]}


def job_from_message(message: job_pb2.JobSpec) -> Job:
    fields = to_dict(message, keep_empty_lists=False)
    layouts = [fields.pop(form) for form in ("replica_layout", "even_layout") if form in fields]
    if len(layouts) > 1:
        raise InputError("job: set replica_layout or even_layout, not both")
    fields["layout"] = layouts[0] if layouts else None
    for field in DATA_FIELDS:
        if sources := fields.pop(f"{field}_sources", None):
            if field in fields:
                raise InputError(f"job: set {field} or {field}_sources, not both")
            for source in sources:
                source["columns"] = {column["name"]: column["named"] for column in source.get("columns", ())}
            fields[field] = sources
    if "inference" in fields:
        fields["global_batch_size"] = fields["inference"].pop("global_batch_size", 1)
    if "epochs" in fields and "steps" in fields:
        raise InputError(f"job: {EPOCHS_OR_STEPS}")
    job = validate(Job, fields, lambda *problem: InputError(f"job: {describe_problem(*problem)}"))
    return job.with_lengths(job.lengths) if job.lengths else job


def work_from_message(message: Any) -> Job | Script:
    """From a request whose oneof ``work`` holds one of the two."""
    if message.HasField("script"):
        fields = to_dict(message.script, keep_empty_lists=False)
        return validate(Script, fields, lambda *problem: InputError(f"script: {describe_problem(*problem)}"))
    return job_from_message(message.job)


def work_fields(work: Job | Script) -> dict[str, Any]:
    return {"job": job_to_message(work)} if isinstance(work, Job) else {"script": to_message(work, job_pb2.Script)}


def cluster_from_request(request: hhem_pb2.PlanJobRequest) -> ClusterFile | None:
    nodes, chips = (
        [to_dict(each, keep_empty_lists=False) for each in entries]
        for entries in (request.described_nodes, request.described_chips)
    )
    if not nodes:
        return None
    fields = {"nodes": nodes, "chips": chips}
    return validate(ClusterFile, fields, lambda *problem: InputError(f"cluster: {describe_problem(*problem)}"))


def to_dict(message: Message, *, keep_empty_lists: bool = True) -> dict[str, Any]:
    """Fields that are not set are left out, and an enum value is its last words in lower case."""
    fields: dict[str, Any] = {}
    for name, repeated, nested, words, field in _fields(message.DESCRIPTOR):
        if not repeated and field.has_presence and not message.HasField(name):
            continue
        value = getattr(message, name)
        if repeated:
            if value or keep_empty_lists:
                fields[name] = [_plain(field, item, keep_empty_lists) for item in value]
        elif not (nested or words):
            fields[name] = value
        elif nested or value or field.has_presence:
            fields[name] = _plain(field, value, keep_empty_lists)
    return fields


def _plain(field: Any, value: Any, keep_empty_lists: bool) -> Any:
    if isinstance(value, Struct):
        return _whole_numbers(json_format.MessageToDict(value))
    if field.message_type:
        return to_dict(value, keep_empty_lists=keep_empty_lists)
    if field.enum_type:
        return next((word for word, number in _words(field.enum_type).items() if number == value), value)
    return value


def _whole_numbers(value: Any) -> Any:
    """A Struct holds every number as a float."""
    if isinstance(value, dict):
        return {key: _whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_whole_numbers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _fill(message: Message, source: Any) -> None:
    if isinstance(message, Struct):
        message.update(source)
        return
    values = vars(source) if dataclasses.is_dataclass(source) else dict(source)
    for name, repeated, nested, words, _ in _fields(message.DESCRIPTOR):
        if (value := values.get(name)) is None:
            continue
        if repeated and nested:
            for item in value:
                _fill(getattr(message, name).add(), item)
        elif repeated:
            if value:
                getattr(message, name).extend(words.get(item, item) for item in value)
        elif nested:
            (target := getattr(message, name)).SetInParent()
            _fill(target, value)
        else:
            setattr(message, name, words.get(value, value))


@cache
def _fields(descriptor: Any) -> list[tuple[str, bool, bool, Mapping[Any, int], Any]]:
    """Each one's name, whether it is repeated, whether it is a message, its enum's words, and itself."""
    return [
        (each.name, _is_repeated(each), bool(each.message_type), _words(each.enum_type) if each.enum_type else {}, each)
        for each in descriptor.fields
    ]


def _is_repeated(field: Any) -> bool:
    # protobuf 7 has only the first, and protobuf 4 only the second.
    return bool(field.is_repeated if hasattr(field, "is_repeated") else field.label == FieldDescriptor.LABEL_REPEATED)


@cache
def _words(enum: EnumDescriptor) -> dict[str, int]:
    prefix = enum.values[0].name.removesuffix("UNSPECIFIED")
    return {value.name.removeprefix(prefix).lower(): value.number for value in enum.values}


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
