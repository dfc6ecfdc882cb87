"""The SQLite file of the head: its transactions, and what happens when its disk is full or it is damaged."""

from __future__ import annotations

import os
import shutil
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from uniorch.core.errors import InputError, UniOrchError
from uniorch.hhem.state.schema import FILLS, MIGRATIONS

FILE_NAME = "jobs.sqlite"
AUTOMATIC_BACKUP = "backup"
# Up to this size, a database is checked whole before the head starts. A larger one is checked beside it.
QUICK_CHECK_BYTES = 16 << 20
# Set aside in a file, and given up when the disk is full, for what must still be written.
RESERVE_BYTES = 4 << 20


class StoreError(UniOrchError):
    """A failed use of the job database. Nothing of the change was written."""


def read_only(path: Path) -> closing[sqlite3.Connection]:
    """A connection for another thread or process, which the writer does not wait for."""
    connection = sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)
    return closing(connection)


def find_damage(path: Path) -> str:
    """Reads all of the file. Empty if it is sound."""
    try:
        with read_only(path) as db:
            (verdict,) = db.execute("PRAGMA quick_check(1)").fetchone()
    except sqlite3.DatabaseError as error:
        return str(error)
    return "" if verdict == "ok" else verdict.splitlines()[-1]


class Database:
    """The one writer's connection. The file is migrated to the newest schema when it is opened.

    ``damage`` says what is wrong with it and what to do, once a query has met that.
    """

    def __init__(self, path: Path, migrations: Sequence[str] = MIGRATIONS) -> None:
        self.path, self.damage = path, ""
        self._reserve, self._durable = path.with_suffix(".reserve"), True
        if shutil.disk_usage(path.parent).free < RESERVE_BYTES:
            self._reserve.unlink(missing_ok=True)
        try:
            with ExitStack() as unless_it_works:
                self._db = unless_it_works.enter_context(closing(sqlite3.connect(path)))
                self._migrate(migrations)
                unless_it_works.pop_all()
        except sqlite3.OperationalError as error:
            raise InputError(f"{path}: cannot open the job database ({error}); check its disk and rights") from None
        except (sqlite3.DatabaseError, DecodeError) as error:
            raise InputError(self.describe_damage(str(error))) from None
        self.is_short = True
        self.keep_reserve()

    def close(self) -> None:
        self._db.close()

    def describe_damage(self, finding: str) -> str:
        state = self.path.parent
        backup = state / AUTOMATIC_BACKUP if (state / AUTOMATIC_BACKUP / FILE_NAME).exists() else "BACKUP"
        return (
            f"{self.path}: the job database is damaged ({finding:.200}); stop the head and run 'uniorch restore "
            f"{backup} --state {state}', or move {FILE_NAME}* away to start with no jobs"
        )

    def rows(self, query: str, values: Any = ()) -> list[Any]:
        with self.explained():
            return self._db.execute(query, values).fetchall()

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise StoreError(f"{self.path}: cannot be written ({error}); free some space on the head") from None
        except (sqlite3.DatabaseError, DecodeError) as error:
            if isinstance(error, sqlite3.ProgrammingError | sqlite3.IntegrityError):
                raise
            self.damage = self.describe_damage(str(error))
            raise StoreError(self.damage) from None

    @contextmanager
    def transaction(self, *, durable: bool = True, optional: bool = False) -> Iterator[sqlite3.Connection]:
        """One that is ``optional`` leaves the space of the reserve to others."""
        if optional and self.is_short:
            raise StoreError(f"{self.path}: its disk is full; free some space on the head")
        with self.explained():
            if durable != self._durable:
                self._db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
                self._durable = durable
            with self._db:
                yield self._db

    def insist(self, write: Callable[[], object]) -> bool:
        """Gives up the reserve for it if need be. Returns whether it is written."""
        for _ in range(2):
            with suppress(StoreError):
                write()
                return True
            self._reserve.unlink(missing_ok=True)
            self.is_short = True
        return False

    def keep_reserve(self) -> None:
        if self.is_short and shutil.disk_usage(self.path.parent).free > 2 * RESERVE_BYTES:
            with suppress(OSError), self._reserve.open("ab") as file:
                os.posix_fallocate(file.fileno(), 0, RESERVE_BYTES)
                self.is_short = False

    def give_back_space(self, pages: int) -> bool:
        """Shrinks the file by up to so many pages. Returns whether more could go."""
        with self.explained():
            self._db.executescript(f"PRAGMA incremental_vacuum({pages:d})")
        more = self.rows("PRAGMA auto_vacuum") == [(2,)] and self.rows("PRAGMA freelist_count") != [(0,)]
        if not more:
            self.rows("PRAGMA wal_checkpoint(PASSIVE)")
        return more

    def _migrate(self, migrations: Sequence[str]) -> None:
        version = self._db.execute("PRAGMA user_version").fetchone()[0]
        if version > len(migrations):
            raise InputError(
                f"{self.path}: has schema {version}, but this UniOrch reads up to {len(migrations)}; upgrade it"
            )
        if version and self.path.stat().st_size <= QUICK_CHECK_BYTES and (finding := find_damage(self.path)):
            raise InputError(self.describe_damage(finding))
        if not version:
            self._db.execute("PRAGMA auto_vacuum = INCREMENTAL")
        self._db.executescript(
            f"PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA journal_size_limit = {2 * RESERVE_BYTES};"
        )
        for number, script in enumerate(migrations[version:], start=version + 1):
            self._db.executescript(f"BEGIN; {script} PRAGMA user_version = {number};")
            if number in FILLS:
                FILLS[number](self._db)
            self._db.commit()
