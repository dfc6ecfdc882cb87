"""Anchors: labels put into messages, which show where a template writes each of them.

Searching for a message's own words would not do, since they may be short, repeated, trimmed or escaped.
"""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass, field
from typing import Any

from uniorch.train.data.chat.units import Units
from uniorch.train.data.messages import ASSISTANT, Message
from uniorch.train.data.offsets import Span

END_OF_REASONING = "</think>"
_SEARCHED_CHARACTERS = 120
_COMMENT = re.compile(r"\{#.*?#\}", re.DOTALL)
_MARK = re.compile(r"\{%([-+]?)\s*(generation|endgeneration)\s*([-+]?)%\}")


@dataclass
class Located:
    """A rendered text without its anchors, and their places in it by the index of their message."""

    text: str
    contents: dict[int, int] = field(default_factory=dict)
    calls: dict[int, list[int]] = field(default_factory=dict)
    marks: list[Span] = field(default_factory=list)

    def places(self, index: int) -> list[int]:
        return sorted(([self.contents[index]] if index in self.contents else []) + self.calls.get(index, []))


def visible(message: Message) -> str:
    """A message's content, without the reasoning that an answer may begin with."""
    content = message.get("content") or ""
    return content.rpartition(END_OF_REASONING)[2] if message["role"] == ASSISTANT else content


def has_marks(template: str) -> bool:
    return _MARK.search(_COMMENT.sub("", template)) is not None


class Anchors:
    """Writes and reads anchors that do not occur in ``text``. They are of signs that no filter changes."""

    def __init__(self, text: str, units: Units) -> None:
        self._prefix = next(prefix for number in itertools.count(7391) if (prefix := f"~{number}~") not in text)
        self._pattern = re.compile(rf"{self._prefix}([0-3])(\d*)-?(\d*)~")
        self._units = units

    def in_message(self, message: Message, index: int) -> Message:
        """The message with an anchor in the last word of its content, and after the name of each call."""
        message = dict(message)
        if shown := visible(message).strip():
            content = message["content"]
            place = len(content.rstrip()) - self._distance_from_end(shown[-_SEARCHED_CHARACTERS:])
            message["content"] = f"{content[:place]}{self._prefix}0{index}~{content[place:]}"
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                _renamed(call, f"{self._prefix}1{index}-{number}~") for number, call in enumerate(calls)
            ]
        return message

    def in_template(self, template: str) -> str:
        """The template with an anchor in place of each ``generation`` mark, and the same scopes and whitespace."""

        def replace(mark: re.Match[str]) -> str:
            before, name, after = mark.groups()
            if name == "generation":
                return f"{{%{before} with %}}{{% if true %}}{self._prefix}2~{{% endif {after}%}}"
            return f"{{%{before} if true %}}{self._prefix}3~{{% endif %}}{{% endwith {after}%}}"

        return _MARK.sub(replace, template)

    def locate(self, rendered: str) -> Located:
        pieces = self._pattern.split(rendered)
        located = Located("".join(pieces[::4]))
        place = opened = 0
        calls = set()
        contents: dict[int, list[int]] = {}
        for text, kind, index, number in zip(*(pieces[start::4] for start in range(4)), strict=False):
            place += len(text)
            if kind == "0":
                contents.setdefault(int(index), []).append(place)
            elif kind == "1" and (index, number) not in calls:  # A tool's result may repeat the name.
                calls.add((index, number))
                located.calls.setdefault(int(index), []).append(place)
            elif kind == "2":
                opened = place
            elif kind == "3":
                located.marks.append((opened, place))
        # A template may quote a message elsewhere too. Its own place is the first after the message before.
        place = 0
        for message, places in sorted(contents.items()):
            place = located.contents[message] = next((each for each in places if each >= place), places[-1])
        return located

    def _distance_from_end(self, text: str) -> int:
        """Templates look for tags and for switches such as /nothink, so these stay whole."""
        units = list(self._units.unit.finditer(text))
        for unit in reversed(units):
            if unit["word"] and text[unit.start() - 1 : unit.start()] != "/":
                return len(text) - unit.end() + 1
        return len(text) - units[-1].start() if text[0] != "/" else len(text)


def _renamed(call: dict[str, Any], suffix: str) -> dict[str, Any]:
    if "function" in call:
        return call | {"function": _renamed(call["function"], suffix)}
    return call | {"name": call["name"] + suffix}
