"""Writes a source's rows as samples: plain text joined and cut to length, and any other row as it is."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from typing import IO

from uniorch.core.data.summary import Counts
from uniorch.train.data.prepare.tokenizing import Tokenized
from uniorch.train.data.store import TOKEN

_ENTRY = struct.Struct("<qqii")


class SampleWriter:
    """Appends to a store's files, and keeps the ``counts``. A row without a target keeps its place."""

    def __init__(self, tokens: IO[bytes], index: IO[bytes], sequence_length: int, counts: Counts) -> None:
        self._tokens, self._index, self._length, self._counts = tokens, index, sequence_length, counts
        self._place = tokens.tell()
        self._text = bytearray()

    def add(self, rows: Iterable[Tokenized]) -> None:
        counts = self._counts
        for row in rows:
            counts.rows += row.starts_row
            counts.chat_rows += row.is_chat
            for note in row.notes:
                counts.notes[note] = counts.notes.get(note, 0) + 1
            if row.new_stop and row.new_stop not in counts.new_stops:
                counts.new_stops.append(row.new_stop)
            if row.packs:
                counts.empty_rows += row.starts_row and not row.input_ids
                self._pack(row.input_ids)
                continue
            counts.rows_cut += row.tokens_cut > 0
            counts.tokens_cut += row.tokens_cut
            counts.rows_without_target += row.targets == 0
            counts.turns_without_target += row.turns_without_target
            self._write(row.input_ids, row.labels, row.targets)

    def finish(self) -> None:
        """The rest of the text makes a shorter sample, unless it is a single token, which nothing predicts."""
        if (tokens := len(self._text) // TOKEN.itemsize) > 1:
            self._write(self._text, None, tokens - 1)

    def _pack(self, input_ids: bytes) -> None:
        self._text += input_ids
        size = self._length * TOKEN.itemsize
        whole = len(self._text) - len(self._text) % size
        for start in range(0, whole, size):
            self._write(self._text[start : start + size], None, self._length - 1)
        del self._text[:whole]

    def _write(self, input_ids: bytes | bytearray, labels: bytes | None, targets: int) -> None:
        start, tokens = self._place, len(input_ids) // TOKEN.itemsize
        self._place += self._tokens.write(input_ids)
        self._index.write(_ENTRY.pack(start, self._place if labels else start, tokens, targets))
        if labels:
            self._place += self._tokens.write(labels)
        self._counts.samples += 1
        self._counts.tokens += tokens
        self._counts.targets += targets
