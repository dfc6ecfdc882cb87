"""Tokenizes texts whole, as they will be in use, and finds the tokens of spans of characters."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import Any

Span = tuple[int, int]

_CONTEXT_CHARACTERS = 32


class Tokenizer:
    """A transformers tokenizer that adds no token of its own. A fast one is called for a whole batch at once."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._backend = getattr(tokenizer, "backend_tokenizer", None)

    def ids(self, texts: list[str]) -> Iterator[list[int]]:
        if self._backend is None:
            return map(self._encode, texts)
        return (each.ids for each in self._ready().encode_batch_fast(texts, add_special_tokens=False))

    def ids_and_spans(self, texts: list[str], spans: Sequence[list[Span]]) -> Iterator[tuple[list[int], list[Span]]]:
        """Each text's ids, and its spans counted in tokens. A token that reaches into a span belongs to it."""
        if self._backend is None:
            yield from map(self._without_offsets, texts, spans)
            return
        encodings = self._ready().encode_batch(texts, add_special_tokens=False)
        for text, wanted, encoding in zip(texts, spans, encodings, strict=True):
            offsets = encoding.offsets
            yield encoding.ids, [_tokens_in(span, offsets, text) for span in wanted]

    def _ready(self) -> Any:
        """A tokenizer's file, or an earlier call, may have left it cutting or padding."""
        backend: Any = self._backend
        backend.no_truncation()
        backend.no_padding()
        return backend

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _continuation(self, text: str, start: int, end: int) -> list[int]:
        """The tokens of a part of a text. Some of what precedes it is read too, lest it count as a beginning."""
        context = max(start - _CONTEXT_CHARACTERS, 0)
        return self._encode(text[context:end])[len(self._encode(text[context:start])) :]

    def _without_offsets(self, text: str, spans: list[Span]) -> tuple[list[int], list[Span]]:
        """Counts the tokens before each edge, from the last edge at which cutting the text changed no token."""
        ids = self._encode(text)
        edges = sorted({edge for span in spans for edge in span} - {len(text)})
        counts = {len(text): len(ids)}
        character = token = 0
        for edge, next_edge in zip(edges, [*edges[1:], len(text)], strict=False):
            before = self._continuation(text, character, edge)
            counts[edge] = token + _shared(before, ids[token : token + len(before)])
            if counts[edge] == token + len(before):
                after = self._continuation(text, edge, next_edge)
                if _shared(after, ids[counts[edge] : counts[edge] + len(after)]) >= max(len(after) - 1, 1):
                    character, token = edge, counts[edge]
        return ids, [(counts[start], counts[end]) for start, end in spans]


def _shared(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))


def _tokens_in(span: Span, offsets: list[Span], text: str) -> Span:
    start, end = span
    if start == end:
        return 0, 0
    first = bisect_right(offsets, start, key=lambda offset: offset[1])
    last = bisect_left(offsets, end, key=lambda offset: offset[0])
    if last < len(offsets) and offsets[last] == (end, end):
        last += 1  # A token of spaces, whose offsets the tokenizer has trimmed to nothing.
    elif last > first and offsets[last - 1][1] > end and not text[offsets[last - 1][0] : end].strip():
        last -= 1  # The next turn's first token, which has taken in the whitespace before it.
    return first, last
