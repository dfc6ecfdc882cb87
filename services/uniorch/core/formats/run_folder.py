"""A job's output folder: what lies where, and the guard against overwriting it."""

from __future__ import annotations

import fcntl
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from uniorch.core.errors import InputError
from uniorch.core.formats.files import read_json, write_in_place, write_json

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
STATUS = "status.json"
MAX_STATUS_BYTES = 8 << 20

_CHECKPOINT = re.compile(r"step-(\d+)")
_HOLDER = re.compile(r"\.uniorch-attempt-(\d+)-([0-9a-z]+)-(.*)")
_ENDED = "ended"
LOCK = ".uniorch-lock"


class FolderBusyError(InputError):
    """Some process holds the folder's lock."""


@dataclass(frozen=True)
class Holder:
    """The attempt that may write to an output folder, as the name of its staging folder there says."""

    job_id: str
    attempt: int
    nonce: str

    @classmethod
    def new(cls, job_id: str, attempt: int) -> Holder:
        """The copies of a forked job, whose ids have a suffix, count as that job."""
        return cls(job_id.partition(".")[0], attempt, secrets.token_hex(4))

    @property
    def name(self) -> str:
        return f".uniorch-attempt-{self.attempt}-{self.nonce}-{self.job_id}"

    def is_of(self, job_id: str) -> bool:
        """Never for workers under a user's own torchrun, which have no job id."""
        return bool(job_id) and self.job_id == job_id

    def outranks(self, other: Holder) -> bool:
        return self.is_of(other.job_id) and (self.attempt, self.nonce == _ENDED) > (other.attempt, False)


@dataclass(frozen=True)
class OutputFolder:
    path: Path

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def status(self) -> Path:
        return self.path / STATUS

    @property
    def answers(self) -> Path:
        return self.path / "answers.jsonl"

    @property
    def scores(self) -> Path:
        return self.path / "scores.json"

    @property
    def inference_record(self) -> Path:
        """Says what the answers came from."""
        return self.path / "inference.json"

    @property
    def tracking(self) -> Path:
        """Holds the run's id for Weights & Biases and MLflow."""
        return self.path / "tracking.json"

    @property
    def saved_plan(self) -> Path:
        return self.path / "plan.json"

    @property
    def model_files(self) -> Path:
        """The config and tokenizer that an export needs."""
        return self.path / "model"

    @property
    def base_record(self) -> Path:
        return self.path / "base.json"

    @property
    def tokens(self) -> Path:
        return self.path / "tokens"

    @property
    def data_record(self) -> Path:
        """Says which data the job that holds the folder began with."""
        return self.path / ".uniorch-data.json"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def traces(self) -> Path:
        return self.path / "traces"

    @property
    def copies(self) -> Path:
        """Holds an output folder for each copy of a forked job."""
        return self.path / "copies"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}"

    def checkpoint_steps(self, *, incomplete: bool = False) -> list[int]:
        """Oldest first. One gets its name only when all of it is on disk, so it is ``incomplete`` only by damage."""
        found = (path for path in self.checkpoints.glob("step-*") if incomplete or (path / MANIFEST).exists())
        return sorted(int(match[1]) for path in found if (match := _CHECKPOINT.fullmatch(path.name)))

    def holders(self) -> list[Holder]:
        """Normally one, which stays after its end, so that no older attempt can come back."""
        found = (_HOLDER.fullmatch(path.name) for path in self.path.glob(".uniorch-attempt-*"))
        return [Holder(match[3], int(match[1]), match[2]) for match in found if match]

    @contextmanager
    def staged(self, target: Path) -> Iterator[Path]:
        """A place to write a file or a folder, which then replaces ``target``."""
        path = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
        try:
            yield path
            if path.is_dir():
                self.remove(target)
            path.replace(target)
        finally:
            self.remove(path)

    def write_json(self, path: Path, document: Any, *, durable: bool = False) -> None:
        write_json(path, document, durable=durable)

    def remove(self, path: Path) -> None:
        """A file, or a folder with all in it. It need not exist."""
        shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            path.unlink()

    def drop_scratch(self) -> None:
        """Removes what only an unfinished run needs."""
        for path in (self.tokens, self.copies, self.data_record, self.path / ".uniorch-hub"):
            self.remove(path)

    def check_usable(self, *, resume: bool) -> None:
        """Refuses a folder in which a run would destroy something. One whose run never took a step may be reused."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path}: is a file; give a new folder as the output")
        nearest = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise InputError(f"{self.path}: cannot write in {nearest}; choose another output folder")
        ours = (self.path / LOCK).exists() or self.checkpoint_steps()
        if resume and not ours:
            raise InputError(f"{self.path}: holds no run to resume; check the path, or leave out --resume")
        if not ours and self.path.exists() and any(not each.match(".uniorch-*") for each in self.path.iterdir()):
            raise InputError(f"{self.path}: already holds other files; give a new or empty folder as the output")
        if ours:
            self.lock().close()
        results = self.metrics, self.answers, self.scores
        if not resume and (self.checkpoint_steps() or any(path.exists() and path.stat().st_size for path in results)):
            raise InputError(f"{self.path}: already holds a run; add --resume to continue it, or give a new folder")

    def lock(self) -> IO[bytes]:
        """Makes the folder this process's own, until the returned file is closed or the process ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            return lock_file(self.path / LOCK)
        except BlockingIOError:
            raise FolderBusyError(f"{self.path}: another job is writing here; stop it, or give a new folder") from None

    def read_status(self) -> dict[str, Any]:
        with suppress(OSError, InputError):
            return read_json(self.status, MAX_STATUS_BYTES) if self.status.is_file() else {}
        return {}

    def write_status(self, status: dict[str, Any]) -> None:
        """On a full disk it goes into the space that the file has, without indentation and with less of the error."""
        document = {**status, "format_version": FORMAT_VERSION}
        try:
            self.write_json(self.status, document)
        except OSError:
            for change in ({}, {"workers": [], "error": str(status.get("error", ""))[:500]}):
                with suppress(OSError):
                    write_in_place(self.status, json.dumps(document | change, separators=(",", ":")))
                    return
            raise

    def mark(self, job_id: str, state: str, *, attempt: int = 0, overrule: bool = False, **details: Any) -> None:
        """Corrects the status of a job whose workers are gone. One that has succeeded stays so, unless overruled.

        With their ``attempt``, it does nothing if a newer one has begun, and shuts out any of them that still lives.
        """
        holders = [each for each in self.holders() if each.is_of(job_id)]
        if attempt and any(each.attempt > attempt for each in holders):
            return
        for holder in holders if attempt else ():
            with suppress(OSError):
                ended = self.path / replace(holder, attempt=attempt, nonce=_ENDED).name
                (self.path / holder.name).rename(ended)
                for leftover in () if ended.is_symlink() else ended.glob("save-*"):
                    shutil.rmtree(leftover, ignore_errors=True)
        status = self.read_status() or ({"job_id": job_id, "attempt": 0, "workers": []} if holders else {})
        if status.get("job_id") == job_id and (overrule or state == "succeeded" or status.get("state") != "succeeded"):
            with suppress(OSError):
                self.write_status({**status, "state": state, **details})


def lock_file(path: Path) -> IO[bytes]:
    """Raises BlockingIOError if another holds it."""
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise
    except OSError:
        pass  # Some cluster file systems are mounted without locks.
    return file
