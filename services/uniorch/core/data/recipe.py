"""All that decides a job's samples, from which come the cache's key and what a resumed run may not change."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from uniorch.core.data.cache import digest_of, file_digest
from uniorch.core.data.files import list_files
from uniorch.core.data.hub_files import hub_files
from uniorch.core.data.summary import Summary, source_warnings
from uniorch.core.data.tokenizer_files import read_template, stop_token_ids, tokenizer_digest
from uniorch.core.formats.base_record import pinned_commits
from uniorch.core.formats.checkpoints import newest_manifest
from uniorch.core.formats.data_kinds import compression_of, kind_of
from uniorch.core.formats.files import read_json
from uniorch.core.formats.hub import check_weights_at_hand, local_folder, read_config
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.job import BYTE_TOKENIZER, DATA_FIELDS, DataSource, Job

MAX_REPEATS = 10_000
MAX_CONTEXT = 1 << 20

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len")
_AS_RELEASED = "as_released"
# A checkpoint of format version 1 had none of these. It has no digest of its tokenizer either, but has a copy.
_VERSION_1 = {"data.columns": None, "data.weight": None, "eval_fraction": None, "chat_template": None}
_CHANGES = {
    "data": "the file has changed since",
    "chat_template": "the template has changed since",
    "tokenizer": "the tokenizer or its chat template has changed since",
}


@dataclass(frozen=True)
class Part:
    """A source with its files. An epoch has each of its samples ``repeats`` times."""

    source: DataSource
    files: tuple[str, ...]
    left_out: tuple[str, ...]
    repeats: float


@dataclass(frozen=True)
class Recipe:
    """``parts`` are by field. ``tokenizer`` is a folder, or None for the byte tokenizer.

    ``as_released`` marks a run that began with a checkpoint of format version 1, whose text is cut as it was then.
    """

    job: Job
    parts: dict[str, tuple[Part, ...]]
    model: str
    tokenizer: str | None
    template: str | None
    template_stops: tuple[str, ...]
    as_released: bool

    @classmethod
    def of(cls, job: Job, run: OutputFolder | None = None, *, download: bool = True) -> Recipe:
        """For a new run, or for the ``run`` that is resumed."""
        parts = {field: tuple(_parts(job, field, download)) for field in DATA_FIELDS if job.sources(field)}
        return cls._with_parts(job, run, parts)

    @classmethod
    def recalled(cls, job: Job, run: OutputFolder, record: Mapping[str, Any]) -> Recipe:
        """As it was when ``record`` was made, whatever has become of the data's files. Its samples cannot be made."""
        recipe = cls._with_parts(job, run, TypeAdapter(dict[str, tuple[Part, ...]]).validate_python(record["parts"]))
        vars(recipe).update(identity=record["identity"], key=record["key"])  # The cached properties.
        return recipe

    def record(self) -> dict[str, Any]:
        return {"parts": self.document()["parts"], "identity": self.identity, "key": self.key}

    @classmethod
    def _with_parts(cls, job: Job, run: OutputFolder | None, parts: dict[str, tuple[Part, ...]]) -> Recipe:
        commits = pinned_commits(run)
        read_config(job, commits)
        if run:
            check_weights_at_hand(job, commits)
        model = local_folder(job, "model", weights=False, commits=commits)
        as_released = bool(run and (saved := _saved_identity(run)) and saved.get(_AS_RELEASED, True))
        tokenizer = None
        if run and as_released and run.model_files.is_dir():
            tokenizer = str(run.model_files.absolute())
        elif job.tokenizer != BYTE_TOKENIZER:
            tokenizer = str(local_folder(job, "tokenizer", weights=False, commits=commits) if job.tokenizer else model)
        template, stops = read_template(job, commits)
        return cls(job, parts, str(model), tokenizer, template, tuple(stops), as_released)

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> Recipe:
        return TypeAdapter(cls).validate_python(document)

    def document(self) -> dict[str, Any]:
        return TypeAdapter(Recipe).dump_python(self, mode="python", exclude={"job": {"lengths"}})

    @property
    def files(self) -> list[Path]:
        return [Path(file) for parts in self.parts.values() for part in parts for file in part.files]

    @property
    def stop_token_ids(self) -> list[int]:
        return sorted(
            {each for folder in (self.model, self.tokenizer) if folder for each in stop_token_ids(Path(folder))}
        )

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What a checkpoint records, so that a change can be refused by name."""
        parts = self.parts.get("data", ())
        digests = [[self._digests[file] for file in part.files] for part in parts]
        return {
            "data": digests[0][0] if list(map(len, digests)) == [1] else digest_of(digests),
            "data.columns": [part.source.columns for part in parts] if any(p.source.columns for p in parts) else None,
            "data.weight": [part.repeats for part in parts] if any(part.repeats != 1 for part in parts) else None,
            "eval_fraction": self.job.eval_fraction or None,
            "chat_template": self.template and digest_of(self.template),
            "tokenizer": self.tokenizer and tokenizer_digest(Path(self.tokenizer), with_templates=not self.template),
            _AS_RELEASED: self.as_released,
        }

    @cached_property
    def key(self) -> str:
        """Names the samples in the cache. It holds no path, so a copy of the data finds them too."""

        def described(part: Part) -> list[Any]:
            files = [[self._digests[file], kind_of(Path(file)), compression_of(Path(file))] for file in part.files]
            return [files, part.source.columns]

        config = read_json(Path(self.model, "config.json"))
        return digest_of(
            [
                self.identity,
                {field: list(map(described, parts)) for field, parts in self.parts.items()},
                [config.get(name) for name in ("model_type", "vocab_size", "text_config", "tokenizer_class")],
                [self.job.sequence_length, self.stop_token_ids, self.template_stops],
                _software(),
                *(
                    [self.job.inference.chat, context_tokens(config)]
                    if self.job.generates and self.job.inference
                    else []
                ),
            ]
        )

    def check_unchanged(self, run: OutputFolder) -> None:
        """Refuses data, a template, weights or a held-out split other than those of the run's newest checkpoint."""
        if saved := _saved_identity(run):
            check_identity(self.job, run, {**_VERSION_1, **saved}, self.identity)

    def warnings(self, summary: Summary) -> Iterator[str]:
        for field, parts in self.parts.items():
            for part, counts in zip(parts, summary.counts[field], strict=True):
                yield from source_warnings(part.source.path, counts, part.left_out, self.job.sequence_length)

    @cached_property
    def _digests(self) -> dict[str, str]:
        return {str(file): file_digest(file) for file in set(self.files)}


def context_tokens(config: Mapping[str, Any]) -> int:
    """The most tokens that a prompt and its answer may have together, by the model's config.json.

    The figure in a config whose rotary embeddings are scaled may be the one from before.
    """
    text = config.get("text_config") or config
    stated = next((text[key] for key in _CONTEXT_KEYS if isinstance(text.get(key), int) and text[key] > 0), MAX_CONTEXT)
    rope = text.get("rope_scaling") or text.get("rope_parameters")
    if isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) in ("linear", "dynamic", "yarn"):
        with suppress(KeyError, TypeError, ValueError, OverflowError):  # Building the model says what is wrong.
            stated = max(stated, int(float(rope["factor"]) * rope.get("original_max_position_embeddings", stated)))
    return min(stated, MAX_CONTEXT)


def check_identity(job: Job, run: OutputFolder, saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    for field, value in now.items():
        if (before := saved.get(field, value)) != value:
            change = _CHANGES.get(field) or f"was {'not set' if before is None else before} at"
            raise job.error(
                field,
                f"{change} the checkpoint in {run.path}; restore it, or export the model and start a new run from that",
            )


def _saved_identity(run: OutputFolder) -> dict[str, Any]:
    return (newest_manifest(run) or {}).get("identity", {})


def _parts(job: Job, field: str, download: bool) -> Iterator[Part]:
    """Weights below 1 are scaled up, so that no sample is left out of an epoch."""
    sources = job.sources(field)
    unit = min(1.0, *(source.weight for source in sources))
    for source in sources:
        if (repeats := round(source.weight / unit, 9)) > MAX_REPEATS:
            raise job.error(
                field, f"weight: would repeat {source.path} more than {MAX_REPEATS:,} times; bring the weights closer"
            )
        found = hub_files(job, field, source, download=download) if source.is_on_hub else list_files(job, field, source)
        yield Part(source, tuple(map(str, found.files)), tuple(map(str, found.left_out)), repeats)


@cache
def _software() -> list[str]:
    """Another release of the libraries, or of our own code for data, may make other samples."""
    versions = []
    for name in ("transformers", "tokenizers"):
        with suppress(metadata.PackageNotFoundError):
            versions.append(metadata.version(name))
    code = sorted((Path(__file__).parents[2] / "train" / "data").rglob("*.py"))
    return [*versions, hashlib.sha256(b"".join(map(Path.read_bytes, code))).hexdigest()]
