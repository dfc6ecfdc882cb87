"""A chat template, and what a trial conversation shows of the way it opens and closes an answer."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from uniorch.train.data.chat.units import Units
from uniorch.train.data.messages import ASSISTANT, Message

_NOW = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
_TRIAL = [{"role": role, "content": f"7391{index}7391"} for index, role in enumerate(("user", ASSISTANT) * 2)]
_SYSTEM = {"role": "system", "content": "Answer."}


class TemplateError(Exception):
    """The template raised an exception."""


@dataclass(frozen=True)
class Frame:
    """What a template writes around an answer.

    ``header`` is what the generation prompt adds. ``closing`` ends an answer that another turn follows. ``ending``
    comes after the last answer, and its first part, ``last_closing``, belongs to that answer.
    """

    header: str = ""
    closing: str = ""
    ending: str = ""
    last_closing: str = ""


class Template:
    """One of a tokenizer's templates. Its clock stands still, so that it writes one date in every rendering."""

    def __init__(self, tokenizer: Any, source: str, units: Units, arguments: dict[str, Any]) -> None:
        now = datetime.now()
        self.source = _NOW.sub(lambda call: json.dumps(now.strftime(call[2]), ensure_ascii=False), source)
        self.units = units
        self._tokenizer = tokenizer
        self._needs_parts = False
        self.frame = self._try_out(arguments)

    def render(
        self, messages: Sequence[Message], arguments: dict[str, Any], *, prompt: bool = False, source: str = ""
    ) -> str:
        if self._needs_parts:
            messages = [each | {"content": [{"type": "text", "text": each["content"] or ""}]} for each in messages]
        try:
            return self._tokenizer.apply_chat_template(
                list(messages),
                chat_template=source or self.source,
                tokenize=False,
                add_generation_prompt=prompt,
                **arguments,
            )
        except Exception as error:  # A template may raise anything.
            raise TemplateError(" ".join(str(error).split())[:200]) from None

    def _try_out(self, arguments: dict[str, Any]) -> Frame:
        """Also finds whether content must be a list of parts, as in the templates of vision models."""
        for self._needs_parts in (False, True):
            for opening in ([], [_SYSTEM]):
                with suppress(TemplateError, ValueError):
                    return self._frame(opening, arguments)
        self._needs_parts = False
        return Frame()

    def _frame(self, opening: list[Message], arguments: dict[str, Any]) -> Frame:
        _, first, question, last = (message["content"] for message in _TRIAL)
        text = self.render(opening + _TRIAL, arguments)
        if self._needs_parts and re.search(rf"""['"]text['"]: *['"]{last}""", text):
            raise ValueError("The template writes the list, not its text.")
        ending = text[text.index(last) + len(last) :]
        asking = text.rindex(question)
        gap = text[:asking].partition(first)[2] or ending  # Some templates leave earlier answers out.
        asked, prompt = (self.render(opening + _TRIAL[:1], arguments, prompt=flag) for flag in (False, True))
        header = prompt[self.units.shared(prompt, asked) :]

        closing = ending[: self.units.shared(ending, gap)]
        has_words = any(unit["word"] for unit in self.units.unit.finditer(ending, len(closing)))
        tags = list(self.units.tag.finditer(gap))
        if closing != ending and len(tags) > 1 and (has_words or not self.units.tag.search(closing)):
            # The last answer has a closing tag of its own, or the header of a next one always follows it.
            end = tags[0].end()
            closing = gap[: end + 1] if gap.startswith("\n", end) else gap[:end]
            if has_words and ending.startswith(closing):
                return Frame(header or ending[len(closing) :], closing, ending, closing)
        return Frame(header, closing, ending, ending)
