"""The filter chain, and the config file that describes it."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, create_model

from uniorch.core.errors import InputError, suggest
from uniorch.core.formats.files import Watched, read_settings
from uniorch.core.formats.schema import Settings, Whole
from uniorch.core.host.plugin_loader import Plugins
from uniorch.gateway.filter import Filter, FilterOptions
from uniorch.gateway.routes import AGENT_METHODS, ROUTES

DEFAULT_FILE = "gateway.yaml"
FORMAT_VERSION = 1
MAX_FILTERS = 200
POLL_SECONDS = 0.25

log = logging.getLogger(__name__)


class Steps(NamedTuple):
    """The filters that have something to do at each stage of a call, in the order in which they do it."""

    check: tuple[Filter, ...]
    respond: tuple[Filter, ...]
    finish: tuple[Filter, ...]


class Chain:
    """The filters in force, reloaded when their file changes.

    ``path`` must exist if it is given. The default file may appear later.
    """

    def __init__(self, plugins: Plugins, state_folder: Path, path: Path | None = None) -> None:
        self._kinds: dict[str, type[Filter]] = {each.name: each for each in plugins.collect("uniorch_gateway_filters")}
        self._folder, self._path = state_folder, path or state_folder / DEFAULT_FILE
        self._watched = Watched(self._path)
        self._watched.changed()
        self._filters: list[tuple[FilterOptions, Filter]] = []
        self._steps: dict[tuple[str, str], Steps] = {}
        # Why the file as it is now is not in force.
        self.problem = ""
        self._install(self._read() if path or self._path.exists() else [])

    @property
    def names(self) -> list[str]:
        return [each.name for _, each in self._filters]

    def steps(self, method: str, team: str) -> Steps:
        if (found := self._steps.get((method, team))) is None:
            seeing = [each for options, each in self._filters if _covers(options, method, team)]
            deciding = [] if method in AGENT_METHODS else seeing
            found = self._steps[method, team] = Steps(
                _overriding("check", deciding),
                _overriding("respond", deciding[::-1]),
                _overriding("finish", seeing[::-1]),
            )
        return found

    async def follow(self) -> None:
        """Reloads the file once it has stopped changing, so that half of it is never taken for the whole."""
        unsettled = False
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if self._watched.changed():
                unsettled = True
            elif unsettled:
                unsettled = False
                try:
                    self._install(await asyncio.to_thread(self._read))
                except Exception as error:
                    self.problem = str(error)
                    log.error("the gateway keeps its filters as they were: %s", error)
                else:
                    self.problem = ""
                    log.info("reloaded %s: %s", self._path, ", ".join(self.names) or "no filters")

    def _read(self) -> list[tuple[str, FilterOptions]]:
        config = read_settings(self._path, _file_model(self._kinds))
        return [(name, getattr(entry, name)) for entry in config.filters for name in entry.model_fields_set]

    def _install(self, listed: Sequence[tuple[str, FilterOptions]]) -> None:
        replaced = {name for name, options in listed if not (options.methods or options.teams)}
        defaults = [(name, each.Options()) for name, each in self._kinds.items() if each.default]
        old, filters = list(self._filters), []
        for name, options in [*(each for each in defaults if each[0] not in replaced), *listed]:
            if kept := next((each for each in old if (each[1].name, each[0]) == (name, options)), None):
                old.remove(kept)
                filters.append(kept)
            elif options.enabled:
                try:
                    filters.append((options, self._kinds[name](options, self._folder)))
                except Exception as error:
                    raise InputError(f"{self._path}: filter '{name}' cannot start: {error}") from None
        self._filters, self._steps = filters, {}


def _covers(options: FilterOptions, method: str, team: str) -> bool:
    methods = [each.lower() for each in options.methods]
    return (not methods or method.lower() in methods) and (not options.teams or team in options.teams)


def _overriding(stage: str, filters: Sequence[Filter]) -> tuple[Filter, ...]:
    return tuple(each for each in filters if getattr(type(each), stage) is not getattr(Filter, stage))


def _file_model(kinds: Mapping[str, type[Filter]]) -> Any:
    """Each installed filter is a key of an entry, so a mistake in its options is reported with its line."""
    fields: dict[str, Any] = {
        name: (Annotated[kind.Options, AfterValidator(_known_methods)], None) for name, kind in kinds.items()
    }
    model = create_model("Entry", __base__=Settings, **fields)
    entries = tuple[Annotated[model, BeforeValidator(_one_filter)], ...]  # type: ignore[valid-type]
    return create_model(
        "GatewayFile",
        __base__=Settings,
        format_version=(Annotated[Whole, AfterValidator(_known_version)], FORMAT_VERSION),
        filters=(Annotated[entries, Field(max_length=MAX_FILTERS)], ()),
    )


def _one_filter(entry: Any) -> Any:
    if isinstance(entry, str):
        return {entry: {}}
    if not isinstance(entry, dict) or len(entry) != 1:
        raise ValueError("should be one filter's name; indent its options further, and start each filter with '- '")
    return {name: {} if options is None else options for name, options in entry.items()}


def _known_methods(options: FilterOptions) -> FilterOptions:
    for method in options.methods:
        if method.lower() not in map(str.lower, ROUTES):
            raise ValueError(f"methods: there is no method '{method:.80}'; {suggest(method, ROUTES)}")
    return options


def _known_version(version: int) -> int:
    if version > FORMAT_VERSION:
        raise ValueError(f"is {version}, but this UniOrch reads up to {FORMAT_VERSION}; upgrade it")
    return version
