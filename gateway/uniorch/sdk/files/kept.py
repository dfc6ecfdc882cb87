"""The note in an output folder that the head keeps its run, and the note of how this user reached that head."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from uniorch.core.errors import InputError
from uniorch.core.formats.files import check_format_version, read_json, write_json
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.host.folders import cache_folder
from uniorch.core.transfer.names import KEPT_NOTE

FORMAT_VERSION = 1


@dataclass(frozen=True)
class KeptRun:
    """``earlier_job_id`` is the one in the folder's status when the job was submitted.

    ``fetched`` means that the job has ended, and that the folder has all of its run. Without
    ``keep_checkpoints``, it keeps as many as the head.
    """

    job_id: str
    request_id: str
    keep_checkpoints: int | None
    earlier_job_id: str = ""
    fetched: bool = False

    @classmethod
    def of(cls, folder: Path) -> KeptRun | None:
        """None also if another job has trained in the folder since."""
        if not (path := folder / KEPT_NOTE).is_file():
            return None
        check_format_version(path, document := read_json(path), FORMAT_VERSION)
        with suppress(ValidationError):
            kept = TypeAdapter(cls).validate_python(document)
            if re.fullmatch(r"\w{1,64}", kept.job_id):
                trained_by = OutputFolder(folder).read_status().get("job_id", kept.job_id)
                return kept if trained_by in (kept.job_id, kept.earlier_job_id) else None
        raise InputError(f"{path}: is damaged; remove it to go on with the files that the folder has")

    def write(self, folder: Path) -> None:
        write_json(folder / KEPT_NOTE, {"format_version": FORMAT_VERSION, **asdict(self)}, durable=True)


def remember_way(job_id: str, way: dict[str, str]) -> None:
    """It is not in the run's folder, since a stranger's folder could then direct this user's token elsewhere."""
    with suppress(OSError):
        _way_path(job_id).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_json(_way_path(job_id), way)


def way_to(job_id: str) -> dict[str, str]:
    """The flags with which the job was submitted: an address and paths, but no token."""
    with suppress(InputError):
        return read_json(_way_path(job_id))
    return {}


def _way_path(job_id: str) -> Path:
    return cache_folder() / "heads" / f"{job_id}.json"
