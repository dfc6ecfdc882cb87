"""Where each answer starts and ends, in a template without ``generation`` marks.

An answer starts where the generation prompt would end, and ends where the conversation would if it stopped there.
Templates write earlier turns differently from the last, so the texts are compared from the nearest anchor on, not from
their beginning. That also lets a few messages stand for all the earlier ones, and keeps the cost linear.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from uniorch.train.data.chat.anchors import Located, visible
from uniorch.train.data.chat.conversation import Conversation
from uniorch.train.data.messages import ASSISTANT
from uniorch.train.data.offsets import Span

_REASONING_TAG = re.compile(r"<[^<>\s]*think[^<>\s]*>|\[THINK\]|<\|channel>thought")
_NO_REASONING = re.compile(r"(?<=<think>\n)\n+(?=</think>)")


class UncertainTurnError(Exception):
    """Its argument is the index of a message whose place in the text is not certain."""


@dataclass
class Turn:
    """The parts of the text that the model writes for one message. A later answer ``continues`` one left open."""

    spans: list[Span]
    continues: bool = False


class TurnFinder:
    def __init__(self, chat: Conversation) -> None:
        self._chat, self._text, self._located = chat, chat.text, chat.located
        self._frame, self._units = chat.template.frame, chat.template.units
        self._roles = [message["role"] for message in chat.messages]
        self._opening = next((index for index, role in enumerate(self._roles) if role != "system"), 0)

    def turns(self) -> dict[int, Turn]:
        """The turn of every answer that the template writes."""
        turns: dict[int, Turn] = {}
        question = answer = -1
        end = 0
        for index, role in enumerate(self._roles):
            if role == "user":
                question = index
            elif role == ASSISTANT:
                if self._located.places(index) or not self._chat.lacks_content(index):
                    joined = index - 1 in turns and turns[index - 1].continues
                    if turn := self._turn(index, self._contexts(index, question, answer), end, joined):
                        turns[index] = turn
                        end = turn.spans[-1][1]
                answer = index
        return turns

    def _contexts(self, index: int, question: int, answer: int) -> Iterator[list[int]]:
        """The messages to render before an answer: the nearest ones, and if they do not do, all."""
        nearest = [*range(self._opening), *([question] if question >= 0 else [])]
        nearest += range(max(answer, question + 1, self._opening), index)
        if len(nearest) < index:
            yield nearest
        yield list(range(index))

    def _turn(self, index: int, contexts: Iterator[list[int]], floor: int, joined: bool) -> Turn | None:
        places, late = self._places(index)
        ceiling = self._next_place(index)
        for context in contexts:
            start = floor if joined else self._start(index, context, floor, places[0] if places else ceiling)
            if start is None:
                continue
            if blank := _NO_REASONING.match(self._text, start):
                start = blank.end()  # Two newlines are one token, which the prompt has begun.
            turn = self._rest(index, context, start, places, ceiling)
            if turn and floor <= start <= min(places, default=start) and turn.spans[0][1] <= ceiling:
                return self._with_late_content(index, turn) if late else turn
        if turn := self._bare_content(index, floor):
            return turn
        message = self._chat.messages[index]
        if not visible(message).strip() and "tool_calls" not in message:
            return None  # An empty answer, which many templates skip.
        raise UncertainTurnError(index)

    def _bare_content(self, index: int, floor: int) -> Turn | None:
        """An answer's content and the closing right after it, for a header that is not the generation prompt's."""
        start = self._content_start(index)
        if start is None or not self._chat.is_plain(index):
            return None
        end = start + len(self._chat.messages[index]["content"].strip())
        if start > floor and self._text[start - 1] == " ":
            start -= 1
        for closing in (self._frame.closing, self._frame.last_closing):
            closed = re.compile(rf"\s*?{re.escape(closing)}").match(self._text, end)
            if closed and closing:
                return Turn([(start, closed.end())])
        return None if self._frame.closing else Turn([(start, end)])

    def _places(self, index: int) -> tuple[list[int], bool]:
        """An answer's anchors, and whether its content comes late: Gemma 4 writes it after the tools' results."""
        late = index in self._located.calls and self._located.contents.get(index, 0) > self._next_place(index)
        return self._located.calls[index] if late else self._located.places(index), late

    def _next_place(self, index: int) -> int:
        for later in range(index + 1, len(self._roles)):
            if self._roles[later] != "system" and (places := self._located.places(later)):
                return places[0]
        return len(self._text)

    def _with_late_content(self, index: int, turn: Turn) -> Turn:
        start = self._content_start(index)
        if start is None:
            raise UncertainTurnError(index)
        end = start + len(visible(self._chat.messages[index]).strip())
        closing = self._frame.closing if self._text.startswith(self._frame.closing, end) else ""
        return Turn([*turn.spans, (start, end + len(closing))], continues=not closing)

    def _content_start(self, index: int) -> int | None:
        content = visible(self._chat.messages[index]).strip()
        if (place := self._located.contents.get(index)) is None:
            return None
        start = self._text.find(content, max(place - len(content), 0), place + len(content))
        return start if start >= 0 else None

    def _origins(self, index: int, context: list[int], excerpt: Located) -> tuple[int, int] | None:
        """The last point before an answer that is known in both an excerpt and the whole text."""
        for distance, earlier in enumerate(reversed(context), start=1):
            if earlier != index - distance:
                return None
            if (there := excerpt.places(earlier)) and (here := self._located.places(earlier)):
                return there[-1], here[-1]
        return (0, 0) if len(context) == index else None

    def _start(self, index: int, context: list[int], floor: int, ceiling: int) -> int | None:
        is_whole = len(context) == index
        prompt = self._chat.excerpt(context, prompt=True) if context else None
        if prompt is None:
            return self._after_header(index, self._frame.header, floor, ceiling) if is_whole else None
        if (origins := self._origins(index, context, prompt)) is None:
            return None
        there, here = origins
        tail = prompt.text[there:]
        shared = self._units.shared(tail, self._text, here)
        if shared == len(tail):
            return here + shared

        # The prompt may go on with words put into the model's mouth, such as <think>, that this answer lacks.
        asked = self._chat.excerpt(context)
        if asked is None or (asked_origins := self._origins(index, context, asked)) is None:
            return None
        header_start = self._units.shared(tail, asked.text, asked_origins[0])
        if shared >= header_start:
            return self._before_prefill(index, tail[header_start:], here + header_start)
        # The message before is written differently once an answer follows it.
        header = tail[header_start:] or self._frame.header
        return self._after_header(index, header, max(floor, here + shared), ceiling) if self._chat.is_anchored else None

    def _before_prefill(self, index: int, header: str, position: int) -> int | None:
        """Where the text stops agreeing with a generation prompt, or None if that is within the header itself.

        The opening of the reasoning counts as prompt only if all of it is there.
        """
        shared = self._units.shared(header, self._text, position)
        if shared < len(header) and (reasoning := _REASONING_TAG.search(header, 0, shared)):
            return position + reasoning.start()
        if not header[shared:].strip() or self._units.next_tag.match(header, shared):
            return position + shared
        content = self._content_start(index)
        return (
            position + shared if content is not None and not self._text[position + shared : content].strip() else None
        )

    def _after_header(self, index: int, header: str, floor: int, ceiling: int) -> int | None:
        """The end of the best match for a generation prompt."""
        first = self._units.unit.match(header.lstrip())
        if (content := self._content_start(index)) is not None:
            ceiling = min(ceiling, content)
        best, start = 0, None
        position = floor
        while first and (position := self._text.find(first[0], position, ceiling)) >= 0:
            shared = self._units.shared(header.lstrip(), self._text, position)
            if shared > best and (found := self._before_prefill(index, header.lstrip(), position)) is not None:
                best, start = shared, found
            position += 1
        return start

    def _rest(self, index: int, context: list[int], start: int, places: list[int], ceiling: int) -> Turn | None:
        """The turn that begins at ``start``."""
        frame, text = self._frame, self._text
        if index == len(self._roles) - 1:
            closed = text.rfind(frame.last_closing, start) if frame.ending != frame.last_closing else -1
            return Turn([(start, len(text) if closed < 0 else closed + len(frame.last_closing))])
        if (through := self._chat.excerpt([*context, index], calls_only=self._places(index)[1])) is None:
            return self._up_to_closing(start, max(places, default=start), ceiling)
        if not places:
            return self._rest_unanchored(index, context, start, through, ceiling)
        is_call = places[-1] in self._located.calls.get(index, ())
        there = through.calls.get(index, [None])[-1] if is_call else through.contents.get(index)
        return None if there is None else self._ending(index, start, places[-1], through.text[there:])

    def _rest_unanchored(
        self, index: int, context: list[int], start: int, through: Located, ceiling: int
    ) -> Turn | None:
        origins = self._origins(index, context, through)
        if origins and (turn := self._ending(index, start, origins[1], through.text[origins[0] :])):
            return turn if turn.spans[0][1] >= start else None
        return None if visible(self._chat.messages[index]).strip() else self._up_to_closing(start, start, ceiling)

    def _up_to_closing(self, start: int, place: int, ceiling: int) -> Turn | None:
        closing = self._frame.closing
        end = self._text.find(closing, place, ceiling) if closing.strip() else -1
        return Turn([(start, end + len(closing))]) if end >= 0 else None

    def _ending(self, index: int, start: int, place: int, tail: str) -> Turn | None:
        """Ends a turn, given the ``tail`` that would follow ``place`` if the conversation stopped after it."""
        body = tail.removesuffix(self._frame.ending)
        for written in (body + self._frame.closing, tail):
            if self._text.startswith(written, place):
                return Turn([(start, place + len(written))])
        if self._roles[index + 1] == ASSISTANT and self._text.startswith(body, place):
            return Turn([(start, place + len(body))], continues=True)
        return None


def marked_turns(chat: Conversation, trained: list[int]) -> dict[int, Turn]:
    """The template's own ``generation`` spans, each given to the answer that it is part of."""
    places = sorted(
        (place, index)
        for index, message in enumerate(chat.messages)
        if message["role"] != "system"
        for place in chat.located.places(index)
    )
    answers, wanted = set(chat.answers), set(trained)
    turns: dict[int, Turn] = {}
    header = chat.template.frame.header.strip()
    passed, owner = 0, -1
    for start, end in chat.located.marks:
        if start == end and not (header and header in chat.text[max(start - len(header) - 2, 0) : start]):
            continue  # Some templates have marks in every turn, which are empty unless it is an answer.
        earlier = owner
        while passed < len(places) and places[passed][0] < start:
            passed += 1
        before = places[passed - 1][1] if passed else 0
        place, after = places[passed] if passed < len(places) else (len(chat.text) + 1, len(chat.messages) - 1)
        between = [index for index in range(before, after + 1) if index in answers]
        if place <= end and after in answers:
            owner = after
        elif between and not (owner in between and turns[owner].spans[-1][1] == start):
            owner = next((index for index in between if index not in turns), between[-1])
            if not places and len(chat.located.marks) != len(answers) and wanted != answers:
                raise UncertainTurnError(owner)
        if earlier in turns and earlier != owner and turns[earlier].spans[-1][1] == start:
            turns[earlier].continues = True
        if owner >= 0:
            turns.setdefault(owner, Turn([])).spans.append((start, end))
    return turns
