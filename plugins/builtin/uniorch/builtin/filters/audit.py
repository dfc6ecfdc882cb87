"""A line of JSON for each call that changes something or is refused."""

from __future__ import annotations

import json
import os
from collections import Counter, defaultdict
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from uniorch.builtin.filters.limits import Bucket
from uniorch.core.errors import InputError
from uniorch.core.formats.files import explained
from uniorch.core.formats.schema import Real, Whole
from uniorch.gateway.filter import Call, Filter, FilterOptions, Outcome

FORMAT_VERSION = 1
# For each user, so that a flood of refusals cannot push the changes out of the log.
REFUSALS_PER_SECOND, REFUSALS_AT_ONCE = 1, 200

_READS = ("Get", "List", "Sample", "Watch", "Plan", "Report", "Read", "Offer")
# The fields that say what a request is about. Commands and environments may hold secrets, and are left out.
_SUBJECTS = ("job_id", "request_id", "id", "team", "node", "action", "force")
_MAX_CHARACTERS = 300


class AuditOptions(FilterOptions):
    # Relative to the state folder.
    path: Annotated[str, Field(min_length=1)] = "audit.jsonl"
    reads: bool = False
    rotate_mib: Annotated[Real, Field(ge=0.001)] = 64
    keep_files: Annotated[Whole, Field(ge=1, le=1000)] = 8


class Audit(Filter):
    name = "audit"
    Options = AuditOptions
    default = True

    def __init__(self, options: AuditOptions, state_folder: Path) -> None:
        super().__init__(options, state_folder)
        self._path = state_folder / Path(options.path).expanduser()
        self._refusals: defaultdict[str, Bucket] = defaultdict(lambda: Bucket(REFUSALS_PER_SECOND, REFUSALS_AT_ONCE))
        self._skipped: Counter[str] = Counter()
        self._joined: set[tuple[str, str]] = set()
        with explained(self._path):
            self._append(b"")

    def finish(self, call: Call, outcome: Outcome) -> None:
        caller = call.caller
        if outcome.refused_by:
            if not self._refusals[caller.user].take():
                self._skipped[caller.user] += 1
                return
        elif not self.options.reads and (call.method.startswith(_READS) or self._is_routine(call, outcome)):
            return
        record = {
            "format_version": FORMAT_VERSION,
            "time": datetime.now(timezone.utc).isoformat(timespec="milliseconds"),
            "user": caller.user,
            "team": caller.team,
            "role": caller.role if caller.user else "",
            "token_id": caller.token_id,
            "peer": call.peer,
            "method": call.method,
            # A request that a limit has refused is not worth decoding.
            "request": {} if outcome.code == "RESOURCE_EXHAUSTED" else _subject(call),
            "code": outcome.code,
            "details": outcome.details[:_MAX_CHARACTERS],
            "refused_by": outcome.refused_by,
            "seconds": round(outcome.seconds, 6),
            "skipped_refusals": self._skipped.pop(caller.user, 0),
        }
        self._append(json.dumps({key: value for key, value in record.items() if value}).encode() + b"\n")

    def _is_routine(self, call: Call, outcome: Outcome) -> bool:
        """Agents register every few seconds, and a file has many pieces. The first of each is enough."""
        if call.method in ("WriteRun", "ChangeRun"):  # A job's own work.
            return outcome.code != "PERMISSION_DENIED"
        if call.method == "PutFile":
            return outcome.code == "OK" and call.message().offset_bytes > 0
        if call.method != "RegisterNode":
            return False
        if outcome.code != "OK":
            return True
        joined = (call.caller.token_id, call.message().node.name)
        known = joined in self._joined
        self._joined.add(joined)
        return known

    def _append(self, line: bytes) -> None:
        """The file is opened anew each time, so that others may move it away."""
        with os.fdopen(os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab", buffering=0) as file:
            file.write(line)
            full = os.fstat(file.fileno()).st_size >= self.options.rotate_mib * (1 << 20)
        if full:
            files = [self._path, *(Path(f"{self._path}.{age}") for age in range(1, self.options.keep_files + 1))]
            for age in reversed(range(self.options.keep_files)):
                with suppress(FileNotFoundError):
                    files[age].replace(files[age + 1])


def _subject(call: Call) -> dict[str, Any]:
    try:
        fields = call.message().ListFields()
    except InputError:
        return {}
    subject: dict[str, Any] = {}
    for field, value in fields:
        if field.name in ("job", "script", "node") and field.message_type:
            subject[field.name] = value.name[:_MAX_CHARACTERS]
        elif field.name in _SUBJECTS:
            named = field.enum_type and field.enum_type.values_by_number.get(value)
            subject[field.name] = named.name if named else str(value)[:_MAX_CHARACTERS]
    return subject
