"""The forms that a row of data may have, and which of them a record is."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from uniorch.train.data.cells import (
    RowError,
    named_cells,
    objects,
    string,
    structure,
    truth,
    whole_numbers,
    without_nulls,
)
from uniorch.train.data.messages import ASSISTANT, Message, parse_messages, refuse_media

__all__ = ["COLUMNS", "IGNORED", "ChatRow", "CompletionRow", "Row", "RowError", "TextRow", "TokenRow", "parse_row"]

IGNORED = -100

_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask")
_SHAREGPT = ("conversations", "conversation")
_SWITCHES = ("enable_thinking", "reasoning_effort")
_PAIRS = ("chosen", "rejected", "completions", "response_j", "chosen_response", "rejected_response")
_VERDICTS = ("label", "kto_tag")

COLUMNS = (
    *("text", "messages", "prompt", "completion", "input_ids", "labels", "attention_mask", *_MASKS, *_SHAREGPT),
    *("instruction", "input", "output", "system", "history", "tools", "documents", "chat_template_kwargs", *_SWITCHES),
)


@dataclass(frozen=True)
class TextRow:
    """Plain text, to be packed. A long document comes in blocks: the first ``starts`` it, the last ``ends`` it."""

    text: str
    starts: bool = True
    ends: bool = True


@dataclass(frozen=True)
class ChatRow:
    """A conversation, with the indices of the messages to train on and further arguments for the chat template."""

    messages: list[Message]
    trained: list[int]
    arguments: dict[str, Any] = field(default_factory=dict)
    column: str = "messages"


@dataclass(frozen=True)
class CompletionRow:
    prompt: str
    completion: str


@dataclass(frozen=True)
class TokenRow:
    input_ids: list[int]
    labels: list[int]


Row = TextRow | ChatRow | CompletionRow | TokenRow


def parse_row(record: Mapping[str, Any], *, padded: bool = False) -> Row:
    """The row that a record holds, in the first form whose columns it has.

    ``padded`` is for Parquet and Arrow, where each object has a null for every key that only others have. Without it
    a null in a tool's schema or in a call's arguments is a value.
    """
    cells = named_cells(record)
    try:
        return _first_form(cells, padded)
    except RecursionError:
        raise RowError("row: is nested too deeply; flatten it") from None


def _first_form(cells: dict[str, Any], padded: bool) -> Row:
    if cells.get("input_ids", "") != "":
        return _token_row(cells)
    for key in _MASKS:
        if cells.get(key, "") != "":
            raise RowError(f"{key}: marks tokens, but the row has no input_ids; add them, or remove the column")
    if cells.get("messages", "") != "":
        return _chat_row(cells, "messages", parse_messages(cells["messages"], "messages", padded=padded), padded)
    if "prompt" in cells and "completion" in cells:
        return _completion_row(cells, padded)
    if "text" in cells:
        return TextRow(string(cells["text"], "text"))
    for key in _PAIRS:
        if key in cells:
            raise _preference_error(key, "map the better answer to completion with columns")
    for key in _SHAREGPT:
        if key in cells:
            return _chat_row(cells, key, parse_messages(cells[key], key, padded=padded), padded)
    if "instruction" in cells and "output" in cells:
        return _chat_row(cells, "instruction", _alpaca_turns(cells), padded)
    found = ", ".join(list(cells)[:8]) or "none"
    raise RowError(
        "columns: a row needs the key 'text', 'messages', 'conversations', 'input_ids', 'prompt' and 'completion', "
        f"or 'instruction' and 'output', but found {found:.200}; name yours in the job's data, as in "
        "columns: {prompt: question, completion: answer}"
    )


def _preference_error(column: str, remedy: str) -> RowError:
    return RowError(f"{column}: this is preference data (DPO, KTO), and only supervised rows are trained; {remedy}")


def _check_example(cells: dict[str, Any]) -> None:
    """Refuses a row whose other columns say that its text is not, or not all, what should be learnt."""
    refuse_media(cells)
    for key in _VERDICTS:
        if truth(cells.get(key)) is not None:
            raise _preference_error(key, "keep the good rows, and remove the column")
    if cells.get("weight") in (0, "0"):
        raise RowError("weight: a row has no weight of its own; remove the rows of weight 0, or put it on a message")


def _completion_row(cells: dict[str, Any], padded: bool) -> Row:
    prompt, completion = cells["prompt"], cells["completion"]
    if holds_messages(prompt) and holds_messages(completion):
        prompt, completion = structure(prompt, "prompt"), structure(completion, "completion")
    if not isinstance(prompt, list) and not isinstance(completion, list):
        _check_example(cells)
        return CompletionRow(string(prompt, "prompt"), string(completion, "completion"))

    def turns(value: Any, column: str, role: str) -> list[tuple[Message, bool]]:
        if isinstance(value, list):
            return parse_messages(value, column, padded=padded)
        return [_turn(role, value, column)]

    context = [(message, False) for message, _ in turns(prompt, "prompt", "user")]
    return _chat_row(cells, "completion", context + turns(completion, "completion", ASSISTANT), padded)


def holds_messages(value: Any) -> bool:
    """Whether a cell is the JSON text of messages, as a table stores them."""
    if not isinstance(value, str) or not value.startswith("["):
        return False
    try:
        entries = objects(value, "", "")
    except RowError:
        return False
    return bool(entries) and all("role" in entry for entry in entries)


def _turn(role: str, content: Any, column: str) -> tuple[Message, bool]:
    return {"role": role, "content": string(content, column)}, role == ASSISTANT


def _alpaca_turns(cells: dict[str, Any]) -> list[tuple[Message, bool]]:
    turns = []
    history = structure(cells.get("history"), "history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise RowError(f"history: should be a list of pairs, found {history!r:.60}; write [[question, answer], ...]")
    for question, answer in history:
        turns += [_turn("user", question, "history"), _turn(ASSISTANT, answer, "history")]
    request = string(cells["instruction"], "instruction")
    if (given := string(cells.get("input", ""), "input")).strip():
        request += f"\n\n{given}"
    return [*turns, _turn("user", request, "instruction"), _turn(ASSISTANT, cells["output"], "output")]


def _chat_row(cells: dict[str, Any], column: str, turns: list[tuple[Message, bool]], padded: bool) -> ChatRow:
    _check_example(cells)
    if cells.get("system") and turns[0][0]["role"] != "system":
        turns = [_turn("system", cells["system"], "system"), *turns]
    trained = [index for index, (_, is_trained) in enumerate(turns) if is_trained]
    return ChatRow([message for message, _ in turns], trained, _template_arguments(cells, padded), column)


def _template_arguments(cells: dict[str, Any], padded: bool) -> dict[str, Any]:
    given = cells.get("chat_template_kwargs")
    arguments = structure(without_nulls(given), "chat_template_kwargs") or {}
    if not isinstance(arguments, dict):
        raise RowError(
            f'chat_template_kwargs: should be an object, found {given!r:.60}; write it as {{"enable_thinking": false}}'
        )
    for key in _SWITCHES:
        if (value := cells.get(key, "")) != "":
            arguments[key] = value if truth(value) is None else truth(value)
    tools, documents = (arguments.pop(key, None) for key in ("tools", "documents"))
    if structure(tools := cells.get("tools") or tools, "tools"):
        found = objects(tools, "tools", '{"type": "function", "function": ...}', padded=padded)
        arguments["tools"] = list(map(_with_schema, found))
    if found := _documents(cells.get("documents") or documents, padded):
        arguments["documents"] = found
    return arguments


def _documents(value: Any, padded: bool) -> list[dict[str, Any]]:
    """A document may also be its bare text."""
    if isinstance(value, str):
        value = structure(value, "documents") if value.lstrip().startswith("[") else value and [value]
    if isinstance(value, list):
        value = [{"text": each} if isinstance(each, str) else each for each in value]
    return objects(value, "documents", '{"title": ..., "text": ...}', padded=padded) if value else []


def _with_schema(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool whose parameters are an object, where a table stored them as JSON text."""
    if isinstance(tool.get("function"), dict):
        return tool | {"function": _with_schema(tool["function"])}
    if isinstance(tool.get("parameters"), str):
        return tool | {"parameters": structure(tool["parameters"], "tools") or {}}
    return tool


def _token_row(cells: dict[str, Any]) -> TokenRow:
    keys = ("input_ids", "labels", "attention_mask", *_MASKS)
    columns = {key: whole_numbers(cells[key], key) for key in keys if cells.get(key, "") != ""}
    ids = columns["input_ids"]
    labels = columns.get("labels", ids)
    for key, values in columns.items():
        if len(values) != len(ids):
            raise RowError(f"{key}: has {len(values)} entries but input_ids has {len(ids)}; match them")
    if min(ids) < 0:
        raise RowError(f"input_ids: {min(ids)} is not a token; use {IGNORED} in labels only")
    if min(labels) < 0 and (wrong := [label for label in labels if label < 0 and label != IGNORED]):
        raise RowError(f"labels: {wrong[0]} is not a token; use {IGNORED} to ignore a position")
    for key in _MASKS:
        if mask := columns.get(key):
            if other := set(mask) - {0, 1}:
                raise RowError(f"{key}: holds {min(other)}; use 1 for a token to train on and 0 for the others")
            labels = [label if kept else IGNORED for label, kept in zip(labels, mask, strict=True)]
    if mask := columns.get("attention_mask"):
        ids, labels = ([value for value, kept in zip(each, mask, strict=True) if kept] for each in (ids, labels))
    return TokenRow(ids, labels)
