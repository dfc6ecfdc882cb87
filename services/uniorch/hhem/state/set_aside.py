"""The devices that are set aside, since failures have pointed to them."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from uniorch.hhem.state.database import Database

# Until its check: the first time, and at most. Each time in a row it stays out that many times as long.
FIRST_SECONDS, LONGEST_SECONDS, GROWTH = 120.0, 6 * 3600.0, 4
MAX_REASON_CHARACTERS = 400

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Aside:
    reason: str
    check_at: float


class SetAside:
    """``devices`` get no job until they pass a check, or an operator releases them."""

    def __init__(self, database: Database, on_change: Callable[[], None]) -> None:
        self._database, self._on_change = database, on_change
        self.devices = {device: Aside(*rest) for device, *rest in database.rows("SELECT * FROM set_aside")}
        self._times = Counter[str]()

    def put(self, device: str, reason: str, seconds: float | None = None) -> None:
        """Without ``seconds``, the check comes later the more often this has happened."""
        if seconds is None:
            seconds = min(LONGEST_SECONDS, FIRST_SECONDS * GROWTH ** min(10, self._times[device]))
            self._times[device] += 1
        if device not in self.devices:
            log.warning("%s is set aside: %s", device, reason)
        self.devices[device] = aside = Aside(reason[:MAX_REASON_CHARACTERS], time.time() + seconds)
        self._write("INSERT OR REPLACE INTO set_aside VALUES (?, ?, ?)", device, aside.reason, aside.check_at)

    def release(self, device: str) -> None:
        if self.devices.pop(device, None):
            log.info("%s gets jobs again", device)
            self._write("DELETE FROM set_aside WHERE device = ?", device)

    def have_served(self, devices: Iterable[str]) -> None:
        for device in devices:
            del self._times[device]

    def problem(self, device: str) -> str:
        """Empty for one that is not set aside."""
        aside = self.devices.get(device)
        return f"set aside, since {aside.reason}" if aside else ""

    def _write(self, statement: str, *values: object) -> None:
        """On a full disk it holds until the head restarts."""

        def write() -> None:
            with self._database.transaction() as db:
                db.execute(statement, values)

        self._database.insist(write)
        self._on_change()
