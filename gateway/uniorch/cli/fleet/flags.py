"""Flags whose values are quantities."""

from __future__ import annotations

import re

from uniorch.core.errors import InputError
from uniorch.core.formats.units import format_bytes, parse_bytes, parse_duration


def seconds_of(flag: str, text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise InputError(f"{flag}: {error}") from None


def age_seconds(flag: str, text: str | None) -> float | None:
    """Unlike a deadline, an age may be 0."""
    if text is None:
        return None
    return 0.0 if re.fullmatch(r"0+[smhd]?", text.strip().lower()) else seconds_of(flag, text)


def bytes_of(flag: str, text: str, least: int) -> int:
    try:
        count = parse_bytes(text)
    except ValueError as error:
        raise InputError(f"{flag}: {error}") from None
    if not least <= count < 1 << 60:
        raise InputError(f"{flag}: '{text:.40}' is out of range; give at least {format_bytes(least)}")
    return count
