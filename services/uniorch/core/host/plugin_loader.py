"""Loads plugins so that one that raises or hangs disables only itself."""

from __future__ import annotations

import logging
from functools import partial
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import pluggy

from uniorch.core import hooks
from uniorch.core.host.deadline import PluginError, within_deadline

ENTRY_POINT_GROUP = "uniorch"

log = logging.getLogger(__name__)


class Plugins:
    """A set of plugins. ``failures`` maps the name of each broken one to the reason."""

    def __init__(self) -> None:
        self._manager = pluggy.PluginManager("uniorch")
        self._manager.add_hookspecs(hooks)
        self.failures: dict[str, str] = {}

    @classmethod
    def installed(cls) -> Plugins:
        """The plugins of this Python environment."""
        plugins = cls()
        for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
            try:
                within_deadline(f"import {entry.value}", partial(plugins._load, entry))
            except PluginError as error:
                plugins._disable(entry.name, error)
        return plugins

    def register(self, plugin: object, name: str) -> None:
        self._manager.register(plugin, name)

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self._manager.list_name_plugin()]

    def collect(self, hook: str, **arguments: Any) -> list[Any]:
        """All the objects that the plugins hand over for one hook, in the order of registration."""
        found: list[Any] = []
        for implementation in getattr(self._manager.hook, hook).get_hookimpls():
            try:
                name = f"{hook} of {implementation.plugin_name}"
                found += within_deadline(name, partial(_answer, implementation, arguments))
            except PluginError as error:
                self._disable(implementation.plugin_name, error)
        return found

    def _load(self, entry: EntryPoint) -> None:
        plugin = entry.load()
        if entry.name not in self.failures:  # An import may end long after it was given up.
            self.register(plugin, entry.name)

    def _disable(self, name: str, error: PluginError) -> None:
        self.failures[name] = str(error)
        if self._manager.has_plugin(name):
            self._manager.unregister(name=name)
        log.warning("plugin '%s' is disabled: %s", name, self.failures[name])


def _answer(implementation: pluggy.HookImpl, arguments: dict[str, Any]) -> list[Any]:
    objects: Any = implementation.function(*(arguments[name] for name in implementation.argnames))
    return list(objects or ())
