"""Samples as text, in runs that are targets or not."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from uniorch.core.data.recipe import Recipe
from uniorch.train.data.rows import IGNORED
from uniorch.train.data.store import SampleStore
from uniorch.train.data.tokenizer import has_tokenizer, load_tokenizer


def show(recipe: Recipe, folder: Path, count: int) -> Iterator[dict[str, Any]]:
    """The first ``count`` samples. Without a tokenizer, their text is the tokens' numbers."""
    store = SampleStore(folder / "data")
    tokenizer = load_tokenizer(recipe) if has_tokenizer(recipe) else None

    def decode(ids: list[int]) -> str:
        if tokenizer is None:
            return " ".join(map(str, ids))
        return tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    for index in range(min(count, len(store))):
        ids, labels = store[index].input_ids.tolist(), store[index].labels.tolist()
        text, runs, tokens, start = decode(ids), [], 0, 0
        for target, run in itertools.groupby(place > 0 and label != IGNORED for place, label in enumerate(labels)):
            tokens += len(list(run))
            # Decoded alone, a run could lose its first space or a part of a character.
            end = max(start, len(os.path.commonprefix([text, decode(ids[:tokens])])))  # noqa: RUF071 (no paths)
            runs.append({"text": text[start:end], "target": target})
            start = end
        yield {"input_ids": ids, "labels": labels, "runs": runs}
