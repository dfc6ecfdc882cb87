"""Text as a sequence of tags, words and single characters, so that no comparison ends in the middle of one."""

from __future__ import annotations

import re
from collections.abc import Iterable

_TAG = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{2,30}\]"


class Units:
    """A tag is one of the tokenizer's added tokens, or looks like one: ``<|end|>``, ``</s>``, ``[/INST]``."""

    def __init__(self, added_tokens: Iterable[str]) -> None:
        unusual = [token for token in added_tokens if re.search(r"[^\w\s]", token) and not re.fullmatch(_TAG, token)]
        tag = "|".join([*map(re.escape, sorted(unusual, key=len, reverse=True)), _TAG])
        self.tag = re.compile(tag)
        self.unit = re.compile(rf"{tag}|(?P<word>\w+)|.", re.DOTALL)
        self.next_tag = re.compile(rf"\s*({tag})")

    def shared(self, piece: str, text: str, position: int = 0) -> int:
        """The length of the whole units with which both ``piece`` and the text at ``position`` begin."""
        if text.startswith(piece, position):
            return len(piece)
        units = self.unit.finditer(piece)
        return next(unit.start() for unit in units if not text.startswith(unit[0], position + unit.start()))
