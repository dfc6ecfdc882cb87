"""What a running job uses of the head, and how a set of its workers ends."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from uniorch.core.errors import InputError, LimitError, NotFoundError, StaleAttemptError, UnavailableError, UniOrchError
from uniorch.core.status import JobStatus
from uniorch.core.worker_protocol import Failure
from uniorch.hhem.cost.builder import CostModelBuilder
from uniorch.hhem.errands import Errands
from uniorch.hhem.fabric.service import Fabric
from uniorch.hhem.files.facts import FactReader
from uniorch.hhem.state.entry import Entry
from uniorch.hhem.state.fleet import Fleet
from uniorch.hhem.state.jobs import Jobs
from uniorch.hhem.state.teams import Teams
from uniorch.rpc.channels import Peers
from uniorch.rpc.uploads import Uploads
from uniorch.rpc.vitals import Vitals

T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Wiring:
    """The parts of the head that a running job uses. ``home_of`` is where the head sees a job's output."""

    peers: Peers
    fleet: Fleet
    jobs: Jobs
    cost_models: CostModelBuilder
    teams: Teams
    uploads: Uploads
    fabric: Fabric
    errands: Errands
    facts: FactReader
    vitals: Vitals
    home_of: Callable[[JobStatus], Path] = lambda status: Path(status.output)


@dataclass(frozen=True)
class Outcome:
    """How an attempt ended. ``complete`` means that every rank ended by itself, and well.

    The workers of the ``failed`` devices are dead, or must be. The agents of the ``lost`` nodes do not answer, and the
    nodes that are ``cut`` off answer, but cannot reach the others.
    """

    failure: Failure | None = None
    complete: bool = False
    paused: bool = False
    failed: frozenset[str] = frozenset()
    lost: frozenset[str] = frozenset()
    cut: frozenset[str] = frozenset()


def failure_of(error: Exception) -> Failure:
    if not isinstance(error, UniOrchError):
        log.error("a job failed through a fault in the head", exc_info=error)
    transient = isinstance(error, UnavailableError | LimitError | NotFoundError | StaleAttemptError)
    return Failure(str(error), bad_input=isinstance(error, InputError) and not transient, transient=transient)


async def retry_while(entry: Entry, passing: type[UniOrchError], call: Callable[[], Awaitable[T]]) -> T:
    """Waits out an error that is no fault of the job, such as a service's restart, and shows it as the job's reason."""
    before, shown = entry.status.reason, None
    while True:
        try:
            result = await call()
        except passing as error:
            entry.note(reason=(shown := str(error)))
            await asyncio.sleep(0.5)
        else:
            if entry.status.reason == shown:
                entry.note(reason=before)
            return result
