"""The teams file: each team's quotas and Unix user. It is read again whenever it changes."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, field_validator, model_validator

from uniorch.core.caller import checked_team
from uniorch.core.cluster import ChipId
from uniorch.core.errors import InputError
from uniorch.core.formats.files import Watched, read_settings
from uniorch.core.formats.schema import Settings, Whole, refuse_repeats
from uniorch.core.scheduling import Quota

Count = Annotated[Whole, Field(ge=0, le=1 << 20)]

log = logging.getLogger(__name__)


class QuotaSpec(Settings):
    share: Count = 0
    limit: Count | None = None

    @model_validator(mode="before")
    @classmethod
    def _a_number_is_a_share(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {"share": value}

    @model_validator(mode="after")
    def _ordered(self) -> QuotaSpec:
        if self.limit is not None and self.share > self.limit:
            raise ValueError(f"the share of {self.share} is above the limit of {self.limit}; lower it")
        return self


class TeamSpec(Settings):
    name: Annotated[str, AfterValidator(checked_team)]
    quota: dict[ChipId, QuotaSpec] = Field(default_factory=dict)
    unix_user: Annotated[str, Field(pattern=r"^\w[\w.@-]{0,63}$")] | None = None


class TeamsFile(Settings):
    teams: tuple[TeamSpec, ...] = ()

    @field_validator("teams")
    @classmethod
    def _distinct(cls, teams: tuple[TeamSpec, ...]) -> tuple[TeamSpec, ...]:
        refuse_repeats((team.name for team in teams), "keep one entry")
        return teams


class Teams:
    """The teams' settings in force.

    A team that is not listed has no share and no limit. If the file turns bad, the old stays in force.
    """

    def __init__(self, path: Path, *, required: bool) -> None:
        self._path, self._watched = path, Watched(path)
        self._teams: dict[str, TeamSpec] = {}
        if self._watched.changed() and (required or path.exists()):
            self._load()

    def refresh(self) -> None:
        try:
            if self._watched.changed():
                self._load()
        except InputError as error:
            log.error("%s (the earlier settings stay in force)", error)

    @property
    def quotas(self) -> dict[tuple[str, str], Quota]:
        return {(t.name, chip): Quota(q.share, q.limit) for t in self._teams.values() for chip, q in t.quota.items()}

    def limits(self, team: str) -> Mapping[str, int]:
        quota = self._teams[team].quota if team in self._teams else {}
        return {chip: each.limit for chip, each in quota.items() if each.limit is not None}

    def unix_user(self, team: str) -> str:
        return (self._teams[team].unix_user or "") if team in self._teams else ""

    def _load(self) -> None:
        self._teams = {team.name: team for team in read_settings(self._path, TeamsFile).teams}
