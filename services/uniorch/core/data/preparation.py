"""Gets a job's samples from the cache, after having them made if need be, or only estimates their lengths."""

from __future__ import annotations

import importlib.util
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from uniorch.core.data.cache import TokenCache, known_digest, tokens_folder
from uniorch.core.data.recipe import Recipe
from uniorch.core.data.subprocess_call import OnProgress, call
from uniorch.core.data.summary import Summary, read_summary
from uniorch.core.job import Lengths

PACKAGES = ("datasets", "transformers")

# An estimate reads files up to the first size whole, and looks for them in the cache up to the second.
_WHOLE_BYTES = 1 << 20
_DIGESTED_BYTES = 512 << 20


def can_prepare() -> bool:
    """A client or a head need not have the packages. The workers then prepare the data."""
    return all(importlib.util.find_spec(name) for name in PACKAGES)


@contextmanager
def prepared(
    recipe: Recipe, on_progress: OnProgress | None = None, *, spare: bool = False, scratch: Path | None = None
) -> Iterator[tuple[Path, Summary]]:
    """The folder with the recipe's samples, which stays as it is until the block ends.

    With ``spare`` it stays for a worker, even if it exceeds the cache's limit. Where the cache cannot be written, the
    samples are made in ``scratch``.
    """
    with ExitStack() as stack:
        if (cache := TokenCache(tokens_folder())).is_writable():
            entry = stack.enter_context(cache.entry(recipe.key, spare=spare))
        else:
            entry = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".uniorch-tokens-", dir=scratch)))
        folder = entry.absolute() / "samples"
        if (summary := read_summary(folder, recipe.key)) is None:
            summary = _make(recipe, folder, on_progress)
        yield folder, summary


def _make(recipe: Recipe, folder: Path, on_progress: OnProgress | None) -> Summary:
    shutil.rmtree(folder, ignore_errors=True)
    try:
        call("prepare", {"recipe": recipe.document(), "key": recipe.key, "folder": str(folder)}, on_progress)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    summary = read_summary(folder)
    assert summary is not None
    return summary


def estimate_lengths(recipe: Recipe) -> Lengths | None:
    """Exact if the data is small or in the cache, else from rows spread over it. None if that cannot be had here."""
    sizes = {file: file.stat().st_size for file in recipe.files}
    if sum(size for file, size in sizes.items() if not known_digest(file)) <= _DIGESTED_BYTES and (
        summary := read_summary(tokens_folder() / recipe.key / "samples", recipe.key)
    ):
        return summary.lengths
    if not can_prepare():
        return None
    if sum(sizes.values()) <= _WHOLE_BYTES:
        with prepared(recipe) as (_, summary):
            return summary.lengths
    found = call("estimate", {"recipe": recipe.document()})
    return found and Lengths.model_validate(found)
