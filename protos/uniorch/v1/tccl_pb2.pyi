from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class AgentAccess(_message.Message):
    __slots__ = ("address", "token", "certificate")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    address: str
    token: str
    certificate: bytes
    def __init__(self, address: _Optional[str] = ..., token: _Optional[str] = ..., certificate: _Optional[bytes] = ...) -> None: ...

class Host(_message.Message):
    __slots__ = ("name", "agent")
    NAME_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    name: str
    agent: AgentAccess
    def __init__(self, name: _Optional[str] = ..., agent: _Optional[_Union[AgentAccess, _Mapping]] = ...) -> None: ...

class Link(_message.Message):
    __slots__ = ("host_a", "host_b", "latency_seconds", "bytes_per_second")
    HOST_A_FIELD_NUMBER: _ClassVar[int]
    HOST_B_FIELD_NUMBER: _ClassVar[int]
    LATENCY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    host_a: str
    host_b: str
    latency_seconds: float
    bytes_per_second: float
    def __init__(self, host_a: _Optional[str] = ..., host_b: _Optional[str] = ..., latency_seconds: _Optional[float] = ..., bytes_per_second: _Optional[float] = ...) -> None: ...

class MeasureLinksRequest(_message.Message):
    __slots__ = ("hosts", "refresh")
    HOSTS_FIELD_NUMBER: _ClassVar[int]
    REFRESH_FIELD_NUMBER: _ClassVar[int]
    hosts: _containers.RepeatedCompositeFieldContainer[Host]
    refresh: bool
    def __init__(self, hosts: _Optional[_Iterable[_Union[Host, _Mapping]]] = ..., refresh: bool = ...) -> None: ...

class MeasureLinksResponse(_message.Message):
    __slots__ = ("links",)
    LINKS_FIELD_NUMBER: _ClassVar[int]
    links: _containers.RepeatedCompositeFieldContainer[Link]
    def __init__(self, links: _Optional[_Iterable[_Union[Link, _Mapping]]] = ...) -> None: ...

class Rank(_message.Message):
    __slots__ = ("rank", "host", "address", "library", "library_version")
    RANK_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    LIBRARY_FIELD_NUMBER: _ClassVar[int]
    LIBRARY_VERSION_FIELD_NUMBER: _ClassVar[int]
    rank: int
    host: str
    address: str
    library: str
    library_version: str
    def __init__(self, rank: _Optional[int] = ..., host: _Optional[str] = ..., address: _Optional[str] = ..., library: _Optional[str] = ..., library_version: _Optional[str] = ...) -> None: ...

class Island(_message.Message):
    __slots__ = ("library", "library_version", "ranks")
    LIBRARY_FIELD_NUMBER: _ClassVar[int]
    LIBRARY_VERSION_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    library: str
    library_version: str
    ranks: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, library: _Optional[str] = ..., library_version: _Optional[str] = ..., ranks: _Optional[_Iterable[int]] = ...) -> None: ...

class Topology(_message.Message):
    __slots__ = ("ranks", "links", "islands", "ring")
    RANKS_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    ISLANDS_FIELD_NUMBER: _ClassVar[int]
    RING_FIELD_NUMBER: _ClassVar[int]
    ranks: _containers.RepeatedCompositeFieldContainer[Rank]
    links: _containers.RepeatedCompositeFieldContainer[Link]
    islands: _containers.RepeatedCompositeFieldContainer[Island]
    ring: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ranks: _Optional[_Iterable[_Union[Rank, _Mapping]]] = ..., links: _Optional[_Iterable[_Union[Link, _Mapping]]] = ..., islands: _Optional[_Iterable[_Union[Island, _Mapping]]] = ..., ring: _Optional[_Iterable[int]] = ...) -> None: ...

class Communicator(_message.Message):
    __slots__ = ("topology", "secret", "stall_seconds")
    TOPOLOGY_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    STALL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    topology: Topology
    secret: str
    stall_seconds: float
    def __init__(self, topology: _Optional[_Union[Topology, _Mapping]] = ..., secret: _Optional[str] = ..., stall_seconds: _Optional[float] = ...) -> None: ...

class CommunicatorRef(_message.Message):
    __slots__ = ("job_id", "attempt")
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    job_id: str
    attempt: int
    def __init__(self, job_id: _Optional[str] = ..., attempt: _Optional[int] = ...) -> None: ...

class CreateCommunicatorRequest(_message.Message):
    __slots__ = ("job_id", "attempt", "ranks", "running")
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    job_id: str
    attempt: int
    ranks: _containers.RepeatedCompositeFieldContainer[Rank]
    running: bool
    def __init__(self, job_id: _Optional[str] = ..., attempt: _Optional[int] = ..., ranks: _Optional[_Iterable[_Union[Rank, _Mapping]]] = ..., running: bool = ...) -> None: ...

class DeleteCommunicatorResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReportHeartbeatsRequest(_message.Message):
    __slots__ = ("job_id", "attempt", "ranks", "overdue_ranks")
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    OVERDUE_RANKS_FIELD_NUMBER: _ClassVar[int]
    job_id: str
    attempt: int
    ranks: _containers.RepeatedScalarFieldContainer[int]
    overdue_ranks: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, job_id: _Optional[str] = ..., attempt: _Optional[int] = ..., ranks: _Optional[_Iterable[int]] = ..., overdue_ranks: _Optional[_Iterable[int]] = ...) -> None: ...

class ReportHeartbeatsResponse(_message.Message):
    __slots__ = ("deadlocked",)
    DEADLOCKED_FIELD_NUMBER: _ClassVar[int]
    deadlocked: bool
    def __init__(self, deadlocked: bool = ...) -> None: ...

class Health(_message.Message):
    __slots__ = ("stalled_ranks", "deadline_seconds")
    STALLED_RANKS_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    stalled_ranks: _containers.RepeatedScalarFieldContainer[int]
    deadline_seconds: float
    def __init__(self, stalled_ranks: _Optional[_Iterable[int]] = ..., deadline_seconds: _Optional[float] = ...) -> None: ...
