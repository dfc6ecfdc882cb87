from google.protobuf import struct_pb2 as _struct_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Precision(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PRECISION_UNSPECIFIED: _ClassVar[Precision]
    PRECISION_AUTO: _ClassVar[Precision]
    PRECISION_FP32: _ClassVar[Precision]
    PRECISION_BF16: _ClassVar[Precision]
    PRECISION_FP16: _ClassVar[Precision]

class Recompute(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    RECOMPUTE_UNSPECIFIED: _ClassVar[Recompute]
    RECOMPUTE_AUTO: _ClassVar[Recompute]
    RECOMPUTE_NONE: _ClassVar[Recompute]
    RECOMPUTE_FULL: _ClassVar[Recompute]

class Sharding(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SHARDING_UNSPECIFIED: _ClassVar[Sharding]
    SHARDING_AUTO: _ClassVar[Sharding]
    SHARDING_OPTIMIZER: _ClassVar[Sharding]
    SHARDING_FULL: _ClassVar[Sharding]

class Recovery(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    RECOVERY_UNSPECIFIED: _ClassVar[Recovery]
    RECOVERY_AUTO: _ClassVar[Recovery]
    RECOVERY_PEERS: _ClassVar[Recovery]
    RECOVERY_CHECKPOINT: _ClassVar[Recovery]
PRECISION_UNSPECIFIED: Precision
PRECISION_AUTO: Precision
PRECISION_FP32: Precision
PRECISION_BF16: Precision
PRECISION_FP16: Precision
RECOMPUTE_UNSPECIFIED: Recompute
RECOMPUTE_AUTO: Recompute
RECOMPUTE_NONE: Recompute
RECOMPUTE_FULL: Recompute
SHARDING_UNSPECIFIED: Sharding
SHARDING_AUTO: Sharding
SHARDING_OPTIMIZER: Sharding
SHARDING_FULL: Sharding
RECOVERY_UNSPECIFIED: Recovery
RECOVERY_AUTO: Recovery
RECOVERY_PEERS: Recovery
RECOVERY_CHECKPOINT: Recovery

class Optimizer(_message.Message):
    __slots__ = ("name", "lr", "weight_decay", "max_grad_norm", "schedule", "warmup_steps", "min_lr", "betas", "eps", "momentum")
    class Name(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        NAME_UNSPECIFIED: _ClassVar[Optimizer.Name]
        NAME_ADAMW: _ClassVar[Optimizer.Name]
        NAME_SGD: _ClassVar[Optimizer.Name]
    NAME_UNSPECIFIED: Optimizer.Name
    NAME_ADAMW: Optimizer.Name
    NAME_SGD: Optimizer.Name
    class Schedule(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        SCHEDULE_UNSPECIFIED: _ClassVar[Optimizer.Schedule]
        SCHEDULE_CONSTANT: _ClassVar[Optimizer.Schedule]
        SCHEDULE_LINEAR: _ClassVar[Optimizer.Schedule]
        SCHEDULE_COSINE: _ClassVar[Optimizer.Schedule]
    SCHEDULE_UNSPECIFIED: Optimizer.Schedule
    SCHEDULE_CONSTANT: Optimizer.Schedule
    SCHEDULE_LINEAR: Optimizer.Schedule
    SCHEDULE_COSINE: Optimizer.Schedule
    NAME_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    MAX_GRAD_NORM_FIELD_NUMBER: _ClassVar[int]
    SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    WARMUP_STEPS_FIELD_NUMBER: _ClassVar[int]
    MIN_LR_FIELD_NUMBER: _ClassVar[int]
    BETAS_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    name: Optimizer.Name
    lr: float
    weight_decay: float
    max_grad_norm: float
    schedule: Optimizer.Schedule
    warmup_steps: int
    min_lr: float
    betas: _containers.RepeatedScalarFieldContainer[float]
    eps: float
    momentum: float
    def __init__(self, name: _Optional[_Union[Optimizer.Name, str]] = ..., lr: _Optional[float] = ..., weight_decay: _Optional[float] = ..., max_grad_norm: _Optional[float] = ..., schedule: _Optional[_Union[Optimizer.Schedule, str]] = ..., warmup_steps: _Optional[int] = ..., min_lr: _Optional[float] = ..., betas: _Optional[_Iterable[float]] = ..., eps: _Optional[float] = ..., momentum: _Optional[float] = ...) -> None: ...

class Lora(_message.Message):
    __slots__ = ("rank", "alpha", "dropout", "targets", "base_bits")
    RANK_FIELD_NUMBER: _ClassVar[int]
    ALPHA_FIELD_NUMBER: _ClassVar[int]
    DROPOUT_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    BASE_BITS_FIELD_NUMBER: _ClassVar[int]
    rank: int
    alpha: float
    dropout: float
    targets: _containers.RepeatedScalarFieldContainer[str]
    base_bits: int
    def __init__(self, rank: _Optional[int] = ..., alpha: _Optional[float] = ..., dropout: _Optional[float] = ..., targets: _Optional[_Iterable[str]] = ..., base_bits: _Optional[int] = ...) -> None: ...

class StageLayout(_message.Message):
    __slots__ = ("layers", "devices", "precision")
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    layers: int
    devices: _containers.RepeatedScalarFieldContainer[str]
    precision: Precision
    def __init__(self, layers: _Optional[int] = ..., devices: _Optional[_Iterable[str]] = ..., precision: _Optional[_Union[Precision, str]] = ...) -> None: ...

class ReplicaLayout(_message.Message):
    __slots__ = ("samples", "stages", "microbatch_size", "interleave")
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    MICROBATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    INTERLEAVE_FIELD_NUMBER: _ClassVar[int]
    samples: int
    stages: _containers.RepeatedCompositeFieldContainer[StageLayout]
    microbatch_size: int
    interleave: int
    def __init__(self, samples: _Optional[int] = ..., stages: _Optional[_Iterable[_Union[StageLayout, _Mapping]]] = ..., microbatch_size: _Optional[int] = ..., interleave: _Optional[int] = ...) -> None: ...

class EvenLayout(_message.Message):
    __slots__ = ("dp", "pp", "tp", "microbatch_size", "interleave")
    DP_FIELD_NUMBER: _ClassVar[int]
    PP_FIELD_NUMBER: _ClassVar[int]
    TP_FIELD_NUMBER: _ClassVar[int]
    MICROBATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    INTERLEAVE_FIELD_NUMBER: _ClassVar[int]
    dp: int
    pp: int
    tp: int
    microbatch_size: int
    interleave: int
    def __init__(self, dp: _Optional[int] = ..., pp: _Optional[int] = ..., tp: _Optional[int] = ..., microbatch_size: _Optional[int] = ..., interleave: _Optional[int] = ...) -> None: ...

class Scheduling(_message.Message):
    __slots__ = ("devices", "min_devices", "chips", "mixed", "priority", "weight", "time_budget", "retries", "preemptible", "fork")
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    MIN_DEVICES_FIELD_NUMBER: _ClassVar[int]
    CHIPS_FIELD_NUMBER: _ClassVar[int]
    MIXED_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    TIME_BUDGET_FIELD_NUMBER: _ClassVar[int]
    RETRIES_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIBLE_FIELD_NUMBER: _ClassVar[int]
    FORK_FIELD_NUMBER: _ClassVar[int]
    devices: int
    min_devices: int
    chips: _containers.RepeatedScalarFieldContainer[str]
    mixed: bool
    priority: int
    weight: float
    time_budget: str
    retries: int
    preemptible: bool
    fork: bool
    def __init__(self, devices: _Optional[int] = ..., min_devices: _Optional[int] = ..., chips: _Optional[_Iterable[str]] = ..., mixed: bool = ..., priority: _Optional[int] = ..., weight: _Optional[float] = ..., time_budget: _Optional[str] = ..., retries: _Optional[int] = ..., preemptible: bool = ..., fork: bool = ...) -> None: ...

class Script(_message.Message):
    __slots__ = ("name", "command", "environment", "upload", "scheduling")
    NAME_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    UPLOAD_FIELD_NUMBER: _ClassVar[int]
    SCHEDULING_FIELD_NUMBER: _ClassVar[int]
    name: str
    command: _containers.RepeatedScalarFieldContainer[str]
    environment: _containers.RepeatedScalarFieldContainer[str]
    upload: str
    scheduling: Scheduling
    def __init__(self, name: _Optional[str] = ..., command: _Optional[_Iterable[str]] = ..., environment: _Optional[_Iterable[str]] = ..., upload: _Optional[str] = ..., scheduling: _Optional[_Union[Scheduling, _Mapping]] = ...) -> None: ...

class UploadChunk(_message.Message):
    __slots__ = ("id", "total_bytes", "offset_bytes", "data", "team")
    ID_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    OFFSET_BYTES_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    TEAM_FIELD_NUMBER: _ClassVar[int]
    id: str
    total_bytes: int
    offset_bytes: int
    data: bytes
    team: str
    def __init__(self, id: _Optional[str] = ..., total_bytes: _Optional[int] = ..., offset_bytes: _Optional[int] = ..., data: _Optional[bytes] = ..., team: _Optional[str] = ...) -> None: ...

class UploadProgress(_message.Message):
    __slots__ = ("received_bytes",)
    RECEIVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    received_bytes: int
    def __init__(self, received_bytes: _Optional[int] = ...) -> None: ...

class Lengths(_message.Message):
    __slots__ = ("samples", "mean_tokens", "mean_squared_tokens", "mean_targets", "most_tokens")
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    MEAN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MEAN_SQUARED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MEAN_TARGETS_FIELD_NUMBER: _ClassVar[int]
    MOST_TOKENS_FIELD_NUMBER: _ClassVar[int]
    samples: int
    mean_tokens: float
    mean_squared_tokens: float
    mean_targets: float
    most_tokens: int
    def __init__(self, samples: _Optional[int] = ..., mean_tokens: _Optional[float] = ..., mean_squared_tokens: _Optional[float] = ..., mean_targets: _Optional[float] = ..., most_tokens: _Optional[int] = ...) -> None: ...

class DataSource(_message.Message):
    __slots__ = ("path", "split", "subset", "revision", "columns", "weight")
    class Column(_message.Message):
        __slots__ = ("name", "named")
        NAME_FIELD_NUMBER: _ClassVar[int]
        NAMED_FIELD_NUMBER: _ClassVar[int]
        name: str
        named: str
        def __init__(self, name: _Optional[str] = ..., named: _Optional[str] = ...) -> None: ...
    PATH_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    SUBSET_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    path: str
    split: str
    subset: str
    revision: str
    columns: _containers.RepeatedCompositeFieldContainer[DataSource.Column]
    weight: float
    def __init__(self, path: _Optional[str] = ..., split: _Optional[str] = ..., subset: _Optional[str] = ..., revision: _Optional[str] = ..., columns: _Optional[_Iterable[_Union[DataSource.Column, _Mapping]]] = ..., weight: _Optional[float] = ...) -> None: ...

class Wandb(_message.Message):
    __slots__ = ("project", "entity", "group", "tags", "mode")
    PROJECT_FIELD_NUMBER: _ClassVar[int]
    ENTITY_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    project: str
    entity: str
    group: str
    tags: _containers.RepeatedScalarFieldContainer[str]
    mode: str
    def __init__(self, project: _Optional[str] = ..., entity: _Optional[str] = ..., group: _Optional[str] = ..., tags: _Optional[_Iterable[str]] = ..., mode: _Optional[str] = ...) -> None: ...

class Mlflow(_message.Message):
    __slots__ = ("experiment", "tracking_uri")
    EXPERIMENT_FIELD_NUMBER: _ClassVar[int]
    TRACKING_URI_FIELD_NUMBER: _ClassVar[int]
    experiment: str
    tracking_uri: str
    def __init__(self, experiment: _Optional[str] = ..., tracking_uri: _Optional[str] = ...) -> None: ...

class Inference(_message.Message):
    __slots__ = ("task", "run", "step", "prompt", "chat", "max_new_tokens", "temperature", "top_k", "top_p", "batch_size", "global_batch_size")
    class Task(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        TASK_UNSPECIFIED: _ClassVar[Inference.Task]
        TASK_GENERATE: _ClassVar[Inference.Task]
        TASK_EVAL: _ClassVar[Inference.Task]
    TASK_UNSPECIFIED: Inference.Task
    TASK_GENERATE: Inference.Task
    TASK_EVAL: Inference.Task
    TASK_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    CHAT_FIELD_NUMBER: _ClassVar[int]
    MAX_NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    GLOBAL_BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    task: Inference.Task
    run: str
    step: int
    prompt: str
    chat: bool
    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    batch_size: int
    global_batch_size: int
    def __init__(self, task: _Optional[_Union[Inference.Task, str]] = ..., run: _Optional[str] = ..., step: _Optional[int] = ..., prompt: _Optional[str] = ..., chat: bool = ..., max_new_tokens: _Optional[int] = ..., temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., batch_size: _Optional[int] = ..., global_batch_size: _Optional[int] = ...) -> None: ...

class JobSpec(_message.Message):
    __slots__ = ("source", "name", "model", "tokenizer", "factory", "factory_args", "data", "eval_data", "eval_every", "sequence_length", "global_batch_size", "microbatch_size", "steps", "seed", "shuffle", "precision", "recompute", "checkpoint_every", "keep_checkpoints", "tensorboard", "optimizer", "lora", "replica_layout", "even_layout", "layer_times", "scheduling", "lengths", "data_sources", "eval_data_sources", "epochs", "eval_fraction", "chat_template", "compile", "trace_steps", "sharding", "outline", "recovery", "checkpoint_minutes", "hang_seconds", "files", "wandb", "mlflow", "inference")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    FACTORY_FIELD_NUMBER: _ClassVar[int]
    FACTORY_ARGS_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    EVAL_DATA_FIELD_NUMBER: _ClassVar[int]
    EVAL_EVERY_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_LENGTH_FIELD_NUMBER: _ClassVar[int]
    GLOBAL_BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    MICROBATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTE_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_EVERY_FIELD_NUMBER: _ClassVar[int]
    KEEP_CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    TENSORBOARD_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    LORA_FIELD_NUMBER: _ClassVar[int]
    REPLICA_LAYOUT_FIELD_NUMBER: _ClassVar[int]
    EVEN_LAYOUT_FIELD_NUMBER: _ClassVar[int]
    LAYER_TIMES_FIELD_NUMBER: _ClassVar[int]
    SCHEDULING_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    DATA_SOURCES_FIELD_NUMBER: _ClassVar[int]
    EVAL_DATA_SOURCES_FIELD_NUMBER: _ClassVar[int]
    EPOCHS_FIELD_NUMBER: _ClassVar[int]
    EVAL_FRACTION_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    COMPILE_FIELD_NUMBER: _ClassVar[int]
    TRACE_STEPS_FIELD_NUMBER: _ClassVar[int]
    SHARDING_FIELD_NUMBER: _ClassVar[int]
    OUTLINE_FIELD_NUMBER: _ClassVar[int]
    RECOVERY_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_MINUTES_FIELD_NUMBER: _ClassVar[int]
    HANG_SECONDS_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    WANDB_FIELD_NUMBER: _ClassVar[int]
    MLFLOW_FIELD_NUMBER: _ClassVar[int]
    INFERENCE_FIELD_NUMBER: _ClassVar[int]
    source: str
    name: str
    model: str
    tokenizer: str
    factory: str
    factory_args: _struct_pb2.Struct
    data: str
    eval_data: str
    eval_every: int
    sequence_length: int
    global_batch_size: int
    microbatch_size: int
    steps: int
    seed: int
    shuffle: bool
    precision: Precision
    recompute: Recompute
    checkpoint_every: int
    keep_checkpoints: int
    tensorboard: bool
    optimizer: Optimizer
    lora: Lora
    replica_layout: _containers.RepeatedCompositeFieldContainer[ReplicaLayout]
    even_layout: EvenLayout
    layer_times: str
    scheduling: Scheduling
    lengths: Lengths
    data_sources: _containers.RepeatedCompositeFieldContainer[DataSource]
    eval_data_sources: _containers.RepeatedCompositeFieldContainer[DataSource]
    epochs: float
    eval_fraction: float
    chat_template: str
    compile: bool
    trace_steps: int
    sharding: Sharding
    outline: str
    recovery: Recovery
    checkpoint_minutes: float
    hang_seconds: float
    files: str
    wandb: Wandb
    mlflow: Mlflow
    inference: Inference
    def __init__(self, source: _Optional[str] = ..., name: _Optional[str] = ..., model: _Optional[str] = ..., tokenizer: _Optional[str] = ..., factory: _Optional[str] = ..., factory_args: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., data: _Optional[str] = ..., eval_data: _Optional[str] = ..., eval_every: _Optional[int] = ..., sequence_length: _Optional[int] = ..., global_batch_size: _Optional[int] = ..., microbatch_size: _Optional[int] = ..., steps: _Optional[int] = ..., seed: _Optional[int] = ..., shuffle: bool = ..., precision: _Optional[_Union[Precision, str]] = ..., recompute: _Optional[_Union[Recompute, str]] = ..., checkpoint_every: _Optional[int] = ..., keep_checkpoints: _Optional[int] = ..., tensorboard: bool = ..., optimizer: _Optional[_Union[Optimizer, _Mapping]] = ..., lora: _Optional[_Union[Lora, _Mapping]] = ..., replica_layout: _Optional[_Iterable[_Union[ReplicaLayout, _Mapping]]] = ..., even_layout: _Optional[_Union[EvenLayout, _Mapping]] = ..., layer_times: _Optional[str] = ..., scheduling: _Optional[_Union[Scheduling, _Mapping]] = ..., lengths: _Optional[_Union[Lengths, _Mapping]] = ..., data_sources: _Optional[_Iterable[_Union[DataSource, _Mapping]]] = ..., eval_data_sources: _Optional[_Iterable[_Union[DataSource, _Mapping]]] = ..., epochs: _Optional[float] = ..., eval_fraction: _Optional[float] = ..., chat_template: _Optional[str] = ..., compile: bool = ..., trace_steps: _Optional[int] = ..., sharding: _Optional[_Union[Sharding, str]] = ..., outline: _Optional[str] = ..., recovery: _Optional[_Union[Recovery, str]] = ..., checkpoint_minutes: _Optional[float] = ..., hang_seconds: _Optional[float] = ..., files: _Optional[str] = ..., wandb: _Optional[_Union[Wandb, _Mapping]] = ..., mlflow: _Optional[_Union[Mlflow, _Mapping]] = ..., inference: _Optional[_Union[Inference, _Mapping]] = ...) -> None: ...
