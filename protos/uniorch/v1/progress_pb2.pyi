from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RankTiming(_message.Message):
    __slots__ = ("busy_seconds", "pass_seconds", "input_tokens", "update_seconds", "operator_shares", "work", "peak_memory_bytes", "mfu", "mfu_source", "mirror_seconds")
    BUSY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PASS_SECONDS_FIELD_NUMBER: _ClassVar[int]
    INPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    UPDATE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    OPERATOR_SHARES_FIELD_NUMBER: _ClassVar[int]
    WORK_FIELD_NUMBER: _ClassVar[int]
    PEAK_MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    MFU_FIELD_NUMBER: _ClassVar[int]
    MFU_SOURCE_FIELD_NUMBER: _ClassVar[int]
    MIRROR_SECONDS_FIELD_NUMBER: _ClassVar[int]
    busy_seconds: float
    pass_seconds: float
    input_tokens: int
    update_seconds: float
    operator_shares: _containers.RepeatedScalarFieldContainer[float]
    work: float
    peak_memory_bytes: int
    mfu: float
    mfu_source: str
    mirror_seconds: float
    def __init__(self, busy_seconds: _Optional[float] = ..., pass_seconds: _Optional[float] = ..., input_tokens: _Optional[int] = ..., update_seconds: _Optional[float] = ..., operator_shares: _Optional[_Iterable[float]] = ..., work: _Optional[float] = ..., peak_memory_bytes: _Optional[int] = ..., mfu: _Optional[float] = ..., mfu_source: _Optional[str] = ..., mirror_seconds: _Optional[float] = ...) -> None: ...

class StepReport(_message.Message):
    __slots__ = ("step", "loss", "grad_norm", "tokens", "input_tokens", "step_seconds", "predicted_step_seconds", "samples", "ranks", "eval_loss", "traced", "disturbed")
    STEP_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    GRAD_NORM_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    INPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PREDICTED_STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    EVAL_LOSS_FIELD_NUMBER: _ClassVar[int]
    TRACED_FIELD_NUMBER: _ClassVar[int]
    DISTURBED_FIELD_NUMBER: _ClassVar[int]
    step: int
    loss: float
    grad_norm: float
    tokens: int
    input_tokens: int
    step_seconds: float
    predicted_step_seconds: float
    samples: _containers.RepeatedScalarFieldContainer[int]
    ranks: _containers.RepeatedCompositeFieldContainer[RankTiming]
    eval_loss: float
    traced: bool
    disturbed: bool
    def __init__(self, step: _Optional[int] = ..., loss: _Optional[float] = ..., grad_norm: _Optional[float] = ..., tokens: _Optional[int] = ..., input_tokens: _Optional[int] = ..., step_seconds: _Optional[float] = ..., predicted_step_seconds: _Optional[float] = ..., samples: _Optional[_Iterable[int]] = ..., ranks: _Optional[_Iterable[_Union[RankTiming, _Mapping]]] = ..., eval_loss: _Optional[float] = ..., traced: bool = ..., disturbed: bool = ...) -> None: ...

class InferenceReport(_message.Message):
    __slots__ = ("done", "total", "tokens", "seconds", "text", "text_offset")
    DONE_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TEXT_OFFSET_FIELD_NUMBER: _ClassVar[int]
    done: int
    total: int
    tokens: int
    seconds: float
    text: str
    text_offset: int
    def __init__(self, done: _Optional[int] = ..., total: _Optional[int] = ..., tokens: _Optional[int] = ..., seconds: _Optional[float] = ..., text: _Optional[str] = ..., text_offset: _Optional[int] = ...) -> None: ...

class Saved(_message.Message):
    __slots__ = ("step",)
    STEP_FIELD_NUMBER: _ClassVar[int]
    step: int
    def __init__(self, step: _Optional[int] = ...) -> None: ...

class LogLine(_message.Message):
    __slots__ = ("node", "text", "from_agent")
    NODE_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    FROM_AGENT_FIELD_NUMBER: _ClassVar[int]
    node: str
    text: str
    from_agent: bool
    def __init__(self, node: _Optional[str] = ..., text: _Optional[str] = ..., from_agent: bool = ...) -> None: ...

class Worker(_message.Message):
    __slots__ = ("rank", "device", "host", "pid")
    RANK_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    rank: int
    device: str
    host: str
    pid: int
    def __init__(self, rank: _Optional[int] = ..., device: _Optional[str] = ..., host: _Optional[str] = ..., pid: _Optional[int] = ...) -> None: ...
