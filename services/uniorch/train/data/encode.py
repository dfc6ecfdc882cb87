"""Turns rows into tokens, and marks those that are targets."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from uniorch.core.formats import data_rows
from uniorch.train.data import line_encoder
from uniorch.train.data.rows import ChatRow, CompletionRow, Row, RowError, TextRow


@dataclass(frozen=True)
class Encoded:
    """A row's tokens, uncut, with their unshifted labels. Plain text ``packs``: it is joined and cut into samples."""

    input_ids: np.ndarray
    labels: np.ndarray
    packs: bool = False
    turns_without_target: int = 0


class Encoder:
    """Encodes batches of rows. The tokenizer is loaded when the first row needs it."""

    def __init__(
        self,
        load_tokenizer: Callable[[], Any],
        vocabulary: int,
        stop_tokens: Iterable[int],
        *,
        as_released: bool = False,
    ) -> None:
        self._load, self._vocabulary = load_tokenizer, vocabulary
        self._stop_tokens, self._as_released = tuple(stop_tokens), as_released

    def encode(self, rows: Sequence[Row]) -> list[Encoded]:
        encoded = []
        for index, row in enumerate(rows):
            try:
                encoded.append(self._one(row))
            except RowError as error:
                error.index = index
                raise
        return encoded

    def _one(self, row: Row) -> Encoded:
        lines = self._lines
        if isinstance(row, TextRow):
            ids = labels = []
            if row.text or not (row.starts and row.ends):
                opening = lines._opening if row.starts else []
                ids = labels = opening + lines._encode(row.text) + (lines._closing if row.ends else [])
        elif isinstance(row, ChatRow):
            ids, labels = lines._one_sample(data_rows.ChatRow(0, row.messages))
        elif isinstance(row, CompletionRow):
            ids, labels = lines._one_sample(data_rows.CompletionRow(0, row.prompt, row.completion))
        else:
            ids, labels = row.input_ids, row.labels
        if (top := max(ids + labels, default=0)) >= self._vocabulary:
            raise RowError(
                f"input_ids: token {top} is outside the model's vocabulary of {self._vocabulary}; use its own tokenizer"
            )
        return Encoded(np.array(ids, np.int32), np.array(labels, np.int32), packs=isinstance(row, TextRow))

    @cached_property
    def _lines(self) -> line_encoder.Encoder:
        return line_encoder.Encoder(Path(), 0, self._vocabulary, self._load)
