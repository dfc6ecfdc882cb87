"""What a job asks of the scheduler, and the job that is a user's own command."""

from __future__ import annotations

import re
from typing import Annotated

from pydantic import ConfigDict, Field, field_validator, model_validator

from uniorch.core.errors import InputError
from uniorch.core.formats.schema import AnyCase, Listed, Real, Settings, Whole
from uniorch.core.formats.units import parse_duration

MAX_COMMAND_CHARACTERS = 100_000

Devices = Annotated[Whole, Field(ge=1, le=16_384)]
Word = Annotated[str, Field(pattern=r"^[^\x00]*$")]


class Scheduling(Settings):
    """What a job asks of the scheduler.

    ``mixed`` and ``preemptible`` default to true for a training job, and to false for a script.
    """

    devices: Devices | None = None
    min_devices: Devices | None = None
    chips: Annotated[tuple[Annotated[str, AnyCase, Field(max_length=64)], ...], Listed] = ()
    mixed: bool | None = None
    priority: Annotated[Whole, Field(ge=-1000, le=1000)] = 0
    weight: Annotated[Real, Field(ge=0.001, le=1000)] = 1.0
    time_budget: Annotated[str, Field(max_length=64)] | None = None
    retries: Annotated[Whole, Field(ge=0, le=100)] = 3
    preemptible: bool | None = None
    fork: bool = False

    @property
    def budget_seconds(self) -> float | None:
        return None if self.time_budget is None else parse_duration(self.time_budget)

    @field_validator("time_budget")
    @classmethod
    def _is_a_duration(cls, text: str | None) -> str | None:
        if text is not None:
            parse_duration(text)
        return text

    @model_validator(mode="after")
    def _ordered(self) -> Scheduling:
        if self.devices and self.min_devices and self.min_devices > self.devices:
            raise ValueError(f"min_devices is {self.min_devices}, but devices is only {self.devices}; lower the first")
        return self


class Script(Settings):
    """A job that is a user's own command. ``upload`` is the id of the archive that holds its working folder."""

    model_config = ConfigDict(str_strip_whitespace=False)

    name: Annotated[str, Field(max_length=200)] = ""
    command: Annotated[tuple[Word, ...], Field(min_length=1)]
    environment: tuple[Word, ...] = ()
    upload: Annotated[str, Field(pattern=r"^([0-9a-f]{64})?$")] = ""
    scheduling: Scheduling = Scheduling()

    def error(self, field: str, problem: str) -> InputError:
        return InputError(f"{field.removeprefix('scheduling.')}: {problem}")

    @model_validator(mode="after")
    def _usable(self) -> Script:
        if not self.command[0]:
            raise ValueError("command: its first word is empty; name a program")
        if sum(map(len, self.command + self.environment)) > MAX_COMMAND_CHARACTERS:
            raise ValueError(f"command and environment exceed {MAX_COMMAND_CHARACTERS:,} characters; use a file")
        for entry in self.environment:
            if not re.match(r"[A-Za-z_]\w*=", entry, re.ASCII):
                raise ValueError(f"environment: '{entry:.80}' should read NAME=VALUE")
        if self.scheduling.fork:
            raise ValueError("fork: only a training job's parameters can be averaged; leave it out")
        return self
