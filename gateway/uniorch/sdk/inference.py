"""Makes the jobs that generate and score, from a job file, a run, a model's folder or a hub id."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from uniorch.core.data.recipe import context_tokens
from uniorch.core.errors import InputError
from uniorch.core.formats.checkpoints.best import named_step
from uniorch.core.formats.files import read_document
from uniorch.core.formats.hub import read_config
from uniorch.core.formats.run_folder import LOCK, MANIFEST, OutputFolder
from uniorch.core.formats.schema import describe_problem, normalise_key, validate
from uniorch.core.job import Job
from uniorch.core.job_keys.inference import DEFAULT_NEW_TOKENS, Inference
from uniorch.core.job_keys.overrides import Override, parse_overrides
from uniorch.core.worker_protocol import load_plan
from uniorch.sdk.arguments import path_of, words_of

# Rows are cut to this, or to the model's context, where no job gives a sequence_length.
SCORED_TOKENS = 2048

_OF_THE_MODEL = {"name", "model", "tokenizer", "chat_template", "seed", "precision", "lora"}
_OF_THE_PLACE = {"layout", "global_batch_size", "scheduling"}
_OF_THE_ROWS = {"data", "eval_fraction", "sequence_length"}

Source = str | Path


def generation_job(
    source: Source,
    prompts: Source | None = None,
    *,
    prompt: str | None = None,
    step: int | str | None = None,
    max_new_tokens: int = DEFAULT_NEW_TOKENS,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    chat: bool | None = None,
    batch_size: int | None = None,
    overrides: Sequence[str] = (),
) -> Job:
    """A job that answers the rows of ``prompts``, or one ``prompt``, into answers.jsonl in its output."""
    if (prompts is None) == (prompt is None):
        raise InputError("give either a prompt or a file of them, with --prompts")
    if prompt is not None and not (
        isinstance(prompt, str) and prompt and prompt == prompt.encode(errors="replace").decode()
    ):
        raise InputError("prompt: should be a text in UTF-8 that is not empty")
    asked = {"task": "generate", "prompt": prompt, "max_new_tokens": max_new_tokens, "temperature": temperature}
    asked |= {"top_k": top_k, "top_p": top_p, "chat": chat, "batch_size": batch_size}
    flags = [] if seed is None else [Override(("seed",), seed, "--seed")]
    flags += [] if prompts is None else [_data_flag("--prompts", prompts)]
    allowed = _OF_THE_MODEL | _OF_THE_PLACE | (set() if prompts is None else {"data"})
    job, run = _source(source, step)
    return _derived(
        job, job.model_dump(mode="json", include=allowed - {"data"}), flags, overrides, allowed, asked | run
    )


def evaluation_job(
    source: Source,
    data: Source | None = None,
    *,
    step: int | str | None = None,
    batch_size: int | None = None,
    overrides: Sequence[str] = (),
) -> Job:
    """A job that scores ``data`` into scores.json in its output. Without that, it takes the source's held-out rows."""
    job, run = _source(source, step)
    allowed = _OF_THE_MODEL | _OF_THE_PLACE | _OF_THE_ROWS
    keys = job.model_dump(mode="json", include=allowed)
    names_data = data is not None or any(each.location == ("data",) for each in _parsed(overrides))
    if names_data or job.eval_data:
        keys |= {"data": None if names_data else job.model_dump(mode="json")["eval_data"], "eval_fraction": None}
    elif job.data is None:
        raise InputError(f"{source}: has no rows to score; name some with --data")
    elif not job.eval_fraction:
        keys["data"] = [
            {**each.model_dump(), "weight": 1, "split": each.split or "train"} for each in job.sources("data")
        ]
    flags = [] if data is None else [_data_flag("--data", data)]
    return _derived(job, keys, flags, overrides, allowed, {"task": "eval", "batch_size": batch_size, **run})


def is_run(source: Source) -> bool:
    folder = Path(source)
    return os.path.isdir(folder) and ((folder / LOCK).exists() or bool(OutputFolder(folder).checkpoint_steps()))  # noqa: PTH112


def _source(source: Source, step: int | str | None) -> tuple[Job, dict[str, Any]]:
    """The job that has the source's model, and the keys of ``Inference`` that name its checkpoint."""
    path = path_of("source", source)
    if step is None and os.path.isfile(path / MANIFEST) and is_run(path.absolute().parents[1]):  # noqa: PTH113
        path, step = path.absolute().parents[1], path.absolute().name.removeprefix("step-")
    if is_run(path):
        return _of_run(OutputFolder(path.resolve()), step)
    if step is not None:
        raise InputError(f"--step: names a run's checkpoint, and {path} is not the --output folder of a run")
    if path.name == "config.json" or path.suffix in (".safetensors", ".bin", ".gguf"):
        raise InputError(f"{path}: is one of a model's files; name the folder that save_pretrained wrote")
    if os.path.isfile(path) or (path.suffix.lower() in (".yaml", ".yml", ".json") and not os.path.isdir(path)):  # noqa: PTH112, PTH113
        return _of_job_file(path), {}
    keys = {"model": str(source), "global_batch_size": 1, "name": path.absolute().name[:200]}
    job = Job.from_document(keys, lambda *problem: InputError(describe_problem(*problem)), source=str(source))
    tokens = min(SCORED_TOKENS, context_tokens(read_config(job)))
    return job.model_copy(update={"sequence_length": max(2, tokens)}), {}


def _of_job_file(path: Path) -> Job:
    """It needs no ``global_batch_size``. Its adapters are those before training, which change nothing."""
    document, _ = read_document(path)
    keys = {normalise_key(key): value for key, value in document.items()}
    replicas = keys["layout"] if isinstance(keys.get("layout"), list) else []
    samples = sum(
        each["samples"] for each in replicas if isinstance(each, dict) and isinstance(each.get("samples"), int)
    )
    job = Job.from_file(path, [] if "global_batch_size" in keys else [f"global_batch_size={max(1, samples)}"])
    return _language_model(job).model_copy(update={"lora": job.lora if job.lora and job.lora.base_bits else None})


def _of_run(run: OutputFolder, step: int | str | None) -> tuple[Job, dict[str, Any]]:
    """A run that trained all weights needs only its own files. It is planned anew."""
    number = named_step(run, step) or (run.checkpoint_steps() or run.checkpoint_steps(incomplete=True))[-1]
    job = _language_model(load_plan(run.saved_plan)[0].model_copy(update={"source": str(run.path)}))
    own = {"model": job.model if job.lora else str(run.model_files), "tokenizer": str(run.model_files)}
    unplaced = {"chat_template": None, "layout": None, "scheduling": type(job.scheduling)()}
    return job.model_copy(update=own | unplaced), {"run": str(run.path), "step": number}


def _language_model(job: Job) -> Job:
    if job.factory:
        raise job.error("factory", "makes a model of its own; only a language model can generate or be scored")
    return job


def _data_flag(flag: str, value: Source) -> Override:
    return Override(("data",), os.fspath(value) if isinstance(value, str) else str(path_of(flag, value)), flag)


def _parsed(overrides: Sequence[str]) -> list[Override]:
    return parse_overrides(words_of("overrides", overrides))


def _derived(
    job: Job,
    keys: dict[str, Any],
    flags: list[Override],
    overrides: Sequence[str],
    allowed: set[str],
    asked: dict[str, Any],
) -> Job:
    def fail(location: Any, problem: str) -> InputError:
        key, _, rest = describe_problem(location, problem).partition(": ")
        return InputError(f"--{key.replace('_', '-')}: {rest}")

    inference, changes = validate(Inference, asked, fail), _parsed(overrides)
    fixed = {"model", "lora", "tokenizer"} if inference.run else {"model"}
    for change in changes:
        if change.location[0] not in allowed - fixed:
            raise InputError(f"{change.flag}: has no effect here; set one of {', '.join(sorted(allowed - fixed))}")
    keys["scheduling"] = job.scheduling.model_dump(mode="json", exclude={"fork"}, exclude_unset=True)
    derived = Job.from_document(
        keys,
        lambda *problem: InputError(f"{job.source}: {describe_problem(*problem)}"),
        None,
        job.source,
        [*flags, *changes],
    )
    return derived.model_copy(update={"inference": inference})
