from uniorch.v1 import job_pb2 as _job_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Source(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SOURCE_UNSPECIFIED: _ClassVar[Source]
    SOURCE_ASSUMED: _ClassVar[Source]
    SOURCE_DATASHEET: _ClassVar[Source]
    SOURCE_MEASURED: _ClassVar[Source]
    SOURCE_LEARNT: _ClassVar[Source]
    SOURCE_PROFILED: _ClassVar[Source]
SOURCE_UNSPECIFIED: Source
SOURCE_ASSUMED: Source
SOURCE_DATASHEET: Source
SOURCE_MEASURED: Source
SOURCE_LEARNT: Source
SOURCE_PROFILED: Source

class Kernels(_message.Message):
    __slots__ = ("fused_attention", "grouped_attention", "varlen_attention", "window_attention", "fused_optimizer", "quantized_base")
    FUSED_ATTENTION_FIELD_NUMBER: _ClassVar[int]
    GROUPED_ATTENTION_FIELD_NUMBER: _ClassVar[int]
    VARLEN_ATTENTION_FIELD_NUMBER: _ClassVar[int]
    WINDOW_ATTENTION_FIELD_NUMBER: _ClassVar[int]
    FUSED_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    QUANTIZED_BASE_FIELD_NUMBER: _ClassVar[int]
    fused_attention: _containers.RepeatedScalarFieldContainer[_job_pb2.Precision]
    grouped_attention: _containers.RepeatedScalarFieldContainer[_job_pb2.Precision]
    varlen_attention: _containers.RepeatedScalarFieldContainer[_job_pb2.Precision]
    window_attention: _containers.RepeatedScalarFieldContainer[_job_pb2.Precision]
    fused_optimizer: bool
    quantized_base: bool
    def __init__(self, fused_attention: _Optional[_Iterable[_Union[_job_pb2.Precision, str]]] = ..., grouped_attention: _Optional[_Iterable[_Union[_job_pb2.Precision, str]]] = ..., varlen_attention: _Optional[_Iterable[_Union[_job_pb2.Precision, str]]] = ..., window_attention: _Optional[_Iterable[_Union[_job_pb2.Precision, str]]] = ..., fused_optimizer: bool = ..., quantized_base: bool = ...) -> None: ...

class Profile(_message.Message):
    __slots__ = ("flops_per_second", "memory_bytes_per_second", "source", "kernel_seconds", "bf16_flops_per_second", "kernels", "fp32_share", "attention_share")
    FLOPS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    KERNEL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BF16_FLOPS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    FP32_SHARE_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_SHARE_FIELD_NUMBER: _ClassVar[int]
    flops_per_second: float
    memory_bytes_per_second: float
    source: Source
    kernel_seconds: float
    bf16_flops_per_second: float
    kernels: Kernels
    fp32_share: float
    attention_share: float
    def __init__(self, flops_per_second: _Optional[float] = ..., memory_bytes_per_second: _Optional[float] = ..., source: _Optional[_Union[Source, str]] = ..., kernel_seconds: _Optional[float] = ..., bf16_flops_per_second: _Optional[float] = ..., kernels: _Optional[_Union[Kernels, _Mapping]] = ..., fp32_share: _Optional[float] = ..., attention_share: _Optional[float] = ...) -> None: ...

class Device(_message.Message):
    __slots__ = ("id", "chip", "backend", "handle", "description", "memory_bytes", "memory_pool", "native_precisions", "library", "library_version", "emulated", "profile", "link_bytes_per_second", "link_peers", "problem", "load", "used_memory_bytes", "pool_bytes", "through_host")
    ID_FIELD_NUMBER: _ClassVar[int]
    CHIP_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_POOL_FIELD_NUMBER: _ClassVar[int]
    NATIVE_PRECISIONS_FIELD_NUMBER: _ClassVar[int]
    LIBRARY_FIELD_NUMBER: _ClassVar[int]
    LIBRARY_VERSION_FIELD_NUMBER: _ClassVar[int]
    EMULATED_FIELD_NUMBER: _ClassVar[int]
    PROFILE_FIELD_NUMBER: _ClassVar[int]
    LINK_BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    LINK_PEERS_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    USED_MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    POOL_BYTES_FIELD_NUMBER: _ClassVar[int]
    THROUGH_HOST_FIELD_NUMBER: _ClassVar[int]
    id: str
    chip: str
    backend: str
    handle: str
    description: str
    memory_bytes: int
    memory_pool: str
    native_precisions: _containers.RepeatedScalarFieldContainer[_job_pb2.Precision]
    library: str
    library_version: str
    emulated: bool
    profile: Profile
    link_bytes_per_second: float
    link_peers: int
    problem: str
    load: float
    used_memory_bytes: int
    pool_bytes: int
    through_host: bool
    def __init__(self, id: _Optional[str] = ..., chip: _Optional[str] = ..., backend: _Optional[str] = ..., handle: _Optional[str] = ..., description: _Optional[str] = ..., memory_bytes: _Optional[int] = ..., memory_pool: _Optional[str] = ..., native_precisions: _Optional[_Iterable[_Union[_job_pb2.Precision, str]]] = ..., library: _Optional[str] = ..., library_version: _Optional[str] = ..., emulated: bool = ..., profile: _Optional[_Union[Profile, _Mapping]] = ..., link_bytes_per_second: _Optional[float] = ..., link_peers: _Optional[int] = ..., problem: _Optional[str] = ..., load: _Optional[float] = ..., used_memory_bytes: _Optional[int] = ..., pool_bytes: _Optional[int] = ..., through_host: bool = ...) -> None: ...

class Node(_message.Message):
    __slots__ = ("name", "devices", "network_gbps", "address", "data_address", "usual_network_gbps")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    NETWORK_GBPS_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    DATA_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    USUAL_NETWORK_GBPS_FIELD_NUMBER: _ClassVar[int]
    name: str
    devices: _containers.RepeatedCompositeFieldContainer[Device]
    network_gbps: float
    address: str
    data_address: str
    usual_network_gbps: float
    def __init__(self, name: _Optional[str] = ..., devices: _Optional[_Iterable[_Union[Device, _Mapping]]] = ..., network_gbps: _Optional[float] = ..., address: _Optional[str] = ..., data_address: _Optional[str] = ..., usual_network_gbps: _Optional[float] = ...) -> None: ...

class Stage(_message.Message):
    __slots__ = ("layers", "devices", "memory_bytes", "precision", "recompute", "optimizer_share", "forward_seconds", "backward_seconds", "transfer_seconds", "source")
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTE_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_SHARE_FIELD_NUMBER: _ClassVar[int]
    FORWARD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BACKWARD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    layers: int
    devices: _containers.RepeatedScalarFieldContainer[str]
    memory_bytes: int
    precision: _job_pb2.Precision
    recompute: bool
    optimizer_share: float
    forward_seconds: float
    backward_seconds: float
    transfer_seconds: float
    source: Source
    def __init__(self, layers: _Optional[int] = ..., devices: _Optional[_Iterable[str]] = ..., memory_bytes: _Optional[int] = ..., precision: _Optional[_Union[_job_pb2.Precision, str]] = ..., recompute: bool = ..., optimizer_share: _Optional[float] = ..., forward_seconds: _Optional[float] = ..., backward_seconds: _Optional[float] = ..., transfer_seconds: _Optional[float] = ..., source: _Optional[_Union[Source, str]] = ...) -> None: ...

class ForwardOnly(_message.Message):
    __slots__ = ("in_flight", "cache_tokens", "pass_seconds", "read_token_seconds", "new_token_seconds")
    IN_FLIGHT_FIELD_NUMBER: _ClassVar[int]
    CACHE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PASS_SECONDS_FIELD_NUMBER: _ClassVar[int]
    READ_TOKEN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    NEW_TOKEN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    in_flight: int
    cache_tokens: int
    pass_seconds: float
    read_token_seconds: float
    new_token_seconds: float
    def __init__(self, in_flight: _Optional[int] = ..., cache_tokens: _Optional[int] = ..., pass_seconds: _Optional[float] = ..., read_token_seconds: _Optional[float] = ..., new_token_seconds: _Optional[float] = ...) -> None: ...

class Replica(_message.Message):
    __slots__ = ("samples", "stages", "microbatch_size", "interleave", "microbatch_tokens", "forward_only")
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    MICROBATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    INTERLEAVE_FIELD_NUMBER: _ClassVar[int]
    MICROBATCH_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FORWARD_ONLY_FIELD_NUMBER: _ClassVar[int]
    samples: int
    stages: _containers.RepeatedCompositeFieldContainer[Stage]
    microbatch_size: int
    interleave: int
    microbatch_tokens: int
    forward_only: ForwardOnly
    def __init__(self, samples: _Optional[int] = ..., stages: _Optional[_Iterable[_Union[Stage, _Mapping]]] = ..., microbatch_size: _Optional[int] = ..., interleave: _Optional[int] = ..., microbatch_tokens: _Optional[int] = ..., forward_only: _Optional[_Union[ForwardOnly, _Mapping]] = ...) -> None: ...

class LeftOut(_message.Message):
    __slots__ = ("device", "reason")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    device: str
    reason: str
    def __init__(self, device: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

class StepBreakdown(_message.Message):
    __slots__ = ("compute_seconds", "tensor_parallel_seconds", "transfer_seconds", "bubble_seconds", "gradient_seconds", "update_seconds", "straggler_seconds", "mirror_seconds")
    COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TENSOR_PARALLEL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BUBBLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    UPDATE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STRAGGLER_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MIRROR_SECONDS_FIELD_NUMBER: _ClassVar[int]
    compute_seconds: float
    tensor_parallel_seconds: float
    transfer_seconds: float
    bubble_seconds: float
    gradient_seconds: float
    update_seconds: float
    straggler_seconds: float
    mirror_seconds: float
    def __init__(self, compute_seconds: _Optional[float] = ..., tensor_parallel_seconds: _Optional[float] = ..., transfer_seconds: _Optional[float] = ..., bubble_seconds: _Optional[float] = ..., gradient_seconds: _Optional[float] = ..., update_seconds: _Optional[float] = ..., straggler_seconds: _Optional[float] = ..., mirror_seconds: _Optional[float] = ...) -> None: ...

class Alternative(_message.Message):
    __slots__ = ("name", "step_seconds")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    step_seconds: float
    def __init__(self, name: _Optional[str] = ..., step_seconds: _Optional[float] = ...) -> None: ...

class Affinity(_message.Message):
    __slots__ = ("chip", "embedding", "layer", "head")
    CHIP_FIELD_NUMBER: _ClassVar[int]
    EMBEDDING_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    HEAD_FIELD_NUMBER: _ClassVar[int]
    chip: str
    embedding: float
    layer: float
    head: float
    def __init__(self, chip: _Optional[str] = ..., embedding: _Optional[float] = ..., layer: _Optional[float] = ..., head: _Optional[float] = ...) -> None: ...

class SampleCost(_message.Message):
    __slots__ = ("per_token", "per_squared_token", "per_target")
    PER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    PER_SQUARED_TOKEN_FIELD_NUMBER: _ClassVar[int]
    PER_TARGET_FIELD_NUMBER: _ClassVar[int]
    per_token: float
    per_squared_token: float
    per_target: float
    def __init__(self, per_token: _Optional[float] = ..., per_squared_token: _Optional[float] = ..., per_target: _Optional[float] = ...) -> None: ...

class ModelSize(_message.Message):
    __slots__ = ("parameters", "active_parameters", "trained_parameters", "estimate", "base_bits")
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    ACTIVE_PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    TRAINED_PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    ESTIMATE_FIELD_NUMBER: _ClassVar[int]
    BASE_BITS_FIELD_NUMBER: _ClassVar[int]
    parameters: int
    active_parameters: int
    trained_parameters: int
    estimate: str
    base_bits: int
    def __init__(self, parameters: _Optional[int] = ..., active_parameters: _Optional[int] = ..., trained_parameters: _Optional[int] = ..., estimate: _Optional[str] = ..., base_bits: _Optional[int] = ...) -> None: ...

class Doubt(_message.Message):
    __slots__ = ("cause", "remedy")
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    REMEDY_FIELD_NUMBER: _ClassVar[int]
    cause: str
    remedy: str
    def __init__(self, cause: _Optional[str] = ..., remedy: _Optional[str] = ...) -> None: ...

class Uncertainty(_message.Message):
    __slots__ = ("low_seconds", "high_seconds", "doubts")
    LOW_SECONDS_FIELD_NUMBER: _ClassVar[int]
    HIGH_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DOUBTS_FIELD_NUMBER: _ClassVar[int]
    low_seconds: float
    high_seconds: float
    doubts: _containers.RepeatedCompositeFieldContainer[Doubt]
    def __init__(self, low_seconds: _Optional[float] = ..., high_seconds: _Optional[float] = ..., doubts: _Optional[_Iterable[_Union[Doubt, _Mapping]]] = ...) -> None: ...

class RecoveryChoice(_message.Message):
    __slots__ = ("reason", "memory_bytes", "traffic_bytes", "checkpoint_step_seconds")
    REASON_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    TRAFFIC_BYTES_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    reason: str
    memory_bytes: int
    traffic_bytes: int
    checkpoint_step_seconds: float
    def __init__(self, reason: _Optional[str] = ..., memory_bytes: _Optional[int] = ..., traffic_bytes: _Optional[int] = ..., checkpoint_step_seconds: _Optional[float] = ...) -> None: ...

class Plan(_message.Message):
    __slots__ = ("replicas", "devices", "step_seconds", "tokens_per_second", "adaptive", "left_out", "breakdown", "best_single_type", "even_split", "affinities", "network_source", "sample_cost", "in_bf16", "sharding", "model", "uncertainty", "recovery", "mirrors", "recovery_choice")
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    ADAPTIVE_FIELD_NUMBER: _ClassVar[int]
    LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    BREAKDOWN_FIELD_NUMBER: _ClassVar[int]
    BEST_SINGLE_TYPE_FIELD_NUMBER: _ClassVar[int]
    EVEN_SPLIT_FIELD_NUMBER: _ClassVar[int]
    AFFINITIES_FIELD_NUMBER: _ClassVar[int]
    NETWORK_SOURCE_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_COST_FIELD_NUMBER: _ClassVar[int]
    IN_BF16_FIELD_NUMBER: _ClassVar[int]
    SHARDING_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    UNCERTAINTY_FIELD_NUMBER: _ClassVar[int]
    RECOVERY_FIELD_NUMBER: _ClassVar[int]
    MIRRORS_FIELD_NUMBER: _ClassVar[int]
    RECOVERY_CHOICE_FIELD_NUMBER: _ClassVar[int]
    replicas: _containers.RepeatedCompositeFieldContainer[Replica]
    devices: _containers.RepeatedCompositeFieldContainer[Device]
    step_seconds: float
    tokens_per_second: float
    adaptive: bool
    left_out: _containers.RepeatedCompositeFieldContainer[LeftOut]
    breakdown: StepBreakdown
    best_single_type: Alternative
    even_split: Alternative
    affinities: _containers.RepeatedCompositeFieldContainer[Affinity]
    network_source: Source
    sample_cost: SampleCost
    in_bf16: Alternative
    sharding: _job_pb2.Sharding
    model: ModelSize
    uncertainty: Uncertainty
    recovery: _job_pb2.Recovery
    mirrors: _containers.RepeatedScalarFieldContainer[int]
    recovery_choice: RecoveryChoice
    def __init__(self, replicas: _Optional[_Iterable[_Union[Replica, _Mapping]]] = ..., devices: _Optional[_Iterable[_Union[Device, _Mapping]]] = ..., step_seconds: _Optional[float] = ..., tokens_per_second: _Optional[float] = ..., adaptive: bool = ..., left_out: _Optional[_Iterable[_Union[LeftOut, _Mapping]]] = ..., breakdown: _Optional[_Union[StepBreakdown, _Mapping]] = ..., best_single_type: _Optional[_Union[Alternative, _Mapping]] = ..., even_split: _Optional[_Union[Alternative, _Mapping]] = ..., affinities: _Optional[_Iterable[_Union[Affinity, _Mapping]]] = ..., network_source: _Optional[_Union[Source, str]] = ..., sample_cost: _Optional[_Union[SampleCost, _Mapping]] = ..., in_bf16: _Optional[_Union[Alternative, _Mapping]] = ..., sharding: _Optional[_Union[_job_pb2.Sharding, str]] = ..., model: _Optional[_Union[ModelSize, _Mapping]] = ..., uncertainty: _Optional[_Union[Uncertainty, _Mapping]] = ..., recovery: _Optional[_Union[_job_pb2.Recovery, str]] = ..., mirrors: _Optional[_Iterable[int]] = ..., recovery_choice: _Optional[_Union[RecoveryChoice, _Mapping]] = ...) -> None: ...
