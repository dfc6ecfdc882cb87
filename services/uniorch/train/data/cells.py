"""Checks of a row's single values, whether JSON or a table held them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any


class RowError(ValueError):
    """A row that cannot be trained on: "column: problem; remedy". ``index`` is its place in a batch."""

    index = 0


def named_cells(entries: Mapping[str, Any]) -> dict[str, Any]:
    """The entries under lower-case names, without the null that a table gives for each one that a row lacks."""
    return {str(key).strip().lower(): value for key, value in entries.items() if value is not None}


def string(value: Any, column: str) -> str:
    if not isinstance(value, str):
        raise RowError(f"{column}: should be a string, found {value!r:.60}; write it as text")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise RowError(f"{column}: holds half of a \\u surrogate pair; remove it") from None
    return value


def structure(value: Any, column: str) -> Any:
    """A list or an object, which a table may store as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        raise RowError(f"{column}: {value!r:.60} is not valid JSON; write a list or an object as JSON") from None


def objects(value: Any, column: str, example: str, *, padded: bool = False) -> list[dict[str, Any]]:
    """A list of objects. With ``padded`` their nulls are dropped, but not those within JSON text."""
    items = structure(without_nulls(value) if padded else value, column)
    if isinstance(items, list):
        items = [structure(item, f"{column}[{index}]") for index, item in enumerate(items)]
        if all(isinstance(item, dict) for item in items):
            return items
    raise RowError(f"{column}: should be a list of objects, found {value!r:.60}; write [{example}, ...]")


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def whole_numbers(value: Any, column: str) -> list[int]:
    """A table library may write 7 as 7.0."""
    values = structure(value, column)
    kinds = set(map(type, values)) if isinstance(values, list) else set()
    if kinds == {int}:
        return values
    if kinds and kinds <= {int, float, bool} and all(each % 1 == 0 for each in values):
        return list(map(int, values))
    raise RowError(f"{column}: should be a list of whole numbers, found {value!r:.60}; give one for each token")


def truth(value: Any) -> bool | None:
    """True or false as JSON or a spreadsheet writes it, and None for anything else."""
    return {"true": True, "false": False}.get(str(value).strip().lower()) if isinstance(value, bool | str) else None
