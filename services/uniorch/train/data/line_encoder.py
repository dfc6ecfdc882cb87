"""Turns rows into samples: packs plain text, and masks the prompts of chat and completion rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from uniorch.core.errors import InputError
from uniorch.core.formats.data_rows import IGNORED, ChatRow, CompletionRow, Row, TextRow, TokenRow

Tokens = tuple[list[int], list[int]]


class Encoder:
    """Samples are input ids with their unshifted labels. ``truncated`` counts the rows that were too long."""

    def __init__(self, path: Path, sequence_length: int, vocabulary: int, load_tokenizer: Callable[[], Any]) -> None:
        self._path, self._length, self._vocabulary, self._load = path, sequence_length, vocabulary, load_tokenizer
        self.truncated = 0

    def samples(self, rows: Iterable[Row]) -> Iterator[Tokens]:
        packed: list[int] = []
        starts = True
        for row in rows:
            if isinstance(row, TextRow):
                if starts and row.ends and not row.text:
                    continue
                ids = (self._opening if starts else []) + self._encode(row.text) + (self._closing if row.ends else [])
                self._check_vocabulary(row, ids)
                packed += ids
                starts = row.ends
                whole = len(packed) - len(packed) % self._length
                for start in range(0, whole, self._length):
                    yield (sample := packed[start : start + self._length]), sample
                del packed[:whole]
            else:
                ids, labels = self._one_sample(row)
                self._check_vocabulary(row, ids + labels)
                self.truncated += len(ids) > self._length
                yield ids[: self._length], labels[: self._length]
        if len(packed) > 1:
            yield packed, packed

    def _one_sample(self, row: TokenRow | CompletionRow | ChatRow) -> Tokens:
        if isinstance(row, TokenRow):
            return row.input_ids, row.labels
        if isinstance(row, CompletionRow):
            text = row.prompt + row.completion
            ids, labels = self._with_targets(text, [(len(row.prompt), len(text))])
            closing = [] if ids[-1:] == self._closing else self._closing
            return self._opening + ids + closing, [IGNORED] * len(self._opening) + labels + closing
        if not self._tokenizer.chat_template:
            raise self._error(
                row, "the tokenizer has no chat template; use an instruct model's, or prompt + completion"
            )
        text = self._render(row, len(row.messages))
        return self._with_targets(text, list(self._assistant_spans(row, text)))

    def _assistant_spans(self, row: ChatRow, text: str) -> Iterator[tuple[int, int]]:
        end = 0
        for index, message in enumerate(row.messages):
            content, through = message["content"].strip(), ""
            if message["role"] == "assistant" and index:
                before, through = self._render(row, index, prompt=True), self._render(row, index + 1)
            if through and text.startswith(through) and through.startswith(before):
                start, end = len(before), len(through)
            elif content and (start := text.find(content, end)) >= 0:
                # Also for templates that write a turn differently once another follows it.
                end = start + len(content)
                if (closing := self._tokenizer.eos_token) and text.startswith(closing, end):
                    end += len(closing)
            else:
                continue
            if message["role"] == "assistant":
                yield start, end

    def _render(self, row: ChatRow, turns: int, *, prompt: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                row.messages[:turns], tokenize=False, add_generation_prompt=prompt
            )
        except Exception as error:  # A template may raise anything.
            raise self._error(row, f"the chat template refuses these messages ({error}); correct the roles") from None

    def _with_targets(self, text: str, spans: Sequence[tuple[int, int]]) -> Tokens:
        """The text is tokenized whole, as it will be in use. A token that reaches into a span is a target."""
        ids = self._encode(text)

        def tokens_before(character: int) -> int:
            if character >= len(text):
                return len(ids)
            start = self._encode(text[:character])
            return next((index for index, (a, b) in enumerate(zip(ids, start, strict=False)) if a != b), len(start))

        labels = [IGNORED] * len(ids)
        for span in spans:
            start, end = map(tokens_before, span)
            labels[start:end] = ids[start:end]
        return ids, labels

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _check_vocabulary(self, row: Row, ids: list[int]) -> None:
        if ids and max(ids) >= self._vocabulary:
            raise self._error(
                row, f"token {max(ids)} is outside the model's vocabulary of {self._vocabulary}; use its own tokenizer"
            )

    def _error(self, row: Row, problem: str) -> InputError:
        return InputError(f"{self._path}:{row.line}: {problem}")

    @cached_property
    def _tokenizer(self) -> Any:
        return self._load()

    @cached_property
    def _opening(self) -> list[int]:
        """What the tokenizer puts before a text, such as a BOS token."""
        marked, bare = self._tokenizer.encode("a"), self._encode("a")
        return marked[: marked.index(bare[0])] if bare and bare[0] in marked else []

    @cached_property
    def _closing(self) -> list[int]:
        return [] if self._tokenizer.eos_token_id is None else [self._tokenizer.eos_token_id]
