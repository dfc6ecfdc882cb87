"""Asks ``datasets`` which files of a repository on the hub make a split, and downloads those."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import datasets
from datasets.naming import filenames_for_dataset_split
from huggingface_hub import HfFileSystem, hf_hub_download

from uniorch.core.data.files import choose_split
from uniorch.core.formats.data_kinds import kind_of
from uniorch.core.formats.hub import from_hub
from uniorch.core.job import DataSource, Job


def download_split(job: Job, field: str, source: DataSource) -> dict[str, Any]:
    """The repository's commit, and the split's files on this machine. Offline, those that ``datasets`` has cached."""
    # Each of these would call a further service.
    datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    with from_hub(job, field, source.path):
        try:
            builder = datasets.load_dataset_builder(source.path, source.subset, revision=source.revision)
        except ValueError as error:
            if "config" not in str(error).lower():
                raise
            reason = " ".join(str(error).partition("Example of usage")[0].split())
            raise job.error(field, f"subset: {source.path}: {reason:.400}; set subset to one of those") from None
        if not builder.config.data_files:
            return {"commit": "", "files": _cached_files(job, field, source, builder)}
        by_split = {str(split): urls for split, urls in builder.config.data_files.items()}
        remote: list[Any] = list(map(HfFileSystem().resolve_path, by_split[choose_split(job, field, source, by_split)]))
        if other := next((file for file in remote if not kind_of(Path(file.path_in_repo))), None):
            raise job.error(field, f"{source.path} has {other.path_in_repo}, an unknown kind of data; convert it")
        files = [
            hf_hub_download(file.repo_id, file.path_in_repo, repo_type="dataset", revision=file.revision)
            for file in sorted(remote, key=lambda file: file.path_in_repo)
        ]
    return {"commit": remote[0].revision, "files": files}


def _cached_files(job: Job, field: str, source: DataSource, builder: Any) -> list[str]:
    split = builder.info.splits[choose_split(job, field, source, list(builder.info.splits))]
    return filenames_for_dataset_split(
        builder.cache_dir, builder.dataset_name, split.name, "arrow", split.shard_lengths
    )
