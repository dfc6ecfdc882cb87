"""``inference.json``: all that decides a job's answers, so that only the same job goes on with them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from uniorch.core.data.cache import digest_of
from uniorch.core.errors import InputError
from uniorch.core.formats.files import check_format_version, read_json
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.job import Job

FORMAT_VERSION = 1


def record_of(job: Job, identity: Mapping[str, Any], weights: object) -> dict[str, Any]:
    """``identity`` is the claim's, and ``weights`` is equal where the model is."""
    assert job.inference is not None
    return {
        "format_version": FORMAT_VERSION,
        "prompts": digest_of([identity["data"], identity["data.columns"]]),
        "tokenizer": digest_of([identity["tokenizer"], identity["chat_template"]]),
        "model": digest_of([weights, identity["lora"]]),
        "precision": job.precision,
        "seed": job.seed,
        **job.inference.model_dump(include={"task", "chat", "max_new_tokens", "temperature", "top_k", "top_p"}),
    }


def keep_record(output: OutputFolder, record: Mapping[str, Any]) -> None:
    """Refuses an output that has the answers of another job."""
    if output.answers.exists() and output.answers.stat().st_size:
        check_format_version(output.inference_record, saved := read_json(output.inference_record), FORMAT_VERSION)
        if changed := [key for key, value in record.items() if saved.get(key) != value]:
            raise InputError(
                f"{output.path}: holds answers of a job that differs in {', '.join(changed)}; run that job again, "
                "or remove this folder and the answers to begin anew"
            )
    output.write_json(output.inference_record, record, durable=True)
