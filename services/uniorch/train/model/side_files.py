"""Keeps in a run's ``model`` folder what its export needs of the base model, which may be gone by then."""

from __future__ import annotations

import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path

from uniorch.core.data.recipe import Recipe
from uniorch.core.data.summary import Summary
from uniorch.core.data.tokenizer_files import TOKENIZER_CONFIG, stop_token_ids
from uniorch.core.formats.files import check_format_version, read_json, write_json
from uniorch.train.data.tokenizer import has_tokenizer, load_tokenizer

FORMAT_VERSION = 2
RECORD = "export.json"

_MODEL_FILES = ("*processor*.json", "*_tokenizer_config.json", "LICENSE*", "NOTICE*")
# Vocabularies that other readers than transformers use, and that therefore do not decide a run's samples.
_VOCABULARIES = ("tekken.json", "*.tiktoken", "tokenizer.model*")


@dataclass(frozen=True)
class ExportRecord:
    """What the copied files do not tell.

    stop_tokens: those that the data adds.
    stop_token_ids: those of the model that the tokenizer is taken from, if that is another.
    tokenizer_class: that of such a tokenizer, if it names none itself.
    has_chats: whether any of the rows was a chat.
    """

    stop_tokens: list[str] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    tokenizer_class: str | None = None
    has_chats: bool | None = None


def keep_side_files(recipe: Recipe, summary: Summary, folder: Path) -> None:
    """Adds to the config and the tokenizer in ``folder``. A resumed run keeps what it began with."""
    if (folder / RECORD).exists():
        return
    model = Path(recipe.model)
    tokenizer = Path(recipe.tokenizer) if recipe.tokenizer else None
    copy_side_files(model, tokenizer, folder)
    record = ExportRecord(
        stop_tokens=sorted({token for counts in summary.counts["data"] for token in counts.new_stops}),
        stop_token_ids=stop_token_ids(tokenizer) if tokenizer and tokenizer != model else [],
        tokenizer_class=_unnamed_tokenizer_class(recipe),
        has_chats=any(counts.chat_rows for counts in summary.counts["data"]),
    )
    write_json(folder / RECORD, {"format_version": FORMAT_VERSION, **asdict(record)})


def read_record(folder: Path) -> ExportRecord | None:
    """None for a run of release 0.1.0."""
    if not (path := folder / RECORD).exists():
        return None
    document = read_json(path)
    check_format_version(path, document, FORMAT_VERSION)
    return ExportRecord(**{key: document[key] for key in ExportRecord.__dataclass_fields__ if key in document})


def copy_side_files(model: Path, tokenizer: Path | None, target: Path) -> None:
    """The processor's files, the licence, further vocabularies, and the code that an ``auto_map`` may name."""
    for source, patterns in ((model, _MODEL_FILES), (tokenizer, _VOCABULARIES)):
        if source is None:
            continue
        code = ("*.py",) if _names_code(source) else ()
        for path in (path for pattern in (*patterns, *code) for path in source.glob(pattern)):
            if path.is_file() and not (target / path.name).exists():
                shutil.copyfile(path, target / path.name)


def _names_code(folder: Path) -> bool:
    paths = [folder / "config.json", folder / TOKENIZER_CONFIG, *folder.glob("*processor_config.json")]
    return any(b'"auto_map"' in path.read_bytes() for path in paths if path.is_file())


def _unnamed_tokenizer_class(recipe: Recipe) -> str | None:
    """AutoTokenizer takes the class of such a tokenizer from the config.json beside it, which the export replaces."""
    if recipe.tokenizer in (None, recipe.model) or not has_tokenizer(recipe):
        return None
    path = Path(str(recipe.tokenizer), TOKENIZER_CONFIG)
    if path.is_file() and read_json(path).get("tokenizer_class"):
        return None
    return type(load_tokenizer(recipe)).__name__
