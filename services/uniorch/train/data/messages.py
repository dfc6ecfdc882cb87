"""A row's messages, brought from their several spellings into the one that chat templates read."""

from __future__ import annotations

from typing import Any

from uniorch.train.data.cells import RowError, named_cells, objects, string, structure, truth, without_nulls

Message = dict[str, Any]

ASSISTANT = "assistant"
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "ai", "model"), ASSISTANT)
_SHAREGPT_ROLES = _ROLES | {"observation": "tool", "function_response": "tool", "function_call": ASSISTANT}
_WEIGHT_KEYS = ("weight", "train", "training", "loss", "loss_mask")
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_KEYS = ("image", "images", "image_url", "audio", "audios", "video", "videos")


def parse_messages(value: Any, column: str, *, padded: bool) -> list[tuple[Message, bool]]:
    """Each message, and whether it is an answer to train on."""
    entries = objects(value, column, '{"role": ..., "content": ...}')
    if not entries:
        raise RowError(f"{column}: should be a list of messages, found none; add some, or remove the row")
    return [_message(named_cells(entry), f"{column}[{index}]", padded) for index, entry in enumerate(entries)]


def refuse_media(cells: dict[str, Any], prefix: str = "") -> None:
    for key in _MEDIA_KEYS:
        if cells.get(key):
            raise RowError(f"{prefix}{key}: images, audio and video cannot be trained on; keep only rows of text")


def _message(message: Message, column: str, padded: bool) -> tuple[Message, bool]:
    refuse_media(message, f"{column}.")
    sharegpt = "role" not in message and "from" in message
    role_key = "from" if sharegpt else "role"
    content_key = "value" if "value" in message and "content" not in message else "content"
    role = string(message.pop(role_key, None), f"{column}.{role_key}").strip().lower()
    content = message.pop(content_key, None)
    message["role"] = (_SHAREGPT_ROLES if sharegpt else _ROLES).get(role, role)

    if sharegpt and role == "function_call":
        message["function_call"] = content
        content = ""
    if called := structure(message.pop("function_call", None), f"{column}.function_call"):
        functions = called if isinstance(called, list) else [called]
        message.setdefault("tool_calls", [{"type": "function", "function": function} for function in functions])
    if content is None and any(key in message for key in ("tool_calls", *REASONING_KEYS)):
        content = ""
    if calls := message.pop("tool_calls", None):
        found = objects(calls, f"{column}.tool_calls", '{"type": "function", "function": ...}', padded=padded)
        if found:
            message["tool_calls"] = [_tool_call(call, f"{column}.tool_calls", padded) for call in found]

    if isinstance(content, list):
        content = _join_parts(content, message, f"{column}.{content_key}")
    message["content"] = string(content, f"{column}.{content_key}")
    return message, _is_weighted(message, column) and message["role"] == ASSISTANT


def _tool_call(call: dict[str, Any], column: str, padded: bool) -> dict[str, Any]:
    call = {key: value for key, value in call.items() if value is not None}
    if "function" in call:
        call["function"] = structure(without_nulls(call["function"]) if padded else call["function"], column)
    function = call.get("function", call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError(f'{column}: a call has no name; write {{"function": {{"name": ..., "arguments": ...}}}}')
    return call


def _join_parts(parts: list[Any], message: Message, column: str) -> str:
    """The text of the parts. Parts of reasoning move to the message's ``reasoning_content``."""
    texts = []
    for index, entry in enumerate(parts):
        place = f"{column}[{index}]"
        part = named_cells(entry) if isinstance(entry, dict) else {"text": entry}
        kind = part.get("type", "text")
        if kind in REASONING_KEYS:
            reasoning = string(part.get(kind, part.get("text")), f"{place}.{kind}")
            message["reasoning_content"] = f"{message.get('reasoning_content', '')}{reasoning}"
        elif kind in _TEXT_PARTS:
            refuse_media(part, f"{place}.")
            texts.append(string(part.get("text"), f"{place}.text"))
        else:
            raise RowError(
                f"{place}: a part of type {kind!r:.40} is not text, and images, audio and video cannot be trained on; "
                "keep only rows of text"
            )
    return "".join(texts)


def _is_weighted(message: Message, column: str) -> bool:
    weighted = True
    for key in _WEIGHT_KEYS:
        value = message.pop(key, 1)
        if value in (0, "0") or truth(value) is False:
            weighted = False
        elif value not in (1, "1") and not truth(value):
            raise RowError(f"{column}.{key}: should be 0 or 1, found {value!r:.60}; a turn is trained whole or not")
    return weighted
