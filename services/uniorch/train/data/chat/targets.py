"""A chat row's text with its targets, each answer ending in a stop token."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from uniorch.train.data.cells import string
from uniorch.train.data.chat.anchors import END_OF_REASONING
from uniorch.train.data.chat.conversation import Conversation, render_row
from uniorch.train.data.chat.template import Template, TemplateError
from uniorch.train.data.chat.turns import Turn, TurnFinder, UncertainTurnError, marked_turns
from uniorch.train.data.chat.units import Units
from uniorch.train.data.messages import REASONING_KEYS, Message
from uniorch.train.data.offsets import Span
from uniorch.train.data.rows import ChatRow, RowError

_CONTEXT_ARGUMENTS = ("tools", "documents")
_ANSWER = "7391"


@dataclass(frozen=True)
class Targets:
    """A text, and the spans of characters in it that are trained. Each of the ``notes`` completes "Rows in which".

    ``new_stop`` is the token that ends the last answer, if the model does not stop at it yet.
    """

    text: str
    spans: list[Span]
    turns_without_target: int = 0
    notes: tuple[str, ...] = ()
    new_stop: str | None = None


class ChatTargets:
    """Finds the targets of chat rows. ``stops`` are the texts of the stop tokens; the first is added where needed."""

    def __init__(self, tokenizer: Any, stops: tuple[str, ...]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._added = {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens}
        self._units = Units(self._added)
        self._templates: dict[str, Template] = {}
        options = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*options, "self", "messages", "conversations"} - set(_CONTEXT_ARGUMENTS)

    def find(self, row: ChatRow) -> Targets:
        chat = render_row(self._template(row), row)
        string(chat.text, row.column)
        try:
            turns = marked_turns(chat, row.trained) if chat.has_marks else TurnFinder(chat).turns()
        except UncertainTurnError as error:
            raise RowError(
                f"{row.column}: it is not certain where the chat template writes message {error.args[0] + 1}; set "
                "chat_template to a copy with {% generation %} and {% endgeneration %} around each answer"
            ) from None
        turns = {index: turns[index] for index in row.trained if index in turns}
        notes = dict.fromkeys(_omissions(chat, turns))

        spans: list[Span] = []
        additions: dict[int, str] = {}
        new_stop = None
        following = dict(itertools.pairwise(chat.answers))
        for index, turn in turns.items():
            *others, (start, end) = turn.spans
            if not turn.continues or following.get(index) not in turns:
                end, addition = self._close(chat, index, start, end, is_last=index == row.trained[-1])
                if addition is None:
                    raise RowError(
                        f"{row.column}: nothing ends an answer, as neither the chat template nor the tokenizer has a "
                        "stop token; give the tokenizer an eos_token"
                    )
                if addition:
                    additions[end] = addition
                elif index == row.trained[-1] and not any(stop in chat.text[start:end] for stop in self._stops):
                    new_stop = self._closing_token(chat, index, chat.text[start:end])
                    if new_stop is None:
                        notes["the last answer ends in a token that is not among the model's stop tokens"] = None
            spans += [*others, (start, end)]
        text, spans = _with_additions(chat.text, sorted(spans), additions)
        return Targets(text, spans, len(row.trained) - len(turns), tuple(notes), new_stop)

    def prompt(self, row: ChatRow) -> Targets:
        """The row up to where its next answer begins."""
        chat = render_row(template := self._template(row), row)
        try:
            text = string(template.render(chat.messages, chat.arguments, prompt=True), row.column)
        except TemplateError as error:
            raise RowError(f"{row.column}: the chat template asks for no answer here ({error}); correct it") from None
        return Targets(text, [], notes=tuple(dict.fromkeys(_omissions(chat, {}))))

    def _template(self, row: ChatRow) -> Template:
        if reserved := sorted(self._reserved & row.arguments.keys()):
            raise RowError(f"chat_template_kwargs: {reserved[0]} is not a variable of a template; remove it")
        try:
            source = self._tokenizer.get_chat_template(tools=row.arguments.get("tools"))
        except ValueError:
            raise RowError(
                f"{row.column}: the tokenizer has no chat template; set chat_template, use an instruct model's "
                "tokenizer, or give prompt and completion as strings"
            ) from None
        if source not in self._templates:
            self._templates[source] = Template(self._tokenizer, source, self._units, row.arguments)
        return self._templates[source]

    def _close(self, chat: Conversation, index: int, start: int, end: int, is_last: bool) -> tuple[int, str | None]:
        """The end of an answer with its closing token, and the stop token to add there if it has none."""
        text, frame = chat.text, chat.template.frame
        stop = self._stops[0] if self._stops else None
        for closing in (frame.closing.rstrip(), frame.last_closing.rstrip()):
            if not (tags := self._units.tag.findall(closing)):
                continue
            if not text[start:end].rstrip().endswith(closing):
                # Generation marks may end before the closing, or within it.
                begun = next((each for each in range(len(closing)) if text.startswith(closing, end - each)), None)
                if begun is None:
                    continue
                end += len(closing) - begun
            is_token = not self._added.isdisjoint(tags) or closing.endswith(self._stops)
            return start + len(text[start:end].rstrip(" ")), stop if is_last and not is_token else ""

        written = text[start:end].rstrip()
        if written.endswith(self._stops):
            return end, ""
        following = self._units.next_tag.match(text, end)
        if following and following[1] in self._stops:
            return following.end(), ""  # As in GLM, where the next turn's role ends an answer.
        closer = frame.closing.rstrip()
        if self._units.tag.search(closer) and not closer.endswith(self._stops):
            tags = self._units.tag.findall(written)
            if tags and written.endswith(tags[-1]) and tags[-1] in self._added:
                return end, ""  # A tool call with a closing token of its own.
        return end, (self._next_role(chat, index) if end == len(text) else None) or stop

    def _closing_token(self, chat: Conversation, index: int, answer: str) -> str | None:
        """The last token of an answer, unless the template closes a final answer otherwise.

        In gpt-oss, ``<|end|>`` closes earlier answers and also reasoning, where generating must go on.
        """
        token = next((tag for tag in reversed(self._units.tag.findall(answer)) if tag in self._added), None)
        is_final = index == len(chat.messages) - 1
        return token if token and (is_final or token in chat.template.frame.last_closing) else None

    def _next_role(self, chat: Conversation, index: int) -> str | None:
        """The stop token with which the template would open the turn after the last."""
        message = chat.messages[index]
        question = {"role": "user", "content": "?"}
        following = question | {"role": "tool"} if "tool_calls" in message else question
        with suppress(TemplateError):
            text = chat.template.render([question, message | {"content": _ANSWER}, following], chat.arguments)
            tags = self._units.tag.findall(text, text.rfind(_ANSWER))
            return next((tag for tag in reversed(tags) if tag in self._stops), None)
        return None


def _omissions(chat: Conversation, turns: dict[int, Turn]) -> Iterator[str]:
    """What a row holds that its text or its targets do not."""
    for index, message in enumerate(chat.messages):
        if chat.lacks_content(index):
            what = "the text beside a tool call" if "tool_calls" in message else f"a message of the {message['role']}"
            yield f"the chat template leaves out {what}"
        reasoning = _reasoning(message) if index in turns else ""
        if reasoning and not any(reasoning in chat.text[start:end] for start, end in turns[index].spans):
            yield "the chat template leaves an answer's reasoning out of the targets"
    for name in chat.arguments:
        is_used = name in chat.template.source
        if is_used and name in _CONTEXT_ARGUMENTS:
            with suppress(TemplateError):
                others = {key: value for key, value in chat.arguments.items() if key != name}
                is_used = chat.template.render(chat.messages, others) != chat.text
        if not is_used:
            yield f"the chat template does not use {name!r:.40}"


def _reasoning(message: Message) -> str:
    written = (message["content"] or "").rpartition(END_OF_REASONING)[0].rpartition("<think>")[2]
    return str(next((message[key] for key in REASONING_KEYS if message.get(key)), written)).strip()


def _with_additions(text: str, spans: list[Span], additions: dict[int, str]) -> tuple[str, list[Span]]:
    """Inserts each addition at the end of the span that it is for."""
    pieces, moved = [], []
    copied = shift = 0
    for start, end in spans:
        addition = additions.pop(end, "")
        pieces += [text[copied:end], addition]
        moved.append((start + shift, end + shift + len(addition)))
        copied = end
        shift += len(addition)
    return "".join(pieces) + text[copied:], moved
