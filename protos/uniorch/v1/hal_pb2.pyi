from uniorch.v1 import job_pb2 as _job_pb2
from uniorch.v1 import plan_pb2 as _plan_pb2
from uniorch.v1 import progress_pb2 as _progress_pb2
from uniorch.v1 import tccl_pb2 as _tccl_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GetNodeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ProfileDevicesRequest(_message.Message):
    __slots__ = ("refresh",)
    REFRESH_FIELD_NUMBER: _ClassVar[int]
    refresh: bool
    def __init__(self, refresh: bool = ...) -> None: ...

class CheckDeviceRequest(_message.Message):
    __slots__ = ("device",)
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    device: str
    def __init__(self, device: _Optional[str] = ...) -> None: ...

class CheckDeviceResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class FindInputsRequest(_message.Message):
    __slots__ = ("paths",)
    PATHS_FIELD_NUMBER: _ClassVar[int]
    paths: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, paths: _Optional[_Iterable[str]] = ...) -> None: ...

class FindInputsResponse(_message.Message):
    __slots__ = ("paths", "transformers")
    PATHS_FIELD_NUMBER: _ClassVar[int]
    TRANSFORMERS_FIELD_NUMBER: _ClassVar[int]
    paths: _containers.RepeatedScalarFieldContainer[str]
    transformers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, paths: _Optional[_Iterable[str]] = ..., transformers: _Optional[_Iterable[str]] = ...) -> None: ...

class StartWorkersRequest(_message.Message):
    __slots__ = ("job_id", "attempt", "job", "script", "plan", "output", "resume", "communicator", "rendezvous_port", "rendezvous_address", "own_address", "team", "unix_user", "fork", "average", "in_place", "leavers", "standbys", "replaced", "kept")
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    SCRIPT_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    COMMUNICATOR_FIELD_NUMBER: _ClassVar[int]
    RENDEZVOUS_PORT_FIELD_NUMBER: _ClassVar[int]
    RENDEZVOUS_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    OWN_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    TEAM_FIELD_NUMBER: _ClassVar[int]
    UNIX_USER_FIELD_NUMBER: _ClassVar[int]
    FORK_FIELD_NUMBER: _ClassVar[int]
    AVERAGE_FIELD_NUMBER: _ClassVar[int]
    IN_PLACE_FIELD_NUMBER: _ClassVar[int]
    LEAVERS_FIELD_NUMBER: _ClassVar[int]
    STANDBYS_FIELD_NUMBER: _ClassVar[int]
    REPLACED_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    job_id: str
    attempt: int
    job: _job_pb2.JobSpec
    script: _job_pb2.Script
    plan: _plan_pb2.Plan
    output: str
    resume: bool
    communicator: _tccl_pb2.Communicator
    rendezvous_port: int
    rendezvous_address: str
    own_address: str
    team: str
    unix_user: str
    fork: Fork
    average: _containers.RepeatedCompositeFieldContainer[Fork]
    in_place: bool
    leavers: _containers.RepeatedCompositeFieldContainer[_plan_pb2.Device]
    standbys: _containers.RepeatedCompositeFieldContainer[_plan_pb2.Device]
    replaced: _containers.RepeatedScalarFieldContainer[str]
    kept: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, job_id: _Optional[str] = ..., attempt: _Optional[int] = ..., job: _Optional[_Union[_job_pb2.JobSpec, _Mapping]] = ..., script: _Optional[_Union[_job_pb2.Script, _Mapping]] = ..., plan: _Optional[_Union[_plan_pb2.Plan, _Mapping]] = ..., output: _Optional[str] = ..., resume: bool = ..., communicator: _Optional[_Union[_tccl_pb2.Communicator, _Mapping]] = ..., rendezvous_port: _Optional[int] = ..., rendezvous_address: _Optional[str] = ..., own_address: _Optional[str] = ..., team: _Optional[str] = ..., unix_user: _Optional[str] = ..., fork: _Optional[_Union[Fork, _Mapping]] = ..., average: _Optional[_Iterable[_Union[Fork, _Mapping]]] = ..., in_place: bool = ..., leavers: _Optional[_Iterable[_Union[_plan_pb2.Device, _Mapping]]] = ..., standbys: _Optional[_Iterable[_Union[_plan_pb2.Device, _Mapping]]] = ..., replaced: _Optional[_Iterable[str]] = ..., kept: _Optional[_Iterable[str]] = ...) -> None: ...

class Fork(_message.Message):
    __slots__ = ("folder", "first_step", "last_step")
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    FIRST_STEP_FIELD_NUMBER: _ClassVar[int]
    LAST_STEP_FIELD_NUMBER: _ClassVar[int]
    folder: str
    first_step: int
    last_step: int
    def __init__(self, folder: _Optional[str] = ..., first_step: _Optional[int] = ..., last_step: _Optional[int] = ...) -> None: ...

class Silence(_message.Message):
    __slots__ = ("ranks", "seconds")
    RANKS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    ranks: _containers.RepeatedScalarFieldContainer[int]
    seconds: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, ranks: _Optional[_Iterable[int]] = ..., seconds: _Optional[_Iterable[float]] = ...) -> None: ...

class StartWorkersResponse(_message.Message):
    __slots__ = ("rendezvous_port",)
    RENDEZVOUS_PORT_FIELD_NUMBER: _ClassVar[int]
    rendezvous_port: int
    def __init__(self, rendezvous_port: _Optional[int] = ...) -> None: ...

class WatchWorkersRequest(_message.Message):
    __slots__ = ("job_id", "attempt", "after_sequence")
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    AFTER_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    job_id: str
    attempt: int
    after_sequence: int
    def __init__(self, job_id: _Optional[str] = ..., attempt: _Optional[int] = ..., after_sequence: _Optional[int] = ...) -> None: ...

class Training(_message.Message):
    __slots__ = ("step", "lengths", "source", "saved_step")
    STEP_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    SAVED_STEP_FIELD_NUMBER: _ClassVar[int]
    step: int
    lengths: _job_pb2.Lengths
    source: str
    saved_step: int
    def __init__(self, step: _Optional[int] = ..., lengths: _Optional[_Union[_job_pb2.Lengths, _Mapping]] = ..., source: _Optional[str] = ..., saved_step: _Optional[int] = ...) -> None: ...

class Paused(_message.Message):
    __slots__ = ("step",)
    STEP_FIELD_NUMBER: _ClassVar[int]
    step: int
    def __init__(self, step: _Optional[int] = ...) -> None: ...

class StandbyReady(_message.Message):
    __slots__ = ("device",)
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    device: str
    def __init__(self, device: _Optional[str] = ...) -> None: ...

class WorkerEnded(_message.Message):
    __slots__ = ("device", "pid", "status")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    device: str
    pid: int
    status: int
    def __init__(self, device: _Optional[str] = ..., pid: _Optional[int] = ..., status: _Optional[int] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("message", "bad_input", "secondary", "transient", "exit_status", "device", "blamed", "device_fault")
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    BAD_INPUT_FIELD_NUMBER: _ClassVar[int]
    SECONDARY_FIELD_NUMBER: _ClassVar[int]
    TRANSIENT_FIELD_NUMBER: _ClassVar[int]
    EXIT_STATUS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    BLAMED_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FAULT_FIELD_NUMBER: _ClassVar[int]
    message: str
    bad_input: bool
    secondary: bool
    transient: bool
    exit_status: int
    device: str
    blamed: _containers.RepeatedScalarFieldContainer[int]
    device_fault: bool
    def __init__(self, message: _Optional[str] = ..., bad_input: bool = ..., secondary: bool = ..., transient: bool = ..., exit_status: _Optional[int] = ..., device: _Optional[str] = ..., blamed: _Optional[_Iterable[int]] = ..., device_fault: bool = ...) -> None: ...

class Exited(_message.Message):
    __slots__ = ("status",)
    STATUS_FIELD_NUMBER: _ClassVar[int]
    status: int
    def __init__(self, status: _Optional[int] = ...) -> None: ...

class WorkerEvent(_message.Message):
    __slots__ = ("worker", "training", "step", "saved", "log", "failure", "exited", "worker_ended", "standby_ready", "paused", "inference")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    TRAINING_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    SAVED_FIELD_NUMBER: _ClassVar[int]
    LOG_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    EXITED_FIELD_NUMBER: _ClassVar[int]
    WORKER_ENDED_FIELD_NUMBER: _ClassVar[int]
    STANDBY_READY_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    INFERENCE_FIELD_NUMBER: _ClassVar[int]
    worker: _progress_pb2.Worker
    training: Training
    step: _progress_pb2.StepReport
    saved: _progress_pb2.Saved
    log: _progress_pb2.LogLine
    failure: Failure
    exited: Exited
    worker_ended: WorkerEnded
    standby_ready: StandbyReady
    paused: Paused
    inference: _progress_pb2.InferenceReport
    def __init__(self, worker: _Optional[_Union[_progress_pb2.Worker, _Mapping]] = ..., training: _Optional[_Union[Training, _Mapping]] = ..., step: _Optional[_Union[_progress_pb2.StepReport, _Mapping]] = ..., saved: _Optional[_Union[_progress_pb2.Saved, _Mapping]] = ..., log: _Optional[_Union[_progress_pb2.LogLine, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., exited: _Optional[_Union[Exited, _Mapping]] = ..., worker_ended: _Optional[_Union[WorkerEnded, _Mapping]] = ..., standby_ready: _Optional[_Union[StandbyReady, _Mapping]] = ..., paused: _Optional[_Union[Paused, _Mapping]] = ..., inference: _Optional[_Union[_progress_pb2.InferenceReport, _Mapping]] = ...) -> None: ...

class WatchWorkersResponse(_message.Message):
    __slots__ = ("events", "last_sequence")
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    LAST_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    events: _containers.RepeatedCompositeFieldContainer[WorkerEvent]
    last_sequence: int
    def __init__(self, events: _Optional[_Iterable[_Union[WorkerEvent, _Mapping]]] = ..., last_sequence: _Optional[int] = ...) -> None: ...

class Directive(_message.Message):
    __slots__ = ("samples", "predicted_step_seconds", "stop", "restart", "shares", "pause")
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    PREDICTED_STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    RESTART_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    PAUSE_FIELD_NUMBER: _ClassVar[int]
    samples: _containers.RepeatedScalarFieldContainer[int]
    predicted_step_seconds: float
    stop: bool
    restart: bool
    shares: _containers.RepeatedScalarFieldContainer[float]
    pause: bool
    def __init__(self, samples: _Optional[_Iterable[int]] = ..., predicted_step_seconds: _Optional[float] = ..., stop: bool = ..., restart: bool = ..., shares: _Optional[_Iterable[float]] = ..., pause: bool = ...) -> None: ...

class DirectWorkersRequest(_message.Message):
    __slots__ = ("job_id", "attempt", "directive")
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    DIRECTIVE_FIELD_NUMBER: _ClassVar[int]
    job_id: str
    attempt: int
    directive: Directive
    def __init__(self, job_id: _Optional[str] = ..., attempt: _Optional[int] = ..., directive: _Optional[_Union[Directive, _Mapping]] = ...) -> None: ...

class DirectWorkersResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StopWorkersRequest(_message.Message):
    __slots__ = ("job_id", "attempt")
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    job_id: str
    attempt: int
    def __init__(self, job_id: _Optional[str] = ..., attempt: _Optional[int] = ...) -> None: ...

class StopWorkersResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class OpenProbeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ProbeTarget(_message.Message):
    __slots__ = ("address", "port", "secret")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    address: str
    port: int
    secret: bytes
    def __init__(self, address: _Optional[str] = ..., port: _Optional[int] = ..., secret: _Optional[bytes] = ...) -> None: ...

class RunProbeResponse(_message.Message):
    __slots__ = ("latency_seconds", "bytes_per_second")
    LATENCY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    latency_seconds: float
    bytes_per_second: float
    def __init__(self, latency_seconds: _Optional[float] = ..., bytes_per_second: _Optional[float] = ...) -> None: ...
