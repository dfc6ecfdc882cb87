"""Users' and agents' tokens. The state folder keeps only their hashes."""

from __future__ import annotations

import fcntl
import hashlib
import logging
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from uniorch.core.caller import Caller, Role, checked_team
from uniorch.core.errors import InputError, LimitError, NotFoundError
from uniorch.core.formats.files import Watched, check_format_version, explained, read_json, write_json

FORMAT_VERSION = 1
MAX_TOKENS = 10_000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TokenRecord:
    id: str
    user: str
    team: str
    role: Role
    created_at: float
    sha256: str


class Tokens:
    """The file of the tokens' hashes.

    Every service reads the file again when it changes, so a revocation holds from the next call on.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / "tokens.json"
        self._watched = Watched(self._path)
        self._callers: dict[str, Caller] = {}

    def caller(self, token: str) -> Caller | None:
        if self._watched.changed():
            try:
                self._callers = {r.sha256: Caller(r.user, r.team, r.role, r.id) for r in self.records()}
            except InputError as error:  # What was revoked cannot be known, so nothing is accepted.
                self._callers = {}
                log.error("%s", error)
        return self._callers.get(_digest(token))

    def records(self) -> list[TokenRecord]:
        if not self._path.exists():
            return []
        document = read_json(self._path)
        check_format_version(self._path, document, FORMAT_VERSION)
        try:
            return TypeAdapter(list[TokenRecord]).validate_python(document.get("tokens"))
        except ValidationError:
            raise InputError(f"{self._path}: is damaged; restore it, or delete it and create the tokens anew") from None

    def create(self, user: str, team: str, role: Role) -> tuple[TokenRecord, str]:
        """The token itself is returned this once."""
        if not re.fullmatch(r"\w[\w.@+-]{0,63}", user):
            raise InputError(f"'{user:.80}' is not a user name; use up to 64 letters, digits or '.@+_-'")
        try:
            team = "" if role == "agent" else checked_team(team)
        except ValueError as error:
            raise InputError(f"--team: {error}") from None
        token = f"uo_{secrets.token_urlsafe(32)}"
        record = TokenRecord(secrets.token_hex(4), user, team, role, time.time(), _digest(token))
        with self._editing() as records:
            if len(records) >= MAX_TOKENS:
                raise LimitError(f"there are {MAX_TOKENS:,} tokens, which is the limit; revoke some")
            records.append(record)
        return record, token

    def revoke(self, id_or_user: str) -> list[TokenRecord]:
        with self._editing() as records:
            revoked = [each for each in records if id_or_user in (each.id, each.user)]
            if not revoked:
                raise NotFoundError(f"no token has the id or user '{id_or_user:.80}'; see 'uniorch token list'")
            records[:] = [each for each in records if each not in revoked]
        return revoked

    @contextmanager
    def _editing(self) -> Iterator[list[TokenRecord]]:
        with explained(self._path), self._path.with_suffix(".lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield (records := self.records())
            document = {"format_version": FORMAT_VERSION, "tokens": [asdict(each) for each in records]}
            write_json(self._path, document, durable=True)


def _digest(token: str) -> str:
    """A token is 256 random bits, so a fast hash without salt gives nothing away."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
