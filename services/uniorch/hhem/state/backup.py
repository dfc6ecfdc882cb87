"""Backups of the head's state folder, which may be taken while it runs, and their restoration."""

from __future__ import annotations

import os
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from uniorch.core.errors import InputError, UniOrchError
from uniorch.core.formats.files import check_format_version, read_json, sync, write_json
from uniorch.hhem.state.database import FILE_NAME, Database, find_damage, read_only
from uniorch.rpc.state import StateFolder

FORMAT_VERSION = 1
MANIFEST = "backup.json"

_SETTINGS = ("token", "tokens.json", "tls", "teams.yaml", "gateway.yaml", "fabric.json", "factors.json", "audit.jsonl*")
_RECORDS = ("files/jobs", "uploads")
_LARGE = ("files/inputs", "files/runs")


def copy_database(path: Path, folder: Path) -> int:
    """As it is at one moment. The folder's earlier copy stays until this one is whole. Returns the number of jobs."""
    partial = folder / f".{FILE_NAME}.partial"
    with _explained(f"{path} cannot be copied to {folder}"):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)
        try:
            with read_only(path) as db:
                if db.execute("PRAGMA auto_vacuum").fetchone() == (0,):  # The copy then shrinks when it is pruned.
                    db.execute("PRAGMA auto_vacuum = INCREMENTAL")
                db.execute("VACUUM INTO ?", [str(partial)])
            with read_only(partial) as db:
                (jobs,) = db.execute("SELECT count(*) FROM jobs").fetchone()
            sync(partial)
            partial.replace(folder / FILE_NAME)
        finally:
            partial.unlink(missing_ok=True)
        write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, "taken_at": time.time()}, durable=True)
    return int(jobs)


def back_up(state: Path, folder: Path, *, with_files: bool = True) -> int:
    """The database goes first, so every job in it finds its files. The folder gets its name once it is whole."""
    if not (state / FILE_NAME).is_file():
        raise InputError(f"{state}: holds no job database; name the head's state folder with --state")
    partial = folder.with_name(f".{folder.name}.partial")
    with _explained(f"{folder} cannot be written"):
        if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
            raise InputError(f"{folder}: already exists; give a new or empty folder")
        shutil.rmtree(partial, ignore_errors=True)
        try:
            jobs = copy_database(state / FILE_NAME, partial)
            _copy_missing(state, partial, (*_SETTINGS, *_RECORDS, *(_LARGE if with_files else ())))
            partial.rename(folder)
            sync(folder.parent)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return jobs


def restore(folder: Path, state: StateFolder) -> Path | None:
    """Replaces the database, and adds the other files that the state folder lacks. A revoked token so stays revoked.

    Returns the folder to which the earlier database was moved, if there was one.
    """
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder}: is no backup; name a folder that 'uniorch backup' has written")
    check_format_version(folder / MANIFEST, read_json(folder / MANIFEST), FORMAT_VERSION)
    if finding := find_damage(folder / FILE_NAME):
        raise InputError(f"{folder / FILE_NAME}: is damaged ({finding}); name another backup")
    with _explained(f"{state.path} cannot be written"):
        state.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with state.exclusive("hhem"):
            _copy_missing(folder, state.path, (*_SETTINGS, *_RECORDS, *_LARGE))
            shutil.rmtree(staging := state.path / ".restoring", ignore_errors=True)
            staging.mkdir()
            shutil.copyfile(folder / FILE_NAME, staging / FILE_NAME)
            with closing(Database(staging / FILE_NAME)) as database, database.transaction() as db:
                db.execute("UPDATE jobs SET restored = 1 WHERE NOT ended")
            earlier = _move_away(state.path)
            (staging / FILE_NAME).replace(state.path / FILE_NAME)
            shutil.rmtree(staging)
            sync(state.path)
    return earlier


def _move_away(state: Path) -> Path | None:
    if not (files := list(state.glob(f"{FILE_NAME}*"))):
        return None
    (folder := state / f"replaced-{time.time_ns() // 10**6}").mkdir()
    for path in files:
        path.rename(folder / path.name)
    return folder


def _copy_missing(source: Path, target: Path, patterns: tuple[str, ...]) -> None:
    """A running head may remove files meanwhile, which nothing needs any more."""
    for top in (path for pattern in patterns for path in source.glob(pattern)):
        files = (Path(parent, name) for parent, _, names in os.walk(top) for name in names) if top.is_dir() else [top]
        for path in files:
            copy = target / path.relative_to(source)
            if not (path.name.endswith(".partial") or os.path.lexists(copy)):
                copy.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with suppress(FileNotFoundError):
                    shutil.copy2(path, partial := copy.with_name(f".{copy.name}.partial"))
                    sync(partial)
                    partial.rename(copy)


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UniOrchError(f"{what}: {error.strerror}; check the space and the permissions there") from None
    except sqlite3.DatabaseError as error:
        raise UniOrchError(f"{what}: {error}; check the space there, and 'uniorch health'") from None
