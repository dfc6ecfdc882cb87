"""Checks and tokenizes records on all cores, and hands them back in their order."""

from __future__ import annotations

import gc
import multiprocessing
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from uniorch.core.data.recipe import Recipe, context_tokens
from uniorch.core.errors import InputError
from uniorch.core.formats.files import read_json
from uniorch.core.host.gc_freeze import gc_frozen_imports
from uniorch.train.data.encode import Encoded, Encoder
from uniorch.train.data.reading.columns import Columns
from uniorch.train.data.reading.records import Record
from uniorch.train.data.rows import ChatRow, CompletionRow, Row, RowError, TextRow
from uniorch.train.data.store import TOKEN, Sample
from uniorch.train.data.tokenizer import load_tokenizer, takes_chats, template_stop_ids

# Beyond this many, the one process that reads and writes cannot keep them busy.
MAX_PROCESSES = 32

_BATCH_CHARACTERS = 1 << 18
_BATCH_ROWS = 1024
_BATCHES_AHEAD = 3
_NO_TEMPLATE = "the prompt is a text, which is continued as it is; --chat makes it a user's message"


class Tokenized(NamedTuple):
    """A row's tokens as they are stored, already cut. ``labels`` is None where they are the tokens themselves."""

    input_ids: bytes
    labels: bytes | None
    targets: int
    tokens_cut: int
    packs: bool
    starts_row: bool
    turns_without_target: int
    notes: tuple[str, ...]
    new_stop: str | None = None
    is_chat: bool = False


class Tokenizing:
    """The first batch is done here, and loads the tokenizer. The processes for the others are forked with it."""

    def __init__(self, recipe: Recipe, loaded_tokenizer: Any = None) -> None:
        self._recipe, self._length = recipe, recipe.job.sequence_length
        self._tokenizer = cache(lambda: loaded_tokenizer or self._load_tokenizer())
        stops = recipe.stop_token_ids
        if recipe.template_stops:
            stops += template_stop_ids(recipe, self._tokenizer())
        self._encoder = Encoder(self._tokenizer, _vocabulary(recipe), stops, as_released=recipe.as_released)
        self._processes = min(len(os.sched_getaffinity(0)), MAX_PROCESSES)
        self._pool: ProcessPoolExecutor | None = None

    def __enter__(self) -> Tokenizing:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def batches(self, records: Iterable[Record], columns: Columns) -> Iterator[list[Tokenized]]:
        pending: deque[Future[list[Tokenized]]] = deque()
        for number, batch in enumerate(_in_batches(records)):
            if self._pool is None and (number == 0 or self._processes == 1):
                yield self.encode(batch, columns)
                continue
            pending.append(self._started_pool().submit(_encode_in_pool, batch, columns))
            if len(pending) >= _BATCHES_AHEAD * self._processes:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def encode(self, records: list[Record], columns: Columns) -> list[Tokenized]:
        rows = [checked_row(record, columns) for record in records]
        try:
            return list(map(self._as_stored, rows, self._encoder.encode(rows)))
        except RowError as error:
            raise InputError(f"{records[error.index].place}: {columns.explain(error)}") from None

    def _as_stored(self, row: Row, encoded: Encoded) -> Tokenized:
        kept = slice(None if encoded.packs else self._length)
        sample = Sample(encoded.input_ids[kept].astype(TOKEN), encoded.labels[kept].astype(TOKEN))
        return Tokenized(
            input_ids=sample.input_ids.tobytes(),
            labels=None if np.array_equal(sample.input_ids, sample.labels) else sample.labels.tobytes(),
            targets=sample.targets,
            tokens_cut=len(encoded.input_ids) - len(sample.input_ids),
            packs=encoded.packs,
            starts_row=not isinstance(row, TextRow) or row.starts,
            turns_without_target=encoded.turns_without_target,
            notes=encoded.notes,
            new_stop=encoded.new_stop,
            is_chat=isinstance(row, ChatRow),
        )

    def _load_tokenizer(self) -> Any:
        with gc_frozen_imports():
            return load_tokenizer(self._recipe)

    def _started_pool(self) -> ProcessPoolExecutor:
        if self._pool is None:
            gc.freeze()  # Or the collector would touch, and so copy, the pages that the processes share.
            forking = multiprocessing.get_context("fork")
            self._pool = ProcessPoolExecutor(self._processes, forking, _inherited.append, (self,))
        return self._pool


class PromptTokenizing(Tokenizing):
    """Each row is a prompt, whose one target is the token after it. None is cut."""

    def __init__(self, recipe: Recipe, loaded_tokenizer: Any = None) -> None:
        super().__init__(recipe, loaded_tokenizer)
        self._context = context_tokens(read_json(Path(recipe.model, "config.json")))

    def encode(self, records: list[Record], columns: Columns) -> list[Tokenized]:
        chat = bool(self._recipe.job.inference and self._recipe.job.inference.chat)
        return [self.prompt(record, columns, chat=chat) for record in records]

    def prompt(self, record: Record, columns: Columns, *, chat: bool) -> Tokenized:
        row = checked_row(record, columns)
        try:
            encoded = self._encoder.prompt(row, chat=chat)
        except RowError as error:
            raise InputError(f"{record.place}: {columns.explain(error)}") from None
        if not 0 < (tokens := len(encoded.input_ids)) < self._context:
            raise InputError(
                f"{record.place}: the prompt has {tokens:,} tokens, but the model's context of {self._context:,} must "
                f"also hold an answer; give it 1 to {self._context - 1:,}"
            )
        ids, is_chat = encoded.input_ids.astype(TOKEN).tobytes(), chat or not isinstance(row, CompletionRow | TextRow)
        notes = encoded.notes if is_chat or not self._may_be_meant_as_chat else (*encoded.notes, _NO_TEMPLATE)
        return Tokenized(ids, None, 1, 0, packs=False, starts_row=True, turns_without_target=0, notes=notes)

    @property
    def _may_be_meant_as_chat(self) -> bool:
        asked = self._recipe.job.inference
        return bool(asked and asked.chat is None and takes_chats(self._recipe, self._tokenizer()))


_inherited: list[Tokenizing] = []


def _encode_in_pool(records: list[Record], columns: Columns) -> list[Tokenized]:
    return _inherited[0].encode(records, columns)


def checked_row(record: Record, columns: Columns) -> Row:
    try:
        return record.row(columns)
    except RowError as error:
        raise InputError(f"{record.place}: {error}") from None


def _in_batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch: list[Record] = []
    size = 0
    for record in records:
        batch.append(record)
        size += record.size
        if size >= _BATCH_CHARACTERS or len(batch) >= _BATCH_ROWS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _vocabulary(recipe: Recipe) -> int:
    """transformers is slow to import, so it is asked only for a size that the config leaves to its default."""
    config = read_json(Path(recipe.model, "config.json"))
    if isinstance(size := (config.get("text_config") or config).get("vocab_size"), int):
        return size
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(recipe.model, trust_remote_code=False).get_text_config().vocab_size
    except Exception as error:  # Each config class validates in its own way.
        raise recipe.job.error("model", f"its config.json has no vocab_size ({error!s:.200}); add one") from None
