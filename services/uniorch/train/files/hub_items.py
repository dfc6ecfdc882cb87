"""What a job names on the Hugging Face hub, and its way from a node that can download it to one that cannot."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from uniorch.core.data.cache import digest_of
from uniorch.core.data.hub_files import adopt_hub_files, hub_files
from uniorch.core.errors import InputError
from uniorch.core.formats.files import link_or_copy, read_json, write_json
from uniorch.core.formats.hub import Commits, check_weights_at_hand, local_folder
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.formats.stand_ins import add_finder
from uniorch.core.job import DataSource, Job
from uniorch.train.files.access import home
from uniorch.train.files.head_link import say

RELAYED = ".uniorch-hub"

# So that a later attempt asks the hub nothing.
_usable: set[Path] = set()


class HubItem(ABC):
    """It lies in a folder of the run's home once a node has passed it on. An index marks that as complete."""

    def __init__(self, name: str, subject: Any, origin: OutputFolder) -> None:
        self._name = name
        self._folder = origin.path / RELAYED / digest_of(subject)[:16]
        self._index = self._folder.with_suffix(".json")

    @abstractmethod
    def download(self) -> dict[str, Path]:
        """Its files, by the names that they take in the home."""

    def is_usable(self) -> bool:
        """Whether rank 0 has what it needs of it to claim the run."""
        if self._folder not in _usable:
            try:
                self._check()
            except InputError:
                return False
            _usable.add(self._folder)
        return True

    def pass_on(self) -> None:
        home().bring(self._index)
        if self._index.exists():
            return
        files = self.download()
        for name, path in files.items():
            (target := self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            link_or_copy(path.resolve(), target)
        home().send(self._folder, keep=False)
        write_json(self._index, {"files": list(files)}, durable=True)
        home().send(self._index)

    def receive(self) -> bool:
        """False if no node has passed it on."""
        home().bring(self._index)
        if not self._index.exists():
            return False
        say(f"This node cannot download {self._name}, so it uses the files that another has downloaded")
        home().bring(self._folder)
        self._adopt(read_json(self._index)["files"])
        return True

    @abstractmethod
    def _check(self) -> None: ...

    @abstractmethod
    def _adopt(self, names: list[str]) -> None: ...


class HubModel(HubItem):
    """A model, a tokenizer or a template. Only of the first are the weights taken."""

    def __init__(self, job: Job, field: str, commits: Commits, origin: OutputFolder) -> None:
        super().__init__(name := getattr(job, field), [name, name == job.model], origin)
        self._job, self._commits = job, commits
        self._field = "model" if name == job.model else field

    def download(self) -> dict[str, Path]:
        folder = local_folder(self._job, self._field, weights=self._field == "model", commits=self._commits)
        return {path.relative_to(folder.parent).as_posix(): path for path in folder.rglob("*") if path.is_file()}

    def _check(self) -> None:
        local_folder(self._job, self._field, weights=False, commits=self._commits)
        if self._field == "model":
            check_weights_at_hand(self._job, self._commits)

    def _adopt(self, names: list[str]) -> None:
        commit = names[0].partition("/")[0]
        add_finder({self._name: self._folder / commit}.get)


class HubData(HubItem):
    def __init__(self, job: Job, field: str, source: DataSource, origin: OutputFolder) -> None:
        super().__init__(source.path, [field, source.model_dump(mode="json")], origin)
        self._job, self._field, self._source = job, field, source

    def download(self) -> dict[str, Path]:
        files = hub_files(self._job, self._field, self._source, download=True).files
        root = os.path.commonpath([file.parent for file in files])
        return {file.relative_to(root).as_posix(): file for file in files}

    def _check(self) -> None:
        self.download()

    def _adopt(self, names: list[str]) -> None:
        adopt_hub_files(self._field, self._source, [self._folder / name for name in names])
