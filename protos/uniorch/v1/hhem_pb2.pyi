from uniorch.v1 import job_pb2 as _job_pb2
from uniorch.v1 import plan_pb2 as _plan_pb2
from uniorch.v1 import progress_pb2 as _progress_pb2
from uniorch.v1 import tccl_pb2 as _tccl_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RegisterNodeRequest(_message.Message):
    __slots__ = ("node", "access", "attempts", "head_host", "problems")
    NODE_FIELD_NUMBER: _ClassVar[int]
    ACCESS_FIELD_NUMBER: _ClassVar[int]
    ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    HEAD_HOST_FIELD_NUMBER: _ClassVar[int]
    PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    node: _plan_pb2.Node
    access: _tccl_pb2.AgentAccess
    attempts: _containers.RepeatedCompositeFieldContainer[_tccl_pb2.CommunicatorRef]
    head_host: str
    problems: _containers.RepeatedCompositeFieldContainer[Problem]
    def __init__(self, node: _Optional[_Union[_plan_pb2.Node, _Mapping]] = ..., access: _Optional[_Union[_tccl_pb2.AgentAccess, _Mapping]] = ..., attempts: _Optional[_Iterable[_Union[_tccl_pb2.CommunicatorRef, _Mapping]]] = ..., head_host: _Optional[str] = ..., problems: _Optional[_Iterable[_Union[Problem, _Mapping]]] = ...) -> None: ...

class RegisterNodeResponse(_message.Message):
    __slots__ = ("head_host", "stale_attempts")
    HEAD_HOST_FIELD_NUMBER: _ClassVar[int]
    STALE_ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    head_host: str
    stale_attempts: _containers.RepeatedCompositeFieldContainer[_tccl_pb2.CommunicatorRef]
    def __init__(self, head_host: _Optional[str] = ..., stale_attempts: _Optional[_Iterable[_Union[_tccl_pb2.CommunicatorRef, _Mapping]]] = ...) -> None: ...

class Holder(_message.Message):
    __slots__ = ("device", "team", "job_id")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    TEAM_FIELD_NUMBER: _ClassVar[int]
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    device: str
    team: str
    job_id: str
    def __init__(self, device: _Optional[str] = ..., team: _Optional[str] = ..., job_id: _Optional[str] = ...) -> None: ...

class NodeStatus(_message.Message):
    __slots__ = ("name", "state", "reason", "address", "devices", "holders")
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        STATE_UNSPECIFIED: _ClassVar[NodeStatus.State]
        STATE_READY: _ClassVar[NodeStatus.State]
        STATE_DRAINING: _ClassVar[NodeStatus.State]
        STATE_DRAINED: _ClassVar[NodeStatus.State]
        STATE_DOWN: _ClassVar[NodeStatus.State]
    STATE_UNSPECIFIED: NodeStatus.State
    STATE_READY: NodeStatus.State
    STATE_DRAINING: NodeStatus.State
    STATE_DRAINED: NodeStatus.State
    STATE_DOWN: NodeStatus.State
    NAME_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    HOLDERS_FIELD_NUMBER: _ClassVar[int]
    name: str
    state: NodeStatus.State
    reason: str
    address: str
    devices: _containers.RepeatedCompositeFieldContainer[_plan_pb2.Device]
    holders: _containers.RepeatedCompositeFieldContainer[Holder]
    def __init__(self, name: _Optional[str] = ..., state: _Optional[_Union[NodeStatus.State, str]] = ..., reason: _Optional[str] = ..., address: _Optional[str] = ..., devices: _Optional[_Iterable[_Union[_plan_pb2.Device, _Mapping]]] = ..., holders: _Optional[_Iterable[_Union[Holder, _Mapping]]] = ...) -> None: ...

class ListNodesRequest(_message.Message):
    __slots__ = ("page_size", "page_token")
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    page_size: int
    page_token: str
    def __init__(self, page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListNodesResponse(_message.Message):
    __slots__ = ("nodes", "next_page_token")
    NODES_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedCompositeFieldContainer[NodeStatus]
    next_page_token: str
    def __init__(self, nodes: _Optional[_Iterable[_Union[NodeStatus, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class DrainNodeRequest(_message.Message):
    __slots__ = ("node", "action", "reason")
    class Action(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ACTION_UNSPECIFIED: _ClassVar[DrainNodeRequest.Action]
        ACTION_DRAIN: _ClassVar[DrainNodeRequest.Action]
        ACTION_EVICT: _ClassVar[DrainNodeRequest.Action]
        ACTION_RESUME: _ClassVar[DrainNodeRequest.Action]
        ACTION_REMOVE: _ClassVar[DrainNodeRequest.Action]
    ACTION_UNSPECIFIED: DrainNodeRequest.Action
    ACTION_DRAIN: DrainNodeRequest.Action
    ACTION_EVICT: DrainNodeRequest.Action
    ACTION_RESUME: DrainNodeRequest.Action
    ACTION_REMOVE: DrainNodeRequest.Action
    NODE_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    node: str
    action: DrainNodeRequest.Action
    reason: str
    def __init__(self, node: _Optional[str] = ..., action: _Optional[_Union[DrainNodeRequest.Action, str]] = ..., reason: _Optional[str] = ...) -> None: ...

class ReleaseDeviceRequest(_message.Message):
    __slots__ = ("device",)
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    device: str
    def __init__(self, device: _Optional[str] = ...) -> None: ...

class ListLinksRequest(_message.Message):
    __slots__ = ("page_size", "page_token")
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    page_size: int
    page_token: str
    def __init__(self, page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListLinksResponse(_message.Message):
    __slots__ = ("links", "next_page_token")
    LINKS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    links: _containers.RepeatedCompositeFieldContainer[_tccl_pb2.Link]
    next_page_token: str
    def __init__(self, links: _Optional[_Iterable[_Union[_tccl_pb2.Link, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class QuotaUse(_message.Message):
    __slots__ = ("team", "chip", "share", "limit", "used")
    TEAM_FIELD_NUMBER: _ClassVar[int]
    CHIP_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    USED_FIELD_NUMBER: _ClassVar[int]
    team: str
    chip: str
    share: int
    limit: int
    used: int
    def __init__(self, team: _Optional[str] = ..., chip: _Optional[str] = ..., share: _Optional[int] = ..., limit: _Optional[int] = ..., used: _Optional[int] = ...) -> None: ...

class ListQuotasRequest(_message.Message):
    __slots__ = ("page_size", "page_token")
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    page_size: int
    page_token: str
    def __init__(self, page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListQuotasResponse(_message.Message):
    __slots__ = ("quotas", "next_page_token", "policy")
    QUOTAS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    quotas: _containers.RepeatedCompositeFieldContainer[QuotaUse]
    next_page_token: str
    policy: str
    def __init__(self, quotas: _Optional[_Iterable[_Union[QuotaUse, _Mapping]]] = ..., next_page_token: _Optional[str] = ..., policy: _Optional[str] = ...) -> None: ...

class DescribedDevice(_message.Message):
    __slots__ = ("chip", "count", "memory_gb")
    CHIP_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    MEMORY_GB_FIELD_NUMBER: _ClassVar[int]
    chip: str
    count: int
    memory_gb: float
    def __init__(self, chip: _Optional[str] = ..., count: _Optional[int] = ..., memory_gb: _Optional[float] = ...) -> None: ...

class DescribedNode(_message.Message):
    __slots__ = ("name", "count", "devices", "network_gbps")
    NAME_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    NETWORK_GBPS_FIELD_NUMBER: _ClassVar[int]
    name: str
    count: int
    devices: _containers.RepeatedCompositeFieldContainer[DescribedDevice]
    network_gbps: float
    def __init__(self, name: _Optional[str] = ..., count: _Optional[int] = ..., devices: _Optional[_Iterable[_Union[DescribedDevice, _Mapping]]] = ..., network_gbps: _Optional[float] = ...) -> None: ...

class DescribedChip(_message.Message):
    __slots__ = ("id", "tflops", "memory_gb", "memory_gb_per_second", "link_gb_per_second", "link_peers", "efficiency", "precisions", "library", "attention", "fused_optimizer", "peer_to_peer", "fp32_tflops", "attention_efficiency", "network_gbps", "quantized_base")
    ID_FIELD_NUMBER: _ClassVar[int]
    TFLOPS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_GB_FIELD_NUMBER: _ClassVar[int]
    MEMORY_GB_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    LINK_GB_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    LINK_PEERS_FIELD_NUMBER: _ClassVar[int]
    EFFICIENCY_FIELD_NUMBER: _ClassVar[int]
    PRECISIONS_FIELD_NUMBER: _ClassVar[int]
    LIBRARY_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_FIELD_NUMBER: _ClassVar[int]
    FUSED_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    PEER_TO_PEER_FIELD_NUMBER: _ClassVar[int]
    FP32_TFLOPS_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_EFFICIENCY_FIELD_NUMBER: _ClassVar[int]
    NETWORK_GBPS_FIELD_NUMBER: _ClassVar[int]
    QUANTIZED_BASE_FIELD_NUMBER: _ClassVar[int]
    id: str
    tflops: float
    memory_gb: float
    memory_gb_per_second: float
    link_gb_per_second: float
    link_peers: int
    efficiency: float
    precisions: _containers.RepeatedScalarFieldContainer[_job_pb2.Precision]
    library: str
    attention: str
    fused_optimizer: bool
    peer_to_peer: bool
    fp32_tflops: float
    attention_efficiency: float
    network_gbps: float
    quantized_base: bool
    def __init__(self, id: _Optional[str] = ..., tflops: _Optional[float] = ..., memory_gb: _Optional[float] = ..., memory_gb_per_second: _Optional[float] = ..., link_gb_per_second: _Optional[float] = ..., link_peers: _Optional[int] = ..., efficiency: _Optional[float] = ..., precisions: _Optional[_Iterable[_Union[_job_pb2.Precision, str]]] = ..., library: _Optional[str] = ..., attention: _Optional[str] = ..., fused_optimizer: bool = ..., peer_to_peer: bool = ..., fp32_tflops: _Optional[float] = ..., attention_efficiency: _Optional[float] = ..., network_gbps: _Optional[float] = ..., quantized_base: bool = ...) -> None: ...

class PlanJobRequest(_message.Message):
    __slots__ = ("job", "described_nodes", "described_chips", "cluster_source")
    JOB_FIELD_NUMBER: _ClassVar[int]
    DESCRIBED_NODES_FIELD_NUMBER: _ClassVar[int]
    DESCRIBED_CHIPS_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_SOURCE_FIELD_NUMBER: _ClassVar[int]
    job: _job_pb2.JobSpec
    described_nodes: _containers.RepeatedCompositeFieldContainer[DescribedNode]
    described_chips: _containers.RepeatedCompositeFieldContainer[DescribedChip]
    cluster_source: str
    def __init__(self, job: _Optional[_Union[_job_pb2.JobSpec, _Mapping]] = ..., described_nodes: _Optional[_Iterable[_Union[DescribedNode, _Mapping]]] = ..., described_chips: _Optional[_Iterable[_Union[DescribedChip, _Mapping]]] = ..., cluster_source: _Optional[str] = ...) -> None: ...

class SubmitJobRequest(_message.Message):
    __slots__ = ("request_id", "job", "script", "output", "resume", "team")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    SCRIPT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    TEAM_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    job: _job_pb2.JobSpec
    script: _job_pb2.Script
    output: str
    resume: bool
    team: str
    def __init__(self, request_id: _Optional[str] = ..., job: _Optional[_Union[_job_pb2.JobSpec, _Mapping]] = ..., script: _Optional[_Union[_job_pb2.Script, _Mapping]] = ..., output: _Optional[str] = ..., resume: bool = ..., team: _Optional[str] = ...) -> None: ...

class Interruption(_message.Message):
    __slots__ = ("cause", "planned", "began_at", "step", "action", "seconds", "repeated_steps", "in_place")
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    PLANNED_FIELD_NUMBER: _ClassVar[int]
    BEGAN_AT_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    REPEATED_STEPS_FIELD_NUMBER: _ClassVar[int]
    IN_PLACE_FIELD_NUMBER: _ClassVar[int]
    cause: str
    planned: bool
    began_at: float
    step: int
    action: str
    seconds: float
    repeated_steps: int
    in_place: bool
    def __init__(self, cause: _Optional[str] = ..., planned: bool = ..., began_at: _Optional[float] = ..., step: _Optional[int] = ..., action: _Optional[str] = ..., seconds: _Optional[float] = ..., repeated_steps: _Optional[int] = ..., in_place: bool = ...) -> None: ...

class JobStatus(_message.Message):
    __slots__ = ("id", "name", "state", "output", "attempt", "step", "steps", "saved_step", "error", "bad_input", "plan", "workers", "team", "user", "priority", "reason", "devices", "command", "exit_status", "submitted_at", "started_at", "ended_at", "failures", "preemptions", "request_id", "max_devices", "chips", "interruptions", "lost_seconds", "goodput", "in_place", "standbys", "leavers", "queued_at")
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        STATE_UNSPECIFIED: _ClassVar[JobStatus.State]
        STATE_QUEUED: _ClassVar[JobStatus.State]
        STATE_STARTING: _ClassVar[JobStatus.State]
        STATE_RUNNING: _ClassVar[JobStatus.State]
        STATE_SUCCEEDED: _ClassVar[JobStatus.State]
        STATE_FAILED: _ClassVar[JobStatus.State]
        STATE_CANCELLED: _ClassVar[JobStatus.State]
    STATE_UNSPECIFIED: JobStatus.State
    STATE_QUEUED: JobStatus.State
    STATE_STARTING: JobStatus.State
    STATE_RUNNING: JobStatus.State
    STATE_SUCCEEDED: JobStatus.State
    STATE_FAILED: JobStatus.State
    STATE_CANCELLED: JobStatus.State
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    SAVED_STEP_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    BAD_INPUT_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    TEAM_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    EXIT_STATUS_FIELD_NUMBER: _ClassVar[int]
    SUBMITTED_AT_FIELD_NUMBER: _ClassVar[int]
    STARTED_AT_FIELD_NUMBER: _ClassVar[int]
    ENDED_AT_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    MAX_DEVICES_FIELD_NUMBER: _ClassVar[int]
    CHIPS_FIELD_NUMBER: _ClassVar[int]
    INTERRUPTIONS_FIELD_NUMBER: _ClassVar[int]
    LOST_SECONDS_FIELD_NUMBER: _ClassVar[int]
    GOODPUT_FIELD_NUMBER: _ClassVar[int]
    IN_PLACE_FIELD_NUMBER: _ClassVar[int]
    STANDBYS_FIELD_NUMBER: _ClassVar[int]
    LEAVERS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_AT_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    state: JobStatus.State
    output: str
    attempt: int
    step: int
    steps: int
    saved_step: int
    error: str
    bad_input: bool
    plan: _plan_pb2.Plan
    workers: _containers.RepeatedCompositeFieldContainer[_progress_pb2.Worker]
    team: str
    user: str
    priority: int
    reason: str
    devices: _containers.RepeatedScalarFieldContainer[str]
    command: _containers.RepeatedScalarFieldContainer[str]
    exit_status: int
    submitted_at: float
    started_at: float
    ended_at: float
    failures: _containers.RepeatedScalarFieldContainer[str]
    preemptions: int
    request_id: str
    max_devices: int
    chips: _containers.RepeatedScalarFieldContainer[str]
    interruptions: _containers.RepeatedCompositeFieldContainer[Interruption]
    lost_seconds: float
    goodput: float
    in_place: bool
    standbys: _containers.RepeatedScalarFieldContainer[str]
    leavers: _containers.RepeatedScalarFieldContainer[str]
    queued_at: float
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., state: _Optional[_Union[JobStatus.State, str]] = ..., output: _Optional[str] = ..., attempt: _Optional[int] = ..., step: _Optional[int] = ..., steps: _Optional[int] = ..., saved_step: _Optional[int] = ..., error: _Optional[str] = ..., bad_input: bool = ..., plan: _Optional[_Union[_plan_pb2.Plan, _Mapping]] = ..., workers: _Optional[_Iterable[_Union[_progress_pb2.Worker, _Mapping]]] = ..., team: _Optional[str] = ..., user: _Optional[str] = ..., priority: _Optional[int] = ..., reason: _Optional[str] = ..., devices: _Optional[_Iterable[str]] = ..., command: _Optional[_Iterable[str]] = ..., exit_status: _Optional[int] = ..., submitted_at: _Optional[float] = ..., started_at: _Optional[float] = ..., ended_at: _Optional[float] = ..., failures: _Optional[_Iterable[str]] = ..., preemptions: _Optional[int] = ..., request_id: _Optional[str] = ..., max_devices: _Optional[int] = ..., chips: _Optional[_Iterable[str]] = ..., interruptions: _Optional[_Iterable[_Union[Interruption, _Mapping]]] = ..., lost_seconds: _Optional[float] = ..., goodput: _Optional[float] = ..., in_place: bool = ..., standbys: _Optional[_Iterable[str]] = ..., leavers: _Optional[_Iterable[str]] = ..., queued_at: _Optional[float] = ...) -> None: ...

class GetJobRequest(_message.Message):
    __slots__ = ("job_id",)
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    job_id: str
    def __init__(self, job_id: _Optional[str] = ...) -> None: ...

class ListJobsRequest(_message.Message):
    __slots__ = ("page_size", "page_token", "unfinished_only", "newest_first")
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    UNFINISHED_ONLY_FIELD_NUMBER: _ClassVar[int]
    NEWEST_FIRST_FIELD_NUMBER: _ClassVar[int]
    page_size: int
    page_token: str
    unfinished_only: bool
    newest_first: bool
    def __init__(self, page_size: _Optional[int] = ..., page_token: _Optional[str] = ..., unfinished_only: bool = ..., newest_first: bool = ...) -> None: ...

class ListJobsResponse(_message.Message):
    __slots__ = ("jobs", "next_page_token")
    JOBS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    jobs: _containers.RepeatedCompositeFieldContainer[JobStatus]
    next_page_token: str
    def __init__(self, jobs: _Optional[_Iterable[_Union[JobStatus, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class SampleStepsRequest(_message.Message):
    __slots__ = ("job_id", "count", "with_newest_ranks")
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    WITH_NEWEST_RANKS_FIELD_NUMBER: _ClassVar[int]
    job_id: str
    count: int
    with_newest_ranks: bool
    def __init__(self, job_id: _Optional[str] = ..., count: _Optional[int] = ..., with_newest_ranks: bool = ...) -> None: ...

class SampleStepsResponse(_message.Message):
    __slots__ = ("steps", "evaluations")
    STEPS_FIELD_NUMBER: _ClassVar[int]
    EVALUATIONS_FIELD_NUMBER: _ClassVar[int]
    steps: _containers.RepeatedCompositeFieldContainer[_progress_pb2.StepReport]
    evaluations: _containers.RepeatedCompositeFieldContainer[_progress_pb2.StepReport]
    def __init__(self, steps: _Optional[_Iterable[_Union[_progress_pb2.StepReport, _Mapping]]] = ..., evaluations: _Optional[_Iterable[_Union[_progress_pb2.StepReport, _Mapping]]] = ...) -> None: ...

class WatchJobRequest(_message.Message):
    __slots__ = ("job_id", "after_sequence", "past_only", "newest_events")
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    AFTER_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    PAST_ONLY_FIELD_NUMBER: _ClassVar[int]
    NEWEST_EVENTS_FIELD_NUMBER: _ClassVar[int]
    job_id: str
    after_sequence: int
    past_only: bool
    newest_events: int
    def __init__(self, job_id: _Optional[str] = ..., after_sequence: _Optional[int] = ..., past_only: bool = ..., newest_events: _Optional[int] = ...) -> None: ...

class JobEvent(_message.Message):
    __slots__ = ("status", "step", "saved", "log", "inference")
    STATUS_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    SAVED_FIELD_NUMBER: _ClassVar[int]
    LOG_FIELD_NUMBER: _ClassVar[int]
    INFERENCE_FIELD_NUMBER: _ClassVar[int]
    status: JobStatus
    step: _progress_pb2.StepReport
    saved: _progress_pb2.Saved
    log: _progress_pb2.LogLine
    inference: _progress_pb2.InferenceReport
    def __init__(self, status: _Optional[_Union[JobStatus, _Mapping]] = ..., step: _Optional[_Union[_progress_pb2.StepReport, _Mapping]] = ..., saved: _Optional[_Union[_progress_pb2.Saved, _Mapping]] = ..., log: _Optional[_Union[_progress_pb2.LogLine, _Mapping]] = ..., inference: _Optional[_Union[_progress_pb2.InferenceReport, _Mapping]] = ...) -> None: ...

class WatchJobResponse(_message.Message):
    __slots__ = ("events", "last_sequence", "skipped")
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    LAST_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    events: _containers.RepeatedCompositeFieldContainer[JobEvent]
    last_sequence: int
    skipped: bool
    def __init__(self, events: _Optional[_Iterable[_Union[JobEvent, _Mapping]]] = ..., last_sequence: _Optional[int] = ..., skipped: bool = ...) -> None: ...

class CancelJobRequest(_message.Message):
    __slots__ = ("job_id", "force")
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    job_id: str
    force: bool
    def __init__(self, job_id: _Optional[str] = ..., force: bool = ...) -> None: ...

class Problem(_message.Message):
    __slots__ = ("kind", "text")
    KIND_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    kind: str
    text: str
    def __init__(self, kind: _Optional[str] = ..., text: _Optional[str] = ...) -> None: ...

class GetHealthRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class HeadHealth(_message.Message):
    __slots__ = ("problems", "free_bytes")
    PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    FREE_BYTES_FIELD_NUMBER: _ClassVar[int]
    problems: _containers.RepeatedCompositeFieldContainer[Problem]
    free_bytes: int
    def __init__(self, problems: _Optional[_Iterable[_Union[Problem, _Mapping]]] = ..., free_bytes: _Optional[int] = ...) -> None: ...

class GetUsageRequest(_message.Message):
    __slots__ = ("since", "until")
    SINCE_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    since: float
    until: float
    def __init__(self, since: _Optional[float] = ..., until: _Optional[float] = ...) -> None: ...

class Usage(_message.Message):
    __slots__ = ("team", "user", "chip", "device_hours", "waiting_hours", "fault_hours")
    TEAM_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    CHIP_FIELD_NUMBER: _ClassVar[int]
    DEVICE_HOURS_FIELD_NUMBER: _ClassVar[int]
    WAITING_HOURS_FIELD_NUMBER: _ClassVar[int]
    FAULT_HOURS_FIELD_NUMBER: _ClassVar[int]
    team: str
    user: str
    chip: str
    device_hours: float
    waiting_hours: float
    fault_hours: float
    def __init__(self, team: _Optional[str] = ..., user: _Optional[str] = ..., chip: _Optional[str] = ..., device_hours: _Optional[float] = ..., waiting_hours: _Optional[float] = ..., fault_hours: _Optional[float] = ...) -> None: ...

class GetUsageResponse(_message.Message):
    __slots__ = ("usage",)
    USAGE_FIELD_NUMBER: _ClassVar[int]
    usage: _containers.RepeatedCompositeFieldContainer[Usage]
    def __init__(self, usage: _Optional[_Iterable[_Union[Usage, _Mapping]]] = ...) -> None: ...

class PruneRequest(_message.Message):
    __slots__ = ("logs_seconds", "jobs_seconds", "uploads_seconds", "dry_run")
    LOGS_SECONDS_FIELD_NUMBER: _ClassVar[int]
    JOBS_SECONDS_FIELD_NUMBER: _ClassVar[int]
    UPLOADS_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    logs_seconds: float
    jobs_seconds: float
    uploads_seconds: float
    dry_run: bool
    def __init__(self, logs_seconds: _Optional[float] = ..., jobs_seconds: _Optional[float] = ..., uploads_seconds: _Optional[float] = ..., dry_run: bool = ...) -> None: ...

class Pruned(_message.Message):
    __slots__ = ("logs", "jobs", "uploads", "bytes")
    LOGS_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    UPLOADS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    logs: int
    jobs: int
    uploads: int
    bytes: int
    def __init__(self, logs: _Optional[int] = ..., jobs: _Optional[int] = ..., uploads: _Optional[int] = ..., bytes: _Optional[int] = ...) -> None: ...
