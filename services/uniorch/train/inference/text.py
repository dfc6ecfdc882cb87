"""What generating takes from the files beside a model: its tokenizer, its generation config, and where answers end."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from uniorch.core.data.recipe import Recipe, context_tokens
from uniorch.core.data.tokenizer_files import stop_token_ids
from uniorch.core.formats.files import read_json
from uniorch.train.checkpoint.pretrained.tokenizer import GENERATION_CONFIG, listed_ids, stops_after_training
from uniorch.train.data.prepare.tokenizing import PromptTokenizing
from uniorch.train.data.reading.columns import PromptColumns
from uniorch.train.data.reading.records import Record
from uniorch.train.data.store import TOKEN
from uniorch.train.data.tokenizer import has_tokenizer, load_tokenizer, takes_chats, template_stop_ids
from uniorch.train.inference.generating import Endings
from uniorch.train.inference.source import FrozenSource, RunSource
from uniorch.train.model.side_files import ExportRecord, read_record


class TextFiles:
    """On rank 0. Those of a run are the ones that its export would have."""

    def __init__(self, recipe: Recipe, source: FrozenSource) -> None:
        self._recipe, self._source, self._folder = recipe, source, source.base.config_folder

    @cached_property
    def tokenizer(self) -> Any:
        """None for a model that has none."""
        return load_tokenizer(self._recipe) if has_tokenizer(self._recipe) else None

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        if (path := self._folder / GENERATION_CONFIG).is_file():
            return read_json(path)
        return {"eos_token_id": stop_token_ids(self._folder)}

    def endings(self, new_tokens: int) -> Endings:
        config = self._source.config.get_text_config()
        context = context_tokens(read_json(Path(self._recipe.model, "config.json")))
        rope = getattr(config, "rope_parameters", None) or {}
        is_longrope = rope.get("rope_type") == "longrope"
        short = getattr(config, "original_max_position_embeddings", None) if is_longrope else None
        return Endings(
            frozenset(self._stops()), new_tokens, context, short + 1 if short else 0, "dynamic" not in str(rope)
        )

    def prompt(self, text: str, chat: bool | None) -> list[int]:
        tokenizer = self.tokenizer or load_tokenizer(self._recipe)
        chat = takes_chats(self._recipe, tokenizer) if chat is None else chat
        record = Record("PROMPT", {"prompt": text}, len(text))
        found = PromptTokenizing(self._recipe, tokenizer).prompt(record, PromptColumns({}), chat=chat)
        return np.frombuffer(found.input_ids, TOKEN).tolist()

    def _stops(self) -> list[int]:
        recipe, source = self._recipe, self._source
        stops = listed_ids(self.generation_config.get("eos_token_id"))
        if self.tokenizer is None:
            return stops
        if isinstance(source, RunSource):
            job, record = source.trained_job, read_record(self._folder) or ExportRecord()
        else:
            others = stop_token_ids(Path(recipe.tokenizer)) if recipe.tokenizer else []
            job, record = recipe.job, ExportRecord(stop_token_ids=others + template_stop_ids(recipe, self.tokenizer))
        is_own = job.tokenizer in (None, job.model)
        return stops_after_training(stops, stop_token_ids(self._folder), self.tokenizer, record, is_own=is_own)
