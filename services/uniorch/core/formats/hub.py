"""Finds a model's files, in a folder or on the Hugging Face hub."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from uniorch.core.errors import InputError
from uniorch.core.formats.files import read_json
from uniorch.core.job import Job


def read_config(job: Job) -> dict[str, Any]:
    """The model's config.json. Nothing else is downloaded."""
    assert job.model is not None
    if Path(job.model).is_absolute():
        path = Path(job.model, "config.json")
        if not path.is_file():
            raise job.error("model", f"{job.model} holds no config.json; name a folder written by save_pretrained")
    else:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        with from_hub(job, "model", job.model):
            cached = try_to_load_from_cache(job.model, "config.json")
            path = Path(cached if isinstance(cached, str) else hf_hub_download(job.model, "config.json"))
    config = read_json(path)
    if not isinstance(config.get("model_type"), str):
        raise job.error("model", f'{path} has no "model_type"; add one, such as "llama"')
    return config


def local_folder(job: Job, field: str, *, weights: bool) -> Path:
    """The folder with the files of the job's ``model``, ``tokenizer`` or ``chat_template``, downloaded if need be."""
    name: str = getattr(job, field)
    if Path(name).is_absolute():
        return Path(name)
    from huggingface_hub import snapshot_download

    def fetch(*patterns: str) -> Path:
        return Path(snapshot_download(name, allow_patterns=list(patterns), ignore_patterns=["*/*"]))

    with from_hub(job, field, name):
        folder = fetch("*.json", "*.txt", "*.model", "*.jinja", *(["model*.safetensors"] if weights else []))
        if weights and not any(folder.glob("*.safetensors")):
            folder = fetch("pytorch_model*.bin")
        return folder


@contextmanager
def from_hub(job: Job, field: str, name: str) -> Iterator[None]:
    """Turns a failure to fetch ``name`` into an input error."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The hub's client raises whatever its HTTP library does.
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise job.error(
            field,
            f"'{name}' is not a folder beside the job file, and the Hugging Face hub did not supply it "
            f"({reason:.160}); check the name and the network, or run 'hf auth login' if it is gated",
        ) from None
