"""``--set KEY=VALUE``: changes to the keys of a file that a user wrote."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ruamel.yaml import YAML, YAMLError

from uniorch.core.errors import InputError
from uniorch.core.formats.schema import Location, describe_problem, normalise_key

MAX_CHARACTERS = 100_000

_KEY = re.compile(r"[^.\[\]]+(\.[^.\[\]]+|\[\d+\])*")
# The keys below this are the user's own, in their own spelling.
_FREE_FORM = "factory_args"


@dataclass(frozen=True)
class Override:
    """A value for the key at ``location``. ``flag`` is what the user wrote, for a message."""

    location: Location
    value: Any
    flag: str

    @classmethod
    def parse(cls, text: str) -> Override:
        key, has_value, written = (part.strip() for part in text.partition("="))
        if not has_value or not _KEY.fullmatch(key):
            raise InputError(f"--set: '{text:.80}' should read KEY=VALUE, such as optimizer.lr=3e-5")
        flag = f"--set {key:.80}"
        if len(text) > MAX_CHARACTERS:
            raise InputError(f"{flag}: is longer than the limit of {MAX_CHARACTERS:,} characters; put it in the file")
        if not written:
            raise InputError(f"{flag}: has no value; give one, or null for the default")
        location: list[str | int] = []
        for part in re.findall(r"[^.\[\]]+", key):
            is_own = location[:1] == [_FREE_FORM]
            location.append(int(part) if re.fullmatch(r"[0-9]{1,9}", part) else part if is_own else normalise_key(part))
        return cls(tuple(location), _value(flag, written), flag)

    def concerns(self, location: Location) -> bool:
        return bool(location) and all(ours == theirs for ours, theirs in zip(self.location, location, strict=False))

    def applied(self, document: dict[str, Any], widen: Callable[[Location, Any], Any]) -> dict[str, Any]:
        """A copy with the change. ``widen`` spells out a short form, such as a path that stands for a mapping."""
        return self._set(document, 0, widen)

    def _set(self, holder: Any, depth: int, widen: Callable[[Location, Any], Any]) -> Any:
        if depth == len(self.location):
            return self.value
        above, key = self.location[:depth], self.location[depth]
        holder = copy.copy(widen(above, {} if holder is None else holder))
        if isinstance(holder, dict):
            key = str(key)
            if _FREE_FORM not in above:
                key = next((written for written in holder if normalise_key(written) == key), key)
            holder[key] = self._set(holder.get(key), depth + 1, widen)
        elif not isinstance(holder, list):
            raise InputError(f"{self.flag}: {describe_problem(above, 'is a single value; set it as a whole')}")
        elif isinstance(key, int) and key < len(holder):
            holder[key] = self._set(holder[key], depth + 1, widen)
        else:
            problem = f"is a list of {len(holder)}; name an entry by its number from 0, or set it as a whole"
            raise InputError(f"{self.flag}: {describe_problem(above, problem)}")
        return holder


def parse_overrides(texts: Iterable[str | Override]) -> list[Override]:
    return [each if isinstance(each, Override) else Override.parse(each) for each in texts]


def _value(flag: str, written: str) -> Any:
    """Only what opens like a list, a mapping or a quotation may be one, so that other text stays whole."""
    is_structured = written.startswith(("[", "{", '"', "'"))
    try:
        value = YAML(typ="safe", pure=True).load(written)
    except (YAMLError, RecursionError, ValueError, TypeError, OverflowError):
        if is_structured:
            raise InputError(f"{flag}: '{written:.80}' is not valid YAML; check its quotes and brackets") from None
        return written
    is_literal = isinstance(value, bool | int | float | None) and re.fullmatch(r"[\w.+~-]+", written)
    return value if is_structured or is_literal else written
