"""A row as its template writes it: the text, and where each message stands in it."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from uniorch.train.data.chat.anchors import Anchors, Located, has_marks, visible
from uniorch.train.data.chat.template import Template, TemplateError
from uniorch.train.data.messages import ASSISTANT, REASONING_KEYS, Message
from uniorch.train.data.rows import ChatRow, RowError

ANOTHER_TEMPLATE = "set chat_template to one that has a place for them"


class Conversation:
    """Rendered twice, with anchors and without. Anchors that change the text are given up."""

    def __init__(self, template: Template, messages: list[Message], arguments: dict[str, Any]) -> None:
        self.template, self.messages, self.arguments = template, messages, arguments
        self.text = template.render(messages, arguments)
        self._anchors = Anchors(self.text, template.units)
        source = self._anchors.in_template(template.source)
        anchored = [self._anchors.in_message(message, index) for index, message in enumerate(messages)]
        self.located, self._written, self.has_marks = Located(self.text), messages, False
        for written in (anchored, messages):
            with suppress(TemplateError):
                located = self._anchors.locate(template.render(written, arguments, source=source))
                if located.text == self.text:
                    self.located, self._written, self.has_marks = located, written, has_marks(template.source)
                    break
        self.is_anchored = self._written is anchored
        self.answers = [index for index, message in enumerate(messages) if message["role"] == ASSISTANT]

    def excerpt(self, indices: Sequence[int], *, prompt: bool = False, calls_only: bool = False) -> Located | None:
        """Some of the messages as a conversation of their own, if the template takes that.

        With ``calls_only`` the last of them has no content.
        """
        messages = [self._written[index] for index in indices]
        if calls_only:
            messages[-1] = messages[-1] | {"content": ""}
        try:
            text = self.template.render(messages, self.arguments, prompt=prompt)
        except TemplateError:
            return None
        return self._anchors.locate(text)

    def is_plain(self, index: int) -> bool:
        """Whether an answer is its content alone, with no reasoning or tool call."""
        message = self.messages[index]
        return visible(message) == message["content"] and not any(map(message.get, ("tool_calls", *REASONING_KEYS)))

    def lacks_content(self, index: int) -> bool:
        content = visible(self.messages[index]).strip()
        return bool(content) and not (index in self.located.contents if self.is_anchored else content in self.text)

    def lacks_calls(self, index: int) -> bool:
        calls = self.messages[index].get("tool_calls", ())
        if self.is_anchored:
            return len(self.located.calls.get(index, ())) < len(calls)
        return any(call.get("function", call)["name"] not in self.text for call in calls)


def render_row(template: Template, row: ChatRow) -> Conversation:
    """The row with its tool calls in a spelling that the template writes out. Refuses what it would spoil."""
    problem = ""
    for messages in _spellings(template, row):
        try:
            chat = Conversation(template, messages, row.arguments)
        except TemplateError as error:
            problem = problem or (
                f"the chat template refuses these messages ({error}); correct the roles, or set chat_template"
            )
            continue
        if not any(map(chat.lacks_calls, chat.answers)):
            break
        problem = f"the chat template leaves out tool calls; {ANOTHER_TEMPLATE}"
    else:
        raise RowError(f"{row.column}: {problem}")
    for index, message in enumerate(row.messages):
        if message["role"] not in (ASSISTANT, "system", "developer") and chat.lacks_content(index):
            raise RowError(
                f"{row.column}: the chat template leaves out messages of the role {message['role']!r:.40}; "
                f"correct the role, or {ANOTHER_TEMPLATE}"
            )
    return chat


def _spellings(template: Template, row: ChatRow) -> Iterator[list[Message]]:
    """Most templates want a call's arguments as an object, some as JSON text, and some want no content beside it."""
    if not any("tool_calls" in message for message in row.messages):
        yield row.messages
        return
    decoded = _with_arguments(row.messages, _as_object)
    encoded = _with_arguments(row.messages, _as_text)
    if decoded != row.messages:
        # A template that writes JSON text as it stands keeps the row's own spacing.
        with suppress(TemplateError):
            respaced = _with_arguments(decoded, _as_text)
            if template.render(respaced, row.arguments) == template.render(decoded, row.arguments):
                yield row.messages
    for messages in (decoded, encoded):
        yield messages
        yield [each | {"content": each["content"] or None} if "tool_calls" in each else each for each in messages]


def _with_arguments(messages: list[Message], convert: Callable[[Any], Any]) -> list[Message]:
    def converted(call: dict[str, Any]) -> dict[str, Any]:
        if "function" in call:
            return call | {"function": converted(call["function"])}
        return call | {"arguments": convert(call.get("arguments", {}))}

    return [
        each | {"tool_calls": list(map(converted, each["tool_calls"]))} if "tool_calls" in each else each
        for each in messages
    ]


def _as_object(arguments: Any) -> Any:
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(arguments or "{}")
    return arguments


def _as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)
