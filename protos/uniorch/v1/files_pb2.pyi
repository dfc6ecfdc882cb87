from uniorch.v1 import job_pb2 as _job_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class InputFile(_message.Message):
    __slots__ = ("path", "bytes", "sha256", "stamp", "sample", "unread")
    PATH_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_FIELD_NUMBER: _ClassVar[int]
    UNREAD_FIELD_NUMBER: _ClassVar[int]
    path: str
    bytes: int
    sha256: str
    stamp: str
    sample: str
    unread: bool
    def __init__(self, path: _Optional[str] = ..., bytes: _Optional[int] = ..., sha256: _Optional[str] = ..., stamp: _Optional[str] = ..., sample: _Optional[str] = ..., unread: bool = ...) -> None: ...

class Input(_message.Message):
    __slots__ = ("name", "files")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    name: str
    files: _containers.RepeatedCompositeFieldContainer[InputFile]
    def __init__(self, name: _Optional[str] = ..., files: _Optional[_Iterable[_Union[InputFile, _Mapping]]] = ...) -> None: ...

class RunFile(_message.Message):
    __slots__ = ("name", "bytes", "sha256")
    NAME_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    name: str
    bytes: int
    sha256: str
    def __init__(self, name: _Optional[str] = ..., bytes: _Optional[int] = ..., sha256: _Optional[str] = ...) -> None: ...

class OfferFilesRequest(_message.Message):
    __slots__ = ("team", "job", "inputs", "output", "proof", "proof_folder", "resumed_job", "run_files", "resume")
    TEAM_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    PROOF_FOLDER_FIELD_NUMBER: _ClassVar[int]
    RESUMED_JOB_FIELD_NUMBER: _ClassVar[int]
    RUN_FILES_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    team: str
    job: _job_pb2.JobSpec
    inputs: _containers.RepeatedCompositeFieldContainer[Input]
    output: str
    proof: str
    proof_folder: str
    resumed_job: str
    run_files: _containers.RepeatedCompositeFieldContainer[RunFile]
    resume: bool
    def __init__(self, team: _Optional[str] = ..., job: _Optional[_Union[_job_pb2.JobSpec, _Mapping]] = ..., inputs: _Optional[_Iterable[_Union[Input, _Mapping]]] = ..., output: _Optional[str] = ..., proof: _Optional[str] = ..., proof_folder: _Optional[str] = ..., resumed_job: _Optional[str] = ..., run_files: _Optional[_Iterable[_Union[RunFile, _Mapping]]] = ..., resume: bool = ...) -> None: ...

class OfferFilesResponse(_message.Message):
    __slots__ = ("missing", "files", "keeps_run", "needs_run")
    MISSING_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    KEEPS_RUN_FIELD_NUMBER: _ClassVar[int]
    NEEDS_RUN_FIELD_NUMBER: _ClassVar[int]
    missing: _containers.RepeatedScalarFieldContainer[str]
    files: str
    keeps_run: bool
    needs_run: bool
    def __init__(self, missing: _Optional[_Iterable[str]] = ..., files: _Optional[str] = ..., keeps_run: bool = ..., needs_run: bool = ...) -> None: ...

class KeptRunRequest(_message.Message):
    __slots__ = ("job_id",)
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    job_id: str
    def __init__(self, job_id: _Optional[str] = ...) -> None: ...

class RunListing(_message.Message):
    __slots__ = ("files",)
    FILES_FIELD_NUMBER: _ClassVar[int]
    files: _containers.RepeatedCompositeFieldContainer[RunFile]
    def __init__(self, files: _Optional[_Iterable[_Union[RunFile, _Mapping]]] = ...) -> None: ...

class ReadKeptRunRequest(_message.Message):
    __slots__ = ("job_id", "name", "offset_bytes")
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    OFFSET_BYTES_FIELD_NUMBER: _ClassVar[int]
    job_id: str
    name: str
    offset_bytes: int
    def __init__(self, job_id: _Optional[str] = ..., name: _Optional[str] = ..., offset_bytes: _Optional[int] = ...) -> None: ...

class FilePiece(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class DropKeptRunResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class NodeCall(_message.Message):
    __slots__ = ("job_id", "attempt", "node", "node_token")
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    NODE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    job_id: str
    attempt: int
    node: str
    node_token: str
    def __init__(self, job_id: _Optional[str] = ..., attempt: _Optional[int] = ..., node: _Optional[str] = ..., node_token: _Optional[str] = ...) -> None: ...

class GetJobFilesRequest(_message.Message):
    __slots__ = ("call", "digests_of")
    CALL_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_OF_FIELD_NUMBER: _ClassVar[int]
    call: NodeCall
    digests_of: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, call: _Optional[_Union[NodeCall, _Mapping]] = ..., digests_of: _Optional[_Iterable[str]] = ...) -> None: ...

class JobFiles(_message.Message):
    __slots__ = ("home", "marker", "inputs")
    HOME_FIELD_NUMBER: _ClassVar[int]
    MARKER_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    home: str
    marker: str
    inputs: _containers.RepeatedCompositeFieldContainer[Input]
    def __init__(self, home: _Optional[str] = ..., marker: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[Input, _Mapping]]] = ...) -> None: ...

class ReadFileRequest(_message.Message):
    __slots__ = ("call", "path", "name", "offset_bytes")
    CALL_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    OFFSET_BYTES_FIELD_NUMBER: _ClassVar[int]
    call: NodeCall
    path: str
    name: str
    offset_bytes: int
    def __init__(self, call: _Optional[_Union[NodeCall, _Mapping]] = ..., path: _Optional[str] = ..., name: _Optional[str] = ..., offset_bytes: _Optional[int] = ...) -> None: ...

class ListRunRequest(_message.Message):
    __slots__ = ("call", "names", "digests")
    CALL_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    call: NodeCall
    names: _containers.RepeatedScalarFieldContainer[str]
    digests: bool
    def __init__(self, call: _Optional[_Union[NodeCall, _Mapping]] = ..., names: _Optional[_Iterable[str]] = ..., digests: bool = ...) -> None: ...

class WriteRunRequest(_message.Message):
    __slots__ = ("call", "name", "sha256", "total_bytes", "offset_bytes", "data", "append")
    CALL_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    OFFSET_BYTES_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    APPEND_FIELD_NUMBER: _ClassVar[int]
    call: NodeCall
    name: str
    sha256: str
    total_bytes: int
    offset_bytes: int
    data: bytes
    append: bool
    def __init__(self, call: _Optional[_Union[NodeCall, _Mapping]] = ..., name: _Optional[str] = ..., sha256: _Optional[str] = ..., total_bytes: _Optional[int] = ..., offset_bytes: _Optional[int] = ..., data: _Optional[bytes] = ..., append: bool = ...) -> None: ...

class ChangeRunRequest(_message.Message):
    __slots__ = ("call", "name", "to")
    CALL_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TO_FIELD_NUMBER: _ClassVar[int]
    call: NodeCall
    name: str
    to: str
    def __init__(self, call: _Optional[_Union[NodeCall, _Mapping]] = ..., name: _Optional[str] = ..., to: _Optional[str] = ...) -> None: ...

class ChangeRunResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
