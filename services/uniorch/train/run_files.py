"""What rank 0 puts into the output folder before the first step: the model's side files, and the samples."""

from __future__ import annotations

import shutil
from functools import cache
from pathlib import Path

from uniorch.core.formats.run_folder import OutputFolder
from uniorch.train.data.store import file_digest, write_samples
from uniorch.train.data.tokenizer import copy_tokenizer, load_tokenizer
from uniorch.train.model.lora import ADAPTER
from uniorch.train.model.source import ModelSource


def prepare_files(source: ModelSource, output: OutputFolder, *, resuming: bool) -> None:
    """On one rank: copies what an export needs, then checks and tokenizes all the data."""
    job, folder = source.job, output.model_files
    if not (resuming and folder.exists()):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        skeleton = source.skeleton()
        skeleton.config.architectures = [type(skeleton).__name__]
        skeleton.config.save_pretrained(folder)
        if job.lora:
            skeleton.peft_config[ADAPTER].save_pretrained(folder)
        if (generation := source.folder / "generation_config.json").exists():
            shutil.copyfile(generation, folder / generation.name)
        copy_tokenizer(job, source.folder, folder)
    tokenizer = cache(lambda: load_tokenizer(job, folder))
    for field in ("data", "eval_data"):
        if name := getattr(job, field):
            key = repr((file_digest(Path(name)), job.sequence_length, job.model, job.tokenizer, source.vocabulary))
            write_samples(Path(name), output.tokens / field, key, job.sequence_length, source.vocabulary, tokenizer)
