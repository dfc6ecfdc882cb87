"""Reads what the planner needs of a job's files, with its team's rights."""

from __future__ import annotations

import hashlib
import json
import stat
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from uniorch.core.data.outlines import find_outline
from uniorch.core.errors import InputError
from uniorch.core.family import ModelFamily, model_families
from uniorch.core.formats.files import explained
from uniorch.core.formats.hub import read_config
from uniorch.core.formats.layer_times import LayerTimes, LayerTiming
from uniorch.core.formats.model_folder import CONFIG
from uniorch.core.formats.outline import Finding
from uniorch.core.host.plugin_loader import Plugins
from uniorch.core.job import Job
from uniorch.hhem.cost.builder import JobFacts
from uniorch.hhem.cost.model_shape import shape_of
from uniorch.hhem.cost.model_shape.own_head import has_own_head
from uniorch.hhem.errands import Errands
from uniorch.hhem.errands.memo import Memo
from uniorch.hhem.errands.rights import account_of, acting_as
from uniorch.hhem.files.hub import Hub
from uniorch.hhem.state.teams import Teams

# Like jobs that are submitted within this time share one reading.
FRESH_SECONDS = 30.0


@dataclass(frozen=True)
class Way:
    """How one file is read: from its ``upload``, or else at its path as ``unix_user``.

    It is ``shown`` if the caller has proved that it can read the file. ``mark`` changes with the file that it saw.
    """

    unix_user: str = ""
    shown: bool = False
    upload: Path | None = None
    mark: str = ""

    @property
    def may_quote(self) -> bool:
        return self.shown or account_of(self.unix_user) is not None


class _Files(NamedTuple):
    config: dict[str, Any]
    own_head: bool
    timings: tuple[LayerTiming, ...]
    digest: str


class FactReader:
    def __init__(self, plugins: Plugins, errands: Errands, hub: Hub, teams: Teams) -> None:
        self._errands, self._hub, self._teams = errands, hub, teams
        # A family's functions are for workers, and may not survive the way to an errand.
        self._families = {
            name: replace(each, adapt_layer=None, pack_layer=None) for name, each in model_families(plugins).items()
        }
        self._known = Memo[JobFacts](FRESH_SECONDS)

    async def read(self, team: str, job: Job, *, trusted: bool = False, again: bool = False) -> JobFacts:
        """A ``trusted`` caller may see whatever the head can. ``again`` takes no earlier reading."""
        if job.model is None:
            return JobFacts()
        config_way = self._way(team, job, f"{job.model}/{CONFIG}", trusted) if job.model.startswith("/") else None
        ways = config_way or Way(shown=True), self._way(team, job, job.layer_times or "", trusted)

        async def make() -> JobFacts:
            files = await self._errands.read(team, f"{job.source}: reading its files", partial(_read, job, *ways))
            work = partial(_facts, job, files, self._families, ways[0])
            return await self._errands.plan(team, f"{job.source}: looking at its model", work)

        key = team, ways, job.model, job.layer_times, job.sequence_length, job.lora, job.layout is None, job.outline
        if again:
            self._known.forget(key)
        return await self._known.get(key, make)

    def _way(self, team: str, job: Job, path: str, trusted: bool) -> Way:
        placement, unix_user = self._hub.by_id(job.files), self._teams.unix_user(team)
        source = placement.sources.get(path) if placement else None
        if not (placement and source) or source.unread:
            return Way(unix_user, trusted)
        if source.uploaded:
            return Way(shown=True, upload=self._hub.store.path(placement.team, source.sha256).absolute())
        return Way(unix_user, shown=True, mark=source.stamp)


def _read(job: Job, config_way: Way, times_way: Way) -> _Files:
    with ExitStack() as stack:
        folder = str(job.model)
        if config_way.upload:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="uniorch-model-"))
            Path(folder, CONFIG).symlink_to(config_way.upload)
        here = job.model_copy(update={"model": folder})
        with _reading(job, "model", folder, config_way):
            config, own_head = read_config(here), has_own_head(here)
    timings: tuple[LayerTiming, ...] = ()
    if job.layer_times:
        with _reading(job, "layer_times", path := str(times_way.upload or job.layer_times), times_way):
            timings = LayerTimes.from_file(path).timings
            if timings and all(each.sequence_length != job.sequence_length for each in timings):
                raise job.error("layer_times", f"has none for sequence_length {job.sequence_length}; profile again")
    content = json.dumps([config, own_head, job.outline, [each.model_dump() for each in timings]])
    return _Files(config, own_head, timings, hashlib.sha256(content.encode()).hexdigest())


def _facts(job: Job, files: _Files, families: Mapping[str, ModelFamily], way: Way) -> JobFacts:
    findings = [Finding("")]

    def ask(job: Job, config: Mapping[str, Any]) -> Finding:
        findings.append(find_outline(job, config))
        return findings[-1]

    with _quoting(job, "model", way):
        shape = shape_of(job, files.config, families, ask, lambda _: files.own_head)
    return JobFacts(shape, files.timings, files.digest, findings[-1].unknown_to)


@contextmanager
def _reading(job: Job, field: str, path: str, way: Way) -> Iterator[None]:
    """Errors name the job's own path, and not that of an upload."""
    with acting_as(account_of(way.unix_user)):
        if path.startswith("/"):
            with explained(Path(getattr(job, field))):
                mode = Path(path).stat().st_mode
            if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
                raise job.error(field, f"{getattr(job, field)} is a pipe or a device; name a file")
        with _quoting(job, field, way, path):
            yield


@contextmanager
def _quoting(job: Job, field: str, way: Way, path: str = "") -> Iterator[None]:
    named = getattr(job, field)
    try:
        yield
    except InputError as error:
        if way.may_quote:
            raise type(error)(str(error).replace(path or named, named)) from None
        usual = "a config.json of a known model_type" if field == "model" else "what 'uniorch profile' writes"
        raise job.error(
            field,
            f"{named} cannot be used; check that it holds {usual}. The head quotes only from files that you have "
            "shown you can read, so submit from a machine that sees it to learn more",
        ) from None
