"""Gets a model's outline from the cache, after having it taken in a subprocess if need be."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import threading
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from uniorch.core.data.subprocess_call import run_module
from uniorch.core.family import model_families
from uniorch.core.formats.files import write_text
from uniorch.core.formats.hub import read_config
from uniorch.core.formats.outline import Finding
from uniorch.core.host.folders import cache_folder
from uniorch.core.host.plugin_loader import ENTRY_POINT_GROUP, Plugins
from uniorch.core.job import MAX_OUTLINE_CHARACTERS, Job

PACKAGES = ("torch", "transformers", "peft")

_FINDING = TypeAdapter(Finding)
# Each such process holds a copy of torch, and the jobs of a sweep all ask for the same outline.
_ONE_AT_A_TIME = threading.Lock()
_MAX_REMEMBERED = 256
_remembered: dict[Path, Finding] = {}


def subject_of(job: Job, config: Mapping[str, Any]) -> str:
    """Equal for the jobs that have one outline."""
    return _digest(config, job.lora.targets if job.lora else ())


def find_outline(job: Job, config: Mapping[str, Any]) -> Finding:
    """Refuses a model that cannot be trained. Without the packages, it takes what the job's client has found."""
    subject = subject_of(job, config)
    if missing := [name for name in PACKAGES[:2] if not importlib.util.find_spec(name)]:
        brought = _parsed(job.outline or "")
        if brought and brought.subject == subject:
            return brought
        return Finding(subject, why_not=f"{missing[-1]} is not installed where the job is planned", asked=False)
    path = cache_folder() / "outlines" / f"{_digest(subject, _versions())}.json"
    if finding := _known(path):
        return finding
    with _ONE_AT_A_TIME:
        return _known(path) or _taken(job, config, path)


def with_outline(job: Job) -> Job:
    """The job with its model's outline, for a head that cannot take one. Raises for a model that cannot be trained."""
    if job.model is None:
        return job
    config = read_config(job)
    if config["model_type"] in model_families(Plugins.installed()):
        return job
    finding = find_outline(job, config)
    text = as_text(finding)
    return job.model_copy(update={"outline": text}) if finding.asked and len(text) <= MAX_OUTLINE_CHARACTERS else job


def as_text(finding: Finding) -> str:
    return _FINDING.dump_json(finding).decode()


def _known(path: Path) -> Finding | None:
    if finding := _remembered.get(path):
        return finding
    try:
        return _parsed(path.read_bytes())
    except OSError:
        return None


def _taken(job: Job, config: Mapping[str, Any], path: Path) -> Finding:
    request = {"job": job.model_dump(mode="json"), "config": config}
    finding = _FINDING.validate_json(run_module(["uniorch.train.outline"], request, "looking at the model"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, as_text(finding))
    except OSError:
        if len(_remembered) >= _MAX_REMEMBERED:
            _remembered.clear()
        _remembered[path] = finding
    return finding


def _parsed(text: str | bytes) -> Finding | None:
    """None for one that is damaged, or from a release that wrote other fields."""
    with suppress(ValidationError):
        return _FINDING.validate_json(text)
    return None


def _versions() -> list[str]:
    """Of the libraries, and of the plugins, which may bring a family."""
    plugins = metadata.entry_points(group=ENTRY_POINT_GROUP)
    found = [f"{each.dist.name} {each.dist.version}" for each in plugins if each.dist]
    for name in ("uniorch", *PACKAGES):
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return sorted(found)


def _digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
