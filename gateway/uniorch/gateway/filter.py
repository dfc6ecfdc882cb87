"""What a gateway filter implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple

from pydantic import AfterValidator

from uniorch.core.caller import Caller, checked_team
from uniorch.core.formats.schema import Listed, Settings

if TYPE_CHECKING:
    from uniorch.core.job import Job
    from uniorch.core.resources import Script

# The caller of a call that carried no valid token. Only ``Filter.finish`` sees such calls.
NOBODY = Caller("", "", "viewer")


class FilterOptions(Settings):
    """A filter's keys in the config file.

    A filter sees only the calls of these ``methods`` and ``teams``; empty stands for all.
    """

    enabled: bool = True
    methods: Annotated[tuple[str, ...], Listed] = ()
    teams: Annotated[tuple[Annotated[str, AfterValidator(checked_team)], ...], Listed] = ()


class Call(ABC):
    """One call. A filter may replace ``request``, which is serialized, and ``address``, where it is forwarded to.

    ``method`` is a short name such as ``SubmitJob``. An empty ``address`` stands for the service that owns the method.
    """

    method: str
    caller: Caller
    metadata: Mapping[str, str | bytes]
    request: bytes
    address: str = ""

    @property
    @abstractmethod
    def peer(self) -> str:
        """The caller's network address."""

    @abstractmethod
    def message(self) -> Any:
        """The request as a new protobuf message."""

    @abstractmethod
    def work(self) -> Job | Script:
        """What a ``SubmitJob`` asks to run, read as HHEM reads it."""

    @abstractmethod
    async def listed(self, method: str, team: str, **fields: Any) -> list[Any]:
        """All entries of one of HHEM's ``List`` methods, as ``team`` sees them. No filter sees these calls."""


class Outcome(NamedTuple):
    """How a call ended.

    ``code`` is the name of a gRPC status. ``refused_by`` names a filter, or is "authentication".
    """

    code: str
    details: str
    seconds: float
    refused_by: str


class Filter:
    """A stage that every matching call passes.

    Override any of the three methods. They run on the gateway's event loop, so they must not block.

    A reload keeps a filter whose options are unchanged. A call ends with the filters that it began with.
    """

    # Its key in the config file.
    name: ClassVar[str]
    Options: ClassVar[type[FilterOptions]] = FilterOptions
    # It runs even if the file does not name it.
    default: ClassVar[bool] = False

    def __init__(self, options: Any, state_folder: Path) -> None:
        self.options = options

    async def check(self, call: Call) -> None:
        """Runs in the file's order. Refuses by raising one of :mod:`uniorch.core.errors`, which reaches the caller."""

    async def respond(self, call: Call, response: bytes) -> bytes:
        """Runs in reverse order, for the response or for each message of a stream. It may also raise."""
        return response

    def finish(self, call: Call, outcome: Outcome) -> None:
        """Runs once for every call, also for one that was refused before ``check`` saw it."""
