"""What rank 0 puts into the output folder before the first step: the model's side files, and the samples."""

from __future__ import annotations

import logging
import shutil
import time
from pathlib import Path
from typing import Any

from uniorch.core.data.preparation import prepared
from uniorch.core.data.recipe import Recipe
from uniorch.core.data.summary import Summary, read_summary
from uniorch.core.formats.files import link_or_copy
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.job import Lengths
from uniorch.train.data.tokenizer import copy_tokenizer
from uniorch.train.files import home
from uniorch.train.model.lora import ADAPTER
from uniorch.train.model.side_files import keep_side_files
from uniorch.train.model.source import ModelSource

PROGRESS_SECONDS = 10.0

log = logging.getLogger(__name__)


def prepare_files(source: ModelSource, recipe: Recipe, output: OutputFolder, *, resuming: bool) -> Lengths:
    """On one rank: copies what an export needs, and the samples, which are made now unless the run has them."""
    summary = prepare_samples(recipe, output)
    if resuming and output.model_files.exists():
        keep_side_files(recipe, summary, output.model_files)
    else:
        with output.staged(output.model_files) as folder:
            _copy_model_files(source, recipe, folder)
            keep_side_files(recipe, summary, folder)
    home().flush()  # A later rank 0 relies on them, wherever it runs.
    return summary.lengths


def prepare_samples(recipe: Recipe, output: OutputFolder) -> Summary:
    home().bring(output.tokens)
    summary = read_summary(output.tokens, recipe.key) or _fetch_samples(recipe, output)
    for warning in recipe.warnings(summary):
        log.warning("%s", warning)
    return summary


def _copy_model_files(source: ModelSource, recipe: Recipe, folder: Path) -> None:
    folder.mkdir()
    meta_model = source.meta_model()
    _saved_config(source, meta_model).save_pretrained(folder)
    if source.job.lora:
        meta_model.peft_config[ADAPTER].save_pretrained(folder)
    if (generation := source.folder / "generation_config.json").exists():
        shutil.copyfile(generation, folder / generation.name)
    copy_tokenizer(recipe, folder)


def _saved_config(source: ModelSource, model: Any) -> Any:
    """The trained model's, or the multimodal model's if that is only its text model and the towers pass through."""
    if type(model.config) is not type(source.config) and source.weights.leftovers.passed_on:
        return source.config
    model.config.architectures = [type(model).__name__]
    return model.config


def _fetch_samples(recipe: Recipe, output: OutputFolder) -> Summary:
    """All ranks read them from the output folder, since only that reaches every node, and the cache may drop them."""
    told_at = time.monotonic()

    def tell(done: float, tokens: int) -> None:
        nonlocal told_at
        if time.monotonic() - told_at >= PROGRESS_SECONDS:
            told_at = time.monotonic()
            print(f"Tokenizing: {done:.0%}, {tokens:,} tokens", flush=True)

    with prepared(recipe, tell, scratch=output.path) as (folder, summary), output.staged(output.tokens) as tokens:
        for name in summary.file_bytes:
            (tokens / name).parent.mkdir(parents=True, exist_ok=True)
            link_or_copy(folder / name, tokens / name)
        summary.write(tokens)
    home().send(output.tokens)
    return summary
