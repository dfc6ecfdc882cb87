"""Reads a data file row by row, in constant memory, and says what is wrong with a bad row."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from uniorch.core.errors import InputError
from uniorch.core.formats.files import detect_encoding, explained
from uniorch.core.job import Job

IGNORED = -100
MAX_ROW_CHARACTERS = 16 << 20
TEXT_SUFFIXES = (".txt", ".text", ".md")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")

_BLOCK_CHARACTERS = 1 << 14
_PREVIEW_CHARACTERS = 2 << 20
_UNDECODABLE = re.compile("[\x00\ud800-\udfff]")
_LAST_WORD_END = re.compile(r".*\S(?=\s)", re.DOTALL)


@dataclass(frozen=True)
class TextRow:
    """Plain text, to be packed. A long document comes as several rows, of which the last ``ends`` it."""

    line: int
    text: str
    ends: bool = True


@dataclass(frozen=True)
class ChatRow:
    line: int
    messages: list[dict[str, Any]]


@dataclass(frozen=True)
class CompletionRow:
    line: int
    prompt: str
    completion: str


@dataclass(frozen=True)
class TokenRow:
    line: int
    input_ids: list[int]
    labels: list[int]


Row = TextRow | ChatRow | CompletionRow | TokenRow


def read_rows(path: Path, *, stop_after_characters: float = float("inf")) -> Iterator[Row]:
    suffix = path.suffix.lower()
    with explained(path):
        with path.open("rb") as raw:
            encoding = detect_encoding(raw.read(4))
        if suffix not in TEXT_SUFFIXES + JSON_SUFFIXES:
            raise InputError(f"{path}: unknown kind of data; use .txt for plain text or .jsonl for JSON Lines")
        with path.open(encoding=encoding, errors="surrogateescape" if encoding == "utf-8-sig" else "replace") as file:
            for row, characters in (_text_rows if suffix in TEXT_SUFFIXES else _json_rows)(path, file):
                yield row
                stop_after_characters -= characters
                if stop_after_characters <= 0:
                    return


def preview_data(job: Job) -> None:
    """Checks the start of the job's data at once, before any worker has loaded torch and checks all of it."""
    if job.factory is None and job.data is None:
        raise job.error("data", "is missing; name a .txt or .jsonl file")
    for field in ("data", "eval_data"):
        if name := getattr(job, field):
            if not Path(name).is_file():
                raise job.error(field, f"there is no file {name}; paths are relative to the job file")
            if not sum(1 for _ in read_rows(Path(name), stop_after_characters=_PREVIEW_CHARACTERS)):
                raise InputError(f"{name}: holds no data; add text or rows")


def _check_decoded(path: Path, line: int, text: str) -> None:
    if found := _UNDECODABLE.search(text):
        line += text.count("\n", 0, found.start())
        raise InputError(f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8")


def _text_rows(path: Path, file: TextIO) -> Iterator[tuple[Row, int]]:
    """Blocks end at the end of a word, where cutting does not change how a text is tokenized."""
    line, text = 1, file.read(_BLOCK_CHARACTERS)
    while text:
        more = file.read(_BLOCK_CHARACTERS)
        word = _LAST_WORD_END.match(text) if more else None
        block = text[: word.end()] if word else text
        _check_decoded(path, line, block)
        if more or line > 1 or block.strip():
            yield TextRow(line, block, ends=not more), len(block)
        line += block.count("\n")
        text = text[len(block) :] + more


def _json_rows(path: Path, file: TextIO) -> Iterator[tuple[Row, int]]:
    for line, text in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
        if len(text) > MAX_ROW_CHARACTERS:
            raise InputError(f"{path}:{line}: longer than the limit of {MAX_ROW_CHARACTERS:,} characters; split it")
        text = text.strip().lstrip("\ufeff")  # Files joined with cat keep the byte-order mark of each.
        if text:
            _check_decoded(path, line, text)
            try:
                yield _parse_row(line, text), len(text)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}:{line}: {error}") from None


def _parse_row(line: int, text: str) -> Row:
    if not text.startswith("{"):
        raise ValueError('expected one JSON object per line, such as {"text": "..."}, and no array around them')
    try:
        row = _lower_keys(json.loads(text))
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not valid JSON ({error.msg}, column {error.colno}); write one whole object per line"
        ) from None
    if "input_ids" in row:
        return _token_row(line, row)
    if "messages" in row:
        return ChatRow(line, _messages(row["messages"], "messages"))
    if "prompt" in row and "completion" in row:
        if isinstance(row["prompt"], list):
            return ChatRow(line, _messages(row["prompt"], "prompt") + _messages(row["completion"], "completion"))
        return CompletionRow(line, _string(row["prompt"], "prompt"), _string(row["completion"], "completion"))
    if "text" in row:
        return TextRow(line, _string(row["text"], "text"))
    found = ", ".join(list(row)[:8]) or "none"
    raise ValueError(f"needs the key 'text', 'messages', 'input_ids', or 'prompt' and 'completion'; found {found:.200}")


def _lower_keys(entries: dict[str, Any]) -> dict[str, Any]:
    """Tables that were saved as JSON Lines give a null for each column that a row lacks."""
    return {key.strip().lower(): value for key, value in entries.items() if value is not None}


def _string(value: Any, field: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{field}: should be a string, found {value!r:.60}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{field}: holds half of a \\u surrogate pair; remove it") from None
    return value


def _messages(value: Any, field: str) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not value or not all(isinstance(message, dict) for message in value):
        raise ValueError(f'{field}: should be a list of {{"role": ..., "content": ...}}, found {value!r:.60}')
    messages = [_lower_keys(message) for message in value]
    for index, message in enumerate(messages):
        message["role"] = _string(message.get("role"), f"{field}[{index}].role").strip().lower()
        content = message.get("content", "" if "tool_calls" in message else None)
        message["content"] = _string(content, f"{field}[{index}].content")
    return messages


def _whole_numbers(values: Any, field: str) -> list[int]:
    """A table library may write 7 as 7.0."""
    kinds = set(map(type, values)) if isinstance(values, list) else set()
    if kinds == {int}:
        return values
    if kinds and kinds <= {int, float} and all(value % 1 == 0 for value in values):
        return list(map(int, values))
    raise ValueError(f"{field}: should be a list of whole numbers, found {values!r:.60}")


def _token_row(line: int, row: dict[str, Any]) -> TokenRow:
    columns = {key: _whole_numbers(row[key], key) for key in ("input_ids", "labels", "attention_mask") if key in row}
    for key, values in columns.items():
        if len(values) != len(row["input_ids"]):
            raise ValueError(f"{key}: has {len(values)} entries but input_ids has {len(row['input_ids'])}; match them")
    ids, labels = columns["input_ids"], columns.get("labels", columns["input_ids"])
    if min(ids) < 0:
        raise ValueError(f"input_ids: {min(ids)} is not a token; use {IGNORED} in labels only")
    if min(labels) < 0 and (wrong := [label for label in labels if label < 0 and label != IGNORED]):
        raise ValueError(f"labels: {wrong[0]} is not a token; use {IGNORED} to ignore a position")
    if mask := columns.get("attention_mask"):
        ids, labels = ([value for value, kept in zip(each, mask, strict=True) if kept] for each in (ids, labels))
    return TokenRow(line, ids, labels)
