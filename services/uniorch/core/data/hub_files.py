"""The files of a data set on the Hugging Face hub, downloaded into the hub's cache."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from uniorch.core.data.cache import note, recall
from uniorch.core.data.files import Listing
from uniorch.core.data.subprocess_call import call
from uniorch.core.job import DataSource, Job

_ASK_SECONDS = 10

_adopted: dict[tuple[str | None, ...], Listing] = {}


def hub_files(job: Job, field: str, source: DataSource, *, download: bool) -> Listing:
    """``datasets`` is asked which files make the split only when the repository has changed since it last was."""
    subject = _subject(field, source)
    if subject in _adopted:
        return _adopted[subject]
    noted = recall(subject)
    if noted and not all(Path(file).is_file() for file in noted["files"]):
        noted = None
    if noted is None and not download:
        raise job.error(field, f"{source.path} is not downloaded yet; 'uniorch data' does that")
    if noted is None or (download and _newest_commit(source) not in (None, noted["commit"])):
        request = {"job": job.model_dump(mode="json"), "field": field, "source": source.model_dump(mode="json")}
        noted = call("download", request)
        note(subject, noted)
    return Listing(tuple(map(Path, noted["files"])))


def adopt_hub_files(field: str, source: DataSource, files: list[Path]) -> None:
    """From now on this process takes these for the source's, which another machine has downloaded."""
    _adopted[_subject(field, source)] = Listing(tuple(files))


def _subject(field: str, source: DataSource) -> tuple[str | None, ...]:
    return field, source.path, source.split, source.subset, source.revision


def _newest_commit(source: DataSource) -> str | None:
    """None where the hub cannot be asked."""
    from huggingface_hub import HfApi

    with suppress(Exception):  # The hub's client raises whatever its HTTP library does.
        return HfApi().dataset_info(source.path, revision=source.revision, timeout=_ASK_SECONDS).sha
    return None
