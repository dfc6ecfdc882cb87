"""The files that a source of data names on this machine: itself, those of a folder's split, or a glob's matches."""

from __future__ import annotations

import glob
import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from uniorch.core.errors import InputError, suggest
from uniorch.core.formats.data_kinds import KINDS, kind_of
from uniorch.core.formats.files import explained
from uniorch.core.formats.run_folder import LOCK
from uniorch.core.formats.stand_ins import located
from uniorch.core.job import DATA_FIELDS, DataSource, Job

MAX_FILES = 100_000
MISSING_DATA = "is missing; name a file, a folder, a glob or a hub id"

_KNOWN_KINDS = f"{', '.join(KINDS)} (text formats also as .gz or .zst)"
_NOT_DATA = {"readme.md", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
# The words by which the hub, too, knows a split's files.
_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}


@dataclass(frozen=True)
class Listing:
    """A source's files in the order of reading, and those beside them that are not read."""

    files: tuple[Path, ...]
    left_out: tuple[Path, ...] = ()


def list_files(job: Job, field: str, source: DataSource) -> Listing:
    path = located(source.path)
    if source.subset or source.revision:
        key = "subset" if source.subset else "revision"
        raise job.error(field, f"{key}: is for a data set on the hub, and {path} is none; remove it")
    with explained(path):
        found = _candidates(job, field, path)
        if not found and not path.is_dir():
            raise job.error(
                field, f"there is no file {path}; paths are relative to the job file, and a hub id reads org/name"
            )
        known = [file for file in found if kind_of(file)]
        if not known:
            problem = "holds no data file" if path.is_dir() else "unknown kind of data"
            raise InputError(f"{path}: {problem}; save the rows as one of {_KNOWN_KINDS}")
        if path.is_dir():
            known = _of_split(job, field, source, known, path)
        elif source.split and source.split.lower() != "train":
            raise job.error(field, f"split: {path} has no splits, as a folder or a hub id has; remove the key")
    return Listing(tuple(known), tuple(sorted(set(found) - set(known))))


def check_data_exists(job: Job, *, elsewhere: bool = False) -> None:
    """The checks that need no package. With ``elsewhere``, a path may be on other machines alone."""
    if job.lacks_data:
        raise job.error("data", MISSING_DATA)
    for field in DATA_FIELDS:
        for source in job.sources(field):
            if source.is_on_hub or (elsewhere and not os.access(source.path, os.F_OK)):
                continue
            with explained(Path(source.path)):
                if not any(file.stat().st_size for file in list_files(job, field, source).files):
                    raise InputError(f"{source.path}: holds no data; add text or rows")


def is_there(path: str) -> bool:
    """Whether a path or a glob names anything. One that may not be looked at is given the benefit of the doubt."""
    try:
        Path(path).stat()
    except PermissionError:
        pass
    except OSError:
        return any(glob.iglob(path, recursive=True))  # noqa: PTH207 (the pattern is absolute)
    return True


def named_paths(job: Job) -> Iterator[tuple[str, str]]:
    """Each path that the job's data and template may be read from, with the field that names it."""
    if job.chat_template:
        yield "chat_template", job.chat_template
    for field in DATA_FIELDS:
        for source in job.sources(field):
            yield field, source.path
            with suppress(OSError):
                files = [] if source.is_on_hub else _candidates(job, field, Path(source.path))
                yield from ((field, str(file)) for file in files)


def choose_split(job: Job, field: str, source: DataSource, splits: Collection[str]) -> str:
    """The split that the source names, or else the one that its field suggests."""
    is_for_training = field == "data" and not (job.inference and job.samples_field == field)
    wanted = [source.split] if source.split else ["train"] if is_for_training else ["validation", "test"]
    for name in wanted:
        for split in splits:
            if _usual_name(split) == _usual_name(name):
                return split
    if not source.split and len(splits) == 1 and _usual_name(only := min(splits)) not in _SPLIT_WORDS:
        return only
    remedy = suggest(source.split, splits) if source.split else f"set split to one of: {', '.join(sorted(splits))}"
    raise job.error(field, f"split: {source.path} has no split '{wanted[0]}'; {remedy}")


def _usual_name(word: str) -> str:
    return next((split for split, words in _SPLIT_WORDS.items() if word.lower() in words), word.lower())


def _of_split(job: Job, field: str, source: DataSource, files: list[Path], folder: Path) -> list[Path]:
    """A split's files have its name as a word of their own name, or of a folder that they are in."""
    asked = _usual_name(source.split or "")
    parts = {file.relative_to(folder).parts[0].lower().split(".")[0] for file in files}
    if exact := [file for file in files if file.relative_to(folder).parts[0] == source.split]:
        return exact  # As save_to_disk writes splits, whose names may be "train" and "train_sft".
    words = [asked] if asked and asked not in _SPLIT_WORDS else itertools.chain(*_SPLIT_WORDS.values())
    named = re.compile(rf"(?<![a-z])({'|'.join(map(re.escape, words))})(?![a-z])")
    splits: dict[str, list[Path]] = {}
    for file in files:
        name = file.relative_to(folder).as_posix().lower()
        # The innermost name counts: training-data/test.csv is for testing.
        found = next(filter(None, map(named.search, reversed(name.split("/")))), None)
        splits.setdefault(_usual_name(found[1]) if found else "", []).append(file)
    if unnamed := splits.pop("", None):
        if not splits and asked in ("", "train"):
            return unnamed
        if not splits:
            raise job.error(field, f"split: no file in {folder} is named for '{source.split}'; {suggest(asked, parts)}")
        splits.setdefault("train", unnamed)
    return splits[choose_split(job, field, source, splits)]


def _candidates(job: Job, field: str, path: Path) -> list[Path]:
    """Sorted by name. A path that exists is never a pattern."""
    if path.is_file():
        return [path]
    found: Iterable[Path]
    if path.is_dir():
        found = _walk(path)
    else:
        matches = map(Path, glob.iglob(str(path), recursive=True))  # noqa: PTH207 (the pattern is absolute)
        found = (file for match in matches for file in (_walk(match) if match.is_dir() else [match]))
    files = set(itertools.islice(found, MAX_FILES + 1))
    if len(files) > MAX_FILES:
        raise job.error(field, f"{path} has more files than the limit of {MAX_FILES:,}; join them into fewer")
    own = os.path.realpath(job.source)
    return sorted((file for file in files if file.name.lower() not in _NOT_DATA and str(file) != own), key=str)


def _walk(folder: Path) -> Iterator[Path]:
    """Passes over hidden files, the output of runs, and what ``datasets`` has cached beside a saved data set."""

    def fail(error: OSError) -> None:
        raise error

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        if LOCK in names or (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        passed_over = (".", "cache-") if "state.json" in names else (".",)
        yield from (Path(parent, name) for name in names if not name.startswith(passed_over))
