"""The library's settings. They come from the environment, since stock torchrun offers nothing else."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

from uniorch.core.errors import suggest
from uniorch.tccl.errors import SettingError

PREFIX = "UNIORCH_TCCL_"


@dataclass(frozen=True)
class Settings:
    """The library's settings.

    Each field is read from ``UNIORCH_TCCL_<FIELD>``. Names of plugins are checked once those are loaded.
    """

    transport: str = "auto"
    bridge: str = "tcp"
    library: str = ""
    crc: bool = True
    compression: str = "auto"
    secret: str = ""
    cut_seconds: float = math.inf

    @classmethod
    def from_environment(cls) -> Settings:

        return cls(
            transport=_read("TRANSPORT", "auto"),
            bridge=_read("BRIDGE", "tcp"),
            library=_read("LIBRARY", ""),
            crc=_read_switch("CRC", ("on", "off")) == "on",
            compression=_read_switch("COMPRESSION", ("auto", "on", "off")),
            secret=os.environ.get(PREFIX + "SECRET", ""),
            cut_seconds=_read_seconds("CUT_SECONDS"),
        )


def refuse(name: str, value: str, known: Sequence[str]) -> SettingError:
    return SettingError(f"{PREFIX}{name}={value} is not known; {suggest(value, known)}")


def _read(name: str, default: str) -> str:
    return os.environ.get(PREFIX + name, "").strip().lower() or default


def _read_seconds(name: str) -> float:
    value = _read(name, "inf")
    with contextlib.suppress(ValueError):
        if float(value) > 0:
            return float(value)
    raise SettingError(f"{PREFIX}{name}={value} is not a time; give a number of seconds above 0")


def _read_switch(name: str, choices: Sequence[str]) -> str:
    value = _read(name, choices[0])
    value = {"1": "on", "true": "on", "0": "off", "false": "off"}.get(value, value)
    if value not in choices:
        raise refuse(name, value, choices)
    return value
