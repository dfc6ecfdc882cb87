"""The errand of looking at the paths that a submission names."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from uniorch.core.data.files import is_there, named_paths
from uniorch.core.formats.run_folder import LOCK, STATUS, OutputFolder
from uniorch.core.job import DATA_FIELDS, Job
from uniorch.core.resources import Script
from uniorch.hhem.errands.rights import account_of, acting_as

_PATH_FIELDS = ("model", "tokenizer", "layer_times", "factory", "source_run")


class Enclosure(NamedTuple):
    """A ``folder`` that is, or could become, a job's output, and in which a field's ``path`` lies.

    ``job_id`` is that of its status.json, if it has one.
    """

    field: str
    path: str
    folder: str
    job_id: str


def enclosures(work: Job | Script, output: str) -> list[Enclosure]:
    """With the head's own rights, since another team's output may be closed to this one."""
    named = [("output", output), *((name, getattr(work, name, None) or "") for name in _PATH_FIELDS)]
    folders: dict[str, tuple[str, str]] = {}
    sources = [work.sources(field) for field in DATA_FIELDS] if isinstance(work, Job) else []
    written, shown = {source.path for each in sources for source in each}, ""
    for field, path in itertools.chain(named, named_paths(work) if isinstance(work, Job) else ()):
        # What a pattern matches in another team's folder is not for the caller to learn.
        shown = path if path in written or field not in DATA_FIELDS else shown
        for folder in {os.path.realpath(path), os.path.normpath(path)} if path.startswith("/") else ():
            while folder and folder not in folders:
                folders[folder], folder = (field, shown), folder.rpartition("/")[0]
    return [Enclosure(*folders[folder], folder, job_id) for folder, job_id in _outputs_among(folders)]


def _outputs_among(folders: Iterable[str]) -> Iterator[tuple[str, str]]:
    """One that holds other files is no output, so naming /data as its own gives a job no claim on it."""
    for folder in folders:
        try:
            with os.scandir(folder) as entries:
                is_empty = all(entry.name.startswith(".uniorch-") for entry in entries)
        except FileNotFoundError:
            is_empty = True
        except PermissionError:
            is_empty = False
        except OSError:
            continue
        if os.access(f"{folder}/{STATUS}", os.F_OK):
            yield folder, str(OutputFolder(Path(folder)).read_status().get("job_id", ""))[:64]
        elif is_empty or os.access(f"{folder}/{LOCK}", os.F_OK):
            yield folder, ""


@dataclass(frozen=True)
class Look:
    """What the head must know of a submission's paths. A ``run`` is the folder of one that is resumed."""

    work: Job | Script
    output: str
    unix_user: str
    guarded: bool
    inputs: tuple[str, ...] = ()
    run: str = ""
    run_is_kept: bool = False
    new_folder: str = ""

    @property
    def is_needed(self) -> bool:
        return bool(self.inputs or self.run or self.new_folder or (self.guarded and self._names_paths))

    @property
    def _names_paths(self) -> bool:
        return bool(self.output) or isinstance(self.work, Job)

    def __call__(self) -> Sight:
        found, saved = enclosures(self.work, self.output) if self.guarded else [], list[int]()
        account = account_of(self.unix_user)
        with suppress(OSError), acting_as(None if self.run_is_kept else account):
            saved = OutputFolder(Path(self.run)).checkpoint_steps() if self.run else []
        with acting_as(account):
            unseen = [path for path in self.inputs if not is_there(path)]
        return Sight(found, unseen, max(saved, default=0), bool(self.new_folder) and os.path.lexists(self.new_folder))


class Sight(NamedTuple):
    enclosures: list[Enclosure]
    unseen_inputs: list[str]
    saved_step: int
    new_folder_exists: bool
