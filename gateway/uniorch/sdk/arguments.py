"""The checks of a caller's arguments, so that a wrong one raises InputError and nothing rawer."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from uniorch.core.errors import InputError
from uniorch.core.formats.schema import shown

MAX_PATH_BYTES = 4095

T = TypeVar("T")


def request_of(kind: type[T], **fields: Any) -> T:
    for name, value in fields.items():
        try:
            kind(**{name: value})
        except (TypeError, ValueError, OverflowError):
            wanted = {str: "text in UTF-8", bool: "True or False"}.get(type(getattr(kind(), name)), "a number")
            raise _wrong(name, wanted, value) from None
    return kind(**fields)


def path_of(name: str, value: Any) -> Path:
    """With its ~ expanded."""
    try:
        path = Path(value).expanduser()
        if b"\0" not in (encoded := os.fsencode(path)) and len(encoded) <= MAX_PATH_BYTES:
            return path
    except (TypeError, ValueError, RuntimeError):
        pass
    raise _wrong(name, f"a path of up to {MAX_PATH_BYTES:,} bytes, without NUL", value)


def text_of(name: str, value: Any) -> str | None:
    if not isinstance(value, str | None):
        raise _wrong(name, "text", value)
    return value


def words_of(name: str, value: Any) -> list[str]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise _wrong(name, 'a list of words, such as ["python", "train.py"], which no shell reads', value)
    return [_word(name, each) for each in value]


def variables_of(environment: Any) -> list[str]:
    if not isinstance(environment, Mapping | None):
        raise _wrong("environment", "a dict", environment)
    return [f"{_word('environment', key)}={_word('environment', value)}" for key, value in (environment or {}).items()]


def _word(name: str, value: Any) -> str:
    try:
        return str(value)
    except (ValueError, RecursionError):
        raise _wrong(name, "made of words", value) from None


def _wrong(name: str, wanted: str, value: Any) -> InputError:
    return InputError(f"{name}: should be {wanted}, found {shown(value)}")
