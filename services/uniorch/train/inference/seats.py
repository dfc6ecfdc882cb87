"""Which rows have a place in a replica's caches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from uniorch.core.job_keys.inference import MEAN_RESERVE, reserved_tokens


@dataclass
class Row:
    """Its ``tokens`` are the prompt's and then the answer's so far. They can grow to ``most_tokens``."""

    index: int
    tokens: list[int]
    prompt_tokens: int
    most_tokens: int

    @property
    def answer(self) -> list[int]:
        return self.tokens[self.prompt_tokens :]

    def tokens_to_come(self, mean_answer: float) -> float:
        """An answer that is near the mean length, or beyond it, is taken to go on for half of that."""
        left = max(mean_answer / 2, self.prompt_tokens + mean_answer - len(self.tokens))
        return min(self.most_tokens - len(self.tokens), left)


@dataclass(frozen=True)
class Seats:
    """Rows seldom reach their greatest lengths together. So if one ``may_yield`` its place, more are let in."""

    cache_tokens: int
    may_yield: bool

    def hold(self, rows: Sequence[Row]) -> bool:
        """In their next pass. The plan has room for any one row."""
        lengths = (len(row.tokens) + 1 if self.may_yield else row.most_tokens for row in rows)
        return len(rows) <= 1 or sum(map(reserved_tokens, lengths)) <= self.cache_tokens

    def will_hold(self, rows: Sequence[Row], mean_answer: float) -> bool:
        """Until all have ended, as far as can be foreseen. The cache is fullest just before some row ends."""
        if len(rows) <= 1 or not self.may_yield:
            return self.hold(rows)
        last_first = sorted(((row.tokens_to_come(mean_answer), len(row.tokens)) for row in rows), reverse=True)
        passes, lengths = np.array(last_first).T
        fullest = (lengths.cumsum() + passes * np.arange(1, len(rows) + 1)).max()
        return fullest * MEAN_RESERVE <= self.cache_tokens and self.hold(rows)
