"""From what a user wrote to a job's keys: applies the overrides, and makes the paths absolute."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from uniorch.core.errors import InputError
from uniorch.core.formats.data_kinds import kind_of
from uniorch.core.formats.files import check_size
from uniorch.core.formats.schema import Location, normalise_key
from uniorch.core.job_keys.overrides import Override

BYTE_TOKENIZER = "bytes"
DATA_FIELDS = ("data", "eval_data")
TRACKERS = ("wandb", "mlflow")

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_PATH_FIELDS = ("model", "tokenizer", "chat_template", "layer_times", "factory", *DATA_FIELDS)
_RIVALS: dict[str | int, str] = {
    "steps": "epochs",
    "epochs": "steps",
    "eval_data": "eval_fraction",
    "eval_fraction": "eval_data",
}


def overridden(document: dict[str, Any], changes: Sequence[Override]) -> dict[str, Any]:
    """A key that is set takes the place of its rival in the file. A path is first looked for where the user is."""
    for change in changes:
        key, rest = change.location[0], change.location[1:]
        check_size(change.flag, change.value)
        if key in _RIVALS and change.value is not None and all(each.location[0] != _RIVALS[key] for each in changes):
            document = {name: value for name, value in document.items() if normalise_key(name) != _RIVALS[key]}
        if key in _PATH_FIELDS and all(part == "path" or isinstance(part, int) for part in rest):
            change = replace(change, value=_from_here(change.value))
        document = change.applied(document, _widened)
    return document


def _from_here(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_from_here, value))
    if isinstance(value, dict):
        return {key: _from_here(each) if normalise_key(key) == "path" else each for key, each in value.items()}
    if isinstance(value, str) and "\0" not in value and value.lower() != BYTE_TOKENIZER:
        file = value.rpartition(".py:")[0] + ".py" if ".py:" in value else value
        if os.path.exists(file) or any(glob.iglob(file, recursive=True)):  # noqa: PTH110, PTH207 (they never raise)
            return str(Path.cwd() / value)
    return value


def _widened(location: Location, value: Any) -> Any:
    if location[:1] and location[0] in DATA_FIELDS and isinstance(value, str) and "path" not in location:
        return {"path": value}
    return {} if len(location) == 1 and location[0] in TRACKERS and isinstance(value, bool) else value


def _names_a_file(path: Path) -> bool:
    return kind_of(path) is not None or path.suffix.lower() in (".jinja", ".j2")


def absolute_paths(job: Any, folder: Path) -> dict[str, Any]:
    """The values of those of a job's keys that name files, which are relative to ``folder``."""
    source = job.source

    def located(value: str) -> Path:
        try:
            path = folder / Path(value).expanduser()
            windows = folder / value.replace("\\", "/")
            return (windows if windows.exists() and not path.exists() else path).resolve()
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(f"{source}: '{value:.200}' is not a usable path ({error}); correct it") from None

    def path_or_hub_id(value: str) -> str:
        """Only org/name can be a hub id, and only if it does not look like a path that is not there yet."""
        path = located(value)
        if path.exists():
            return str(path)
        if "://" in value:
            raise InputError(f"{source}: '{value:.200}' is an address; download it, or give a hub id such as org/name")
        if "/" in value and _HUB_ID.fullmatch(value) and not (path.parent.exists() or _names_a_file(path)):
            return value
        if glob.escape(value) != value and path.is_relative_to(base := folder.resolve()):
            return str(Path(glob.escape(str(base)), path.relative_to(base)))  # The job's folder is no pattern.
        return str(path)

    def with_paths(data: Any) -> Any:
        if isinstance(data, tuple):
            return tuple(map(with_paths, data))
        return (
            path_or_hub_id(data) if isinstance(data, str) else data.model_copy(update={"path": with_paths(data.path)})
        )

    paths = {field: with_paths(value) for field in DATA_FIELDS if (value := getattr(job, field))}
    if job.chat_template:
        if "{{" in job.chat_template or "{%" in job.chat_template:
            raise job.error("chat_template", "holds a template's text; save that as a file, and name the file")
        paths["chat_template"] = path_or_hub_id(job.chat_template)
    if job.layer_times:
        paths["layer_times"] = str(located(job.layer_times))
    for field in ("model", "tokenizer"):
        if (value := getattr(job, field)) and (field, value.lower()) == ("tokenizer", BYTE_TOKENIZER):
            paths[field] = BYTE_TOKENIZER
        elif value:
            path = located(value)
            if path.is_dir():
                paths[field] = str(path)
            elif path.exists():
                raise job.error(field, f"{path} is a file; name the folder that holds it")
            elif not _HUB_ID.fullmatch(value):
                raise job.error(field, f"there is no folder {path}; give a folder or a hub id such as org/name")
    if job.factory:
        module, _, function = job.factory.rpartition(":")
        if not module or not function.isidentifier():
            raise job.error("factory", "should read 'file.py:function' or 'package.module:function'")
        if module.endswith(".py"):
            if not located(module).is_file():
                raise job.error("factory", f"there is no file {located(module)}; paths are relative to the job file")
            paths["factory"] = f"{located(module)}:{function}"
    return paths
