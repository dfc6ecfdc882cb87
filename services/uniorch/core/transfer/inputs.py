"""The files on this machine that a job reads, and the quick marks by which two machines compare them."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from uniorch.core.data.files import Listing, list_files
from uniorch.core.errors import InputError
from uniorch.core.formats.model_folder import CONFIG, weight_candidates, weight_paths
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.job import DATA_FIELDS, Job

_SIDE_FILES = (
    *("*.json", "*.txt", "*.model", "*.py", "*.tiktoken", "*.jinja", "tokenizer.model*", "LICENSE*", "NOTICE*"),
    *("*.codes", "*.spm", "additional_chat_templates/*.jinja"),
)
_SAMPLED_BLOCKS, _BLOCK_BYTES = 8, 4096


def input_files(job: Job, names: Iterable[str] | None = None) -> dict[str, Listing]:
    """By the path or pattern that the job has, or only by these ``names``. What this machine lacks is left out."""
    wanted, found = None if names is None else set(names), dict[str, Listing]()
    for name, lister in _listers(job):
        if name.startswith("/") and (wanted is None or name in wanted):
            with suppress(InputError, OSError):
                listing, before = lister(), found.get(name, Listing(()))
                if files := {*listing.files, *before.files}:
                    left_out = {*listing.left_out, *before.left_out} - files
                    found[name] = Listing(tuple(sorted(files)), tuple(sorted(left_out)))
    return found


def input_names(job: Job) -> list[str]:
    return list(dict.fromkeys(name for name, _ in _listers(job) if name.startswith("/")))


def planning_paths(job: Job) -> list[str]:
    """The files that the planner reads."""
    paths = [job.model and f"{job.model}/{CONFIG}", job.layer_times]
    return [path for path in paths if path and path.startswith("/")]


def stamp_of(status: os.stat_result) -> str:
    """Equal on two machines only if both see the very same file. A copy has another."""
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def sample_of(descriptor: int) -> str:
    """A digest of all of a small file, and of blocks spread over a large one."""
    size, digest = os.fstat(descriptor).st_size, hashlib.sha256(b"sample")
    if size <= _SAMPLED_BLOCKS * _BLOCK_BYTES:
        digest.update(os.pread(descriptor, size, 0))
    else:
        for block in range(_SAMPLED_BLOCKS):
            digest.update(os.pread(descriptor, _BLOCK_BYTES, (size - _BLOCK_BYTES) * block // (_SAMPLED_BLOCKS - 1)))
    return digest.hexdigest()


def _listers(job: Job) -> Iterator[tuple[str, Callable[[], Listing]]]:
    if job.model:
        yield job.model, partial(_model, Path(job.model))
    for name in filter(None, (job.tokenizer, job.chat_template, job.layer_times)):
        yield name, partial(_file_or_side_files, Path(name))
    for field in DATA_FIELDS:
        for source in job.sources(field):
            yield source.path, partial(list_files, job, field, source)
    if job.inference and job.inference.run and job.inference.step:
        yield job.inference.run, partial(_run, OutputFolder(Path(job.inference.run)), job.inference.step)
    if job.factory and (module := job.factory.rpartition(":")[0]).endswith(".py"):
        yield module, partial(_factory, Path(module))


def _file_or_side_files(path: Path) -> Listing:
    return Listing(_files([path] if path.is_file() else (each for form in _SIDE_FILES for each in path.glob(form))))


def _model(folder: Path) -> Listing:
    """Of the weights, those that would be loaded. A faulty folder goes whole, so that the worker finds the fault."""
    try:
        weights = [*weight_paths(folder), *(folder / name for name in weight_candidates(folder) if "index" in name)]
    except InputError:
        weights = list(folder.iterdir())
    return Listing(_files([*_file_or_side_files(folder).files, *weights]))


def _run(run: OutputFolder, step: int) -> Listing:
    """One checkpoint, and what says how to build its model."""
    described = _files([run.saved_plan, run.base_record, *_file_or_side_files(run.model_files).files])
    return Listing((*described, *(path for path in run.checkpoint(step).iterdir() if path.is_file())))


def _factory(path: Path) -> Listing:
    """The file, and the modules and packages that it could import from its folder."""
    if not path.is_file():
        return Listing(())
    packages = (marker.parent for marker in path.parent.glob("*/__init__.py"))
    modules = [*path.parent.glob("*.py"), *(module for package in packages for module in package.rglob("*.py"))]
    return Listing((path, *(module for module in _files(modules) if os.access(module, os.R_OK))))


def _files(paths: Iterable[Path]) -> tuple[Path, ...]:
    return tuple(path for path in paths if not path.name.startswith(".") and path.is_file())
