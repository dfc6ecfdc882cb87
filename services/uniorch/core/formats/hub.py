"""Finds a model's files, in a folder or on the Hugging Face hub."""

from __future__ import annotations

import glob
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from uniorch.core.errors import InputError
from uniorch.core.formats.config_limits import MAX_CONFIG_BYTES, check_config
from uniorch.core.formats.files import explained, read_json
from uniorch.core.formats.model_folder import (
    CONFIG,
    INDEX_SUFFIX,
    mistaken_for_model,
    shard_names,
    weight_candidates,
    weight_paths,
)
from uniorch.core.formats.stand_ins import located, stand_in
from uniorch.core.job import BYTE_TOKENIZER, Job

Commits = Mapping[str, str]

_AT_THE_TOP = ("*.json", "*.txt", "*.model", "*.py", "*.tiktoken")
_SMALL_FILES = (*_AT_THE_TOP, "*.jinja", "tokenizer.model*", "LICENSE*", "NOTICE*")

log = logging.getLogger(__name__)


def hub_fields(job: Job) -> list[str]:
    """Those of ``model``, ``tokenizer`` and ``chat_template`` that name a hub id."""
    names = {field: getattr(job, field) for field in ("model", "tokenizer", "chat_template")}
    return [
        field for field, name in names.items() if name not in (None, BYTE_TOKENIZER) and not Path(name).is_absolute()
    ]


def read_config(job: Job, commits: Commits | None = None) -> dict[str, Any]:
    """The model's config.json. Nothing else is downloaded."""
    assert job.model is not None
    if Path(job.model).is_absolute():
        with explained(Path(job.model)):
            path = _checked_folder(job) / CONFIG
    elif relayed := _relayed(job.model, (commits or {}).get(job.model)):
        path = relayed / CONFIG
    else:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        with from_hub(job, "model", job.model):
            commit = (commits or {}).get(job.model)
            cached = try_to_load_from_cache(job.model, CONFIG, revision=commit)
            path = Path(cached if isinstance(cached, str) else hf_hub_download(job.model, CONFIG, revision=commit))
    config = read_json(path, MAX_CONFIG_BYTES)
    check_config(job, config)
    if not isinstance(config.get("model_type"), str):
        raise job.error("model", f'{path} has no "model_type"; add one, such as "llama"')
    return config


def local_folder(job: Job, field: str, *, weights: bool, commits: Commits | None = None) -> Path:
    """The folder with the files of the job's ``model``, ``tokenizer`` or ``chat_template``, downloaded if need be.

    That of a hub id is named after its commit, which ``commits`` may pin. The hub is not asked for pinned weights
    that are in the cache.
    """
    name: str = getattr(job, field)
    if Path(name).is_absolute():
        return _checked_folder(job) if weights else located(name)
    commit = (commits or {}).get(name)
    if (relayed := _relayed(name, commit)) and (not weights or _has_weights(relayed)):
        return relayed
    with from_hub(job, field, name):
        if weights and commit and (cached := _cached_folder(name, commit)) and _has_weights(cached):
            return cached
        try:
            folder = _download(name, commit, weights=weights)
        except InputError:
            raise
        except Exception as error:  # The cache may hold all that matters, though not all that we would take.
            if (cached := _cached_folder(name, commit)) is None:
                raise
            if weights and not _has_weights(cached):
                raise _without_weights(job, f"the hub did not supply them ({_reason(error):.160})") from None
            log.warning("%s is taken as the cache has it, which may not be all of it (%.160s)", name, _reason(error))
            return cached
    if weights and not weight_paths(folder):
        raise _without_weights(job, "the hub has none as safetensors or pytorch_model.bin, or is out of reach")
    return folder


def check_weights_at_hand(job: Job, commits: Commits) -> None:
    """Refuses a model whose weights cannot be had, as far as that shows without a download."""
    if "model" in hub_fields(job):
        from huggingface_hub import constants

        if not constants.HF_HUB_OFFLINE:
            return
    weight_paths(local_folder(job, "model", weights=True, commits=commits))


@contextmanager
def from_hub(job: Job, field: str, name: str) -> Iterator[None]:
    """Turns a failure to fetch ``name`` into an input error."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The hub's client raises whatever its HTTP library does.
        raise job.error(
            field,
            f"'{name}' is not a folder beside the job file, and the Hugging Face hub did not supply it "
            f"({_reason(error):.160}); check the name and the network, or run 'hf auth login' if it is gated",
        ) from None


def _relayed(name: str, commit: str | None) -> Path | None:
    """The files of a hub id that another node has downloaded for this one."""
    folder = stand_in(name)
    return folder if folder and commit in (None, folder.name) else None


def _checked_folder(job: Job) -> Path:
    folder = located(str(job.model))
    if not job.source_run and (mistake := mistaken_for_model(folder)):
        raise job.error("model", f"{folder} {mistake}")
    if not (folder / CONFIG).is_file():
        raise job.error("model", f"{folder} holds no config.json; name a folder written by save_pretrained")
    return folder


def _download(name: str, commit: str | None, *, weights: bool) -> Path:
    """Of the weights, only the files that from_pretrained would choose."""
    from huggingface_hub import snapshot_download

    below = [f"*/{pattern}" for pattern in _AT_THE_TOP]
    folder = Path(snapshot_download(name, revision=commit, allow_patterns=list(_SMALL_FILES), ignore_patterns=below))

    def fetch(*files: str) -> None:
        if absent := [glob.escape(file) for file in files if not (folder / file).is_file()]:
            snapshot_download(name, revision=folder.name, allow_patterns=[CONFIG, *absent])  # One must match.

    for candidate in weight_candidates(folder) if weights else ():
        if not candidate.endswith(INDEX_SUFFIX):
            fetch(candidate)
        elif (folder / candidate).is_file():
            fetch(*shard_names(folder / candidate))
        if (folder / candidate).is_file():
            break
    return folder


def _cached_folder(name: str, commit: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = (try_to_load_from_cache(name, file, revision=commit) for file in (CONFIG, "tokenizer_config.json"))
    return next((Path(path).parent for path in found if isinstance(path, str)), None)


def _has_weights(folder: Path) -> bool:
    with suppress(InputError):
        return bool(weight_paths(folder))
    return False


def _without_weights(job: Job, reason: str) -> InputError:
    return job.error(
        "model",
        f"the weights of '{job.model}' are not in the cache, and {reason}; fetch them with 'hf download {job.model}', "
        "or train from scratch by naming a folder that holds its config.json alone",
    )


def _reason(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
