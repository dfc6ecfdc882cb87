"""Turns rows into tokens, and marks those that are targets."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from uniorch.train.data.chat.targets import ChatTargets, Targets
from uniorch.train.data.messages import ASSISTANT
from uniorch.train.data.offsets import Span, Tokenizer
from uniorch.train.data.rows import IGNORED, ChatRow, CompletionRow, Row, RowError, TextRow, TokenRow

_ANSWERED = "the last answer is left out of the prompt"


@dataclass(frozen=True)
class Encoded:
    """A row's tokens, uncut, with their unshifted labels. Plain text ``packs``: it is joined and cut into samples.

    ``notes`` say what the user should know of the row, each in words that complete "Rows in which". ``new_stop``
    is the token that ends it, if the model does not stop at that yet.
    """

    input_ids: np.ndarray
    labels: np.ndarray
    packs: bool = False
    turns_without_target: int = 0
    notes: tuple[str, ...] = ()
    new_stop: str | None = None


class Encoder:
    """Encodes batches of rows. The tokenizer is loaded when the first row needs it.

    ``stop_tokens`` are those of the model's generation config. ``as_released`` gives plain text a BOS and an EOS even
    if it has them, as the runs that were saved in format 1 did: their samples are cut by those counts. It also
    keeps their targets in a prompt whose last tokens change once the completion follows.
    """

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
        """The rows' tokens, in their order. A ``RowError`` has the ``index`` of its row."""
        encoded: dict[int, Encoded] = {}
        texts: dict[int, TextRow] = {}
        targets: dict[int, Targets] = {}
        for index, row in enumerate(rows):
            if isinstance(row, TextRow):
                texts[index] = row
                continue
            with _blaming(index):
                if isinstance(row, TokenRow):
                    encoded[index] = self._tokens(row)
                else:
                    targets[index] = self._targets(row)
        if texts:
            for (index, row), ids in zip(
                texts.items(), self._fast.ids([row.text for row in texts.values()]), strict=True
            ):
                encoded[index] = self._text(row, ids)
        if targets:
            tokenized = self._fast.ids_and_spans(
                [each.text for each in targets.values()], [each.spans for each in targets.values()]
            )
            for (index, found), (ids, spans) in zip(targets.items(), tokenized, strict=True):
                encoded[index] = self._example(rows[index], found, ids, spans)
        result = [encoded[index] for index in range(len(rows))]
        if (texts or targets) and self._largest_token >= self._vocabulary:
            for index, (row, each) in enumerate(zip(rows, result, strict=True)):
                with _blaming(index):
                    self._check_vocabulary(_column(row), each.input_ids.max(initial=0))
        return result

    def prompt(self, row: Row, *, chat: bool) -> Encoded:
        """What the model would see in training before the row's answer. With ``chat``, a text is a user's message."""
        notes: tuple[str, ...] = ()
        if isinstance(row, TokenRow):
            ids = row.input_ids
        elif isinstance(row, ChatRow):
            ids, notes = self._chat_prompt(row)
        else:
            text = row.text if isinstance(row, TextRow) else row.prompt
            if chat:
                ids, notes = self._chat_prompt(ChatRow([{"role": "user", "content": text}], [], column="prompt"))
            else:
                [ids] = self._fast.ids([text])
                ids = ids if self._has_opening(ids) else self._opening + ids
            if not (text and ids):
                raise RowError("prompt: is empty; fill it in, or remove the row")
            if isinstance(row, CompletionRow) and row.completion:
                notes += (_ANSWERED,)
        self._check_vocabulary("input_ids" if isinstance(row, TokenRow) else _column(row), max(ids, default=0))
        tokens = np.array(ids, np.int32)
        return Encoded(tokens, tokens, notes=notes)

    def _chat_prompt(self, row: ChatRow) -> tuple[list[int], tuple[str, ...]]:
        *before, last = row.messages
        is_answered = last["role"] == ASSISTANT
        if is_answered and not before:
            raise RowError(f"{row.column}: has only an answer; add a user's message before it")
        found = self._chat.prompt(replace(row, messages=before if is_answered else row.messages, trained=[]))
        [ids] = self._fast.ids([found.text])
        return ids, (*found.notes, _ANSWERED) if is_answered and (last["content"] or len(last) > 2) else found.notes

    def _tokens(self, row: TokenRow) -> Encoded:
        self._check_vocabulary("input_ids", max(row.input_ids, default=0))
        self._check_vocabulary("labels", max(row.labels, default=0))
        return Encoded(np.array(row.input_ids, np.int32), np.array(row.labels, np.int32))

    def _targets(self, row: ChatRow | CompletionRow) -> Targets:
        if isinstance(row, ChatRow):
            return self._chat.find(row)
        text = row.prompt + row.completion
        return Targets(text, [(len(row.prompt), len(text))])

    def _text(self, row: TextRow, ids: list[int]) -> Encoded:
        if row.text or not (row.starts and row.ends):
            if row.starts and (self._as_released or not self._has_opening(ids)):
                ids[:0] = self._opening
            if row.ends and self._eos is not None and (self._as_released or not self._has_stop(row.text)):
                ids.append(self._eos)
        tokens = np.fromiter(ids, np.int32, len(ids))
        return Encoded(tokens, tokens, packs=True)

    def _example(self, row: Row, found: Targets, ids: list[int], spans: list[Span]) -> Encoded:
        if isinstance(row, CompletionRow):
            opening = [] if self._has_opening(ids) else self._opening
            closing = [] if self._has_stop(found.text) else self._stop_ids[:1]
            first = spans[0][0] if row.completion else len(ids)
            if self._as_released:
                [prompt] = self._fast.ids([row.prompt])
                first = next((at for at, token in enumerate(prompt) if ids[at : at + 1] != [token]), len(prompt))
            ids = opening + ids + closing
            spans = [(len(opening) + first, len(ids))]
        tokens = np.fromiter(ids, np.int32, len(ids))
        labels = np.full_like(tokens, IGNORED)
        for start, end in spans:
            labels[start:end] = tokens[start:end]
        return Encoded(
            tokens, labels, turns_without_target=found.turns_without_target, notes=found.notes, new_stop=found.new_stop
        )

    def _has_opening(self, ids: list[int]) -> bool:
        return ids[: len(self._opening)] == self._opening

    def _has_stop(self, text: str) -> bool:
        return text.rstrip().endswith(self._stops)

    def _check_vocabulary(self, column: str, token: int) -> None:
        if token >= self._vocabulary:
            raise RowError(
                f"{column}: token {token} is outside the model's vocabulary of {self._vocabulary}; "
                "use its own tokenizer"
            )

    @cached_property
    def _tokenizer(self) -> Any:
        return self._load()

    @cached_property
    def _fast(self) -> Tokenizer:
        return Tokenizer(self._tokenizer)

    @cached_property
    def _chat(self) -> ChatTargets:
        return ChatTargets(self._tokenizer, self._stops)

    @cached_property
    def _largest_token(self) -> int:
        return max(self._tokenizer.get_vocab().values())

    @cached_property
    def _opening(self) -> list[int]:
        """What the tokenizer puts before a text, such as a BOS token."""
        marked, bare = self._tokenizer.encode("a"), self._tokenizer.encode("a", add_special_tokens=False)
        return marked[: marked.index(bare[0])] if bare and bare[0] in marked else []

    @cached_property
    def _eos(self) -> int | None:
        return self._tokenizer.eos_token_id

    @cached_property
    def _stop_ids(self) -> list[int]:
        """The EOS first. The model's stop tokens count if they are added tokens: the tokenizer may not be its own."""
        added = self._tokenizer.added_tokens_decoder
        stops = [token for token in self._stop_tokens if token in added]
        return stops if self._eos is None else [self._eos, *stops]

    @cached_property
    def _stops(self) -> tuple[str, ...]:
        return tuple(self._tokenizer.convert_ids_to_tokens(self._stop_ids))


@contextmanager
def _blaming(index: int) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        error.index = index
        raise


def _column(row: Row) -> str:
    if isinstance(row, ChatRow):
        return row.column
    return "text" if isinstance(row, TextRow) else "prompt or completion"
