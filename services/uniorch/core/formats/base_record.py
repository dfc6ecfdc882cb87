"""``base.json``: what a run started from, so that it resumes and exports with the same."""

from __future__ import annotations

import re
from dataclasses import asdict, dataclass, field
from typing import Any

from uniorch.core.errors import InputError
from uniorch.core.formats.files import check_format_version, read_json
from uniorch.core.formats.run_folder import OutputFolder

FORMAT_VERSION = 1

_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class BaseRecord:
    """The model before its first step.

    commits: for each hub id of the job, the commit that it meant.
    config: the model's config.json.
    weights: the fingerprint of the weights. None from scratch.
    tensors: the shape of each stored tensor, by its name.
    drawn_whole: whether the weights were drawn in one go, as release 0.1.0 drew those of a model without a plugin.
    """

    commits: dict[str, str] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    weights: str | None = None
    tensors: dict[str, list[int]] = field(default_factory=dict)
    drawn_whole: bool = False

    def write(self, run: OutputFolder) -> None:
        run.write_json(run.base_record, {"format_version": FORMAT_VERSION, **asdict(self)}, durable=True)


def read_base_record(run: OutputFolder | None) -> BaseRecord | None:
    """None for a run of release 0.1.0, and for one without a checkpoint, which starts afresh."""
    if run is None or not run.base_record.is_file() or not run.checkpoint_steps():
        return None
    document = read_json(path := run.base_record)
    check_format_version(path, document, FORMAT_VERSION)
    try:
        record = BaseRecord(**{key: document[key] for key in BaseRecord.__dataclass_fields__})
        if all(_COMMIT.fullmatch(commit) for commit in record.commits.values()):
            return record
    except (KeyError, TypeError, AttributeError):
        pass
    raise InputError(f"{path}: is damaged; restore it, or remove it to go on without a check of the base model")


def pinned_commits(run: OutputFolder | None) -> dict[str, str]:
    """By hub id."""
    record = read_base_record(run)
    return record.commits if record else {}
