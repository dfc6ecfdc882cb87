"""Who makes a call."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

from uniorch.core.errors import InputError, PermissionDeniedError

# "service" is the state folder's own token: the services have it, and so has their Unix user.
Role = Literal["viewer", "member", "admin", "agent", "service"]

DEFAULT_TEAM = "default"
TEAM_NAME = r"[a-z0-9][a-z0-9._-]{0,31}"


def checked_team(name: str) -> str:
    team = name.strip().lower()
    if not re.fullmatch(TEAM_NAME, team):
        raise ValueError(f"'{name:.80}' is not a team name; use up to 32 ASCII letters, digits, '.', '_' or '-'")
    return team


@dataclass(frozen=True)
class Caller:
    """A user, with the team and role of their token."""

    user: str
    team: str
    role: Role
    token_id: str = ""

    @property
    def is_admin(self) -> bool:
        return self.role in ("admin", "service")

    def sees(self, team: str) -> bool:
        return self.is_admin or team == self.team


OWNER = Caller("owner", DEFAULT_TEAM, "service")


def team_of(caller: Caller, named: str) -> str:
    try:
        team = checked_team(named) if named else caller.team
    except ValueError as error:
        raise InputError(f"team: {error}") from None
    if not caller.sees(team):
        raise PermissionDeniedError(f"team: only an admin acts for another team than '{caller.team}'; leave it out")
    return team
