"""A job's log for the page, with the lines of ``uniorch logs``."""

from __future__ import annotations

import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any

from uniorch.core.status import JobStatus, LogLine, log_lines
from uniorch.gateway.page.reader import Reader
from uniorch.rpc.convert import event_from_message

LINES = 1000
LINE_CHARACTERS = 2000

# A terminal's colours, cursor movements and titles, and the other characters that only a terminal obeys.
_FOR_TERMINALS = re.compile(
    r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\)|[ -/]*[0-~])|[\x00-\x08\x0b-\x1f\x7f]"
)


async def newest(reader: Reader, job_id: str, after_sequence: int) -> dict[str, Any]:
    """Each line is its node, its text, and whether it tells the job's state. Earlier ones may be ``skipped``."""
    lines: list[tuple[str, str, bool]] = []
    skipped = False
    async with aclosing(reader.past_events(job_id, after_sequence=after_sequence, newest_events=LINES)) as responses:
        async for response in responses:
            lines += [(node, _cut(text), is_state) for node, text, is_state in _lines(response)]
            after_sequence, skipped = response.last_sequence, skipped or response.skipped
            if len(lines) >= LINES:  # The job prints faster than this reads.
                break
    return {"lines": lines, "keep": LINES, "after": after_sequence, "skipped": skipped}


async def whole(reader: Reader, job_id: str) -> AsyncGenerator[str, None]:
    async with aclosing(reader.past_events(job_id)) as responses:
        async for response in responses:
            yield "".join(f"[{node}] {text}\n" if node else f"{text}\n" for node, text, _ in _lines(response))


def _lines(response: Any) -> Iterator[tuple[str, str, bool]]:
    for event, text in log_lines(filter(None, map(event_from_message, response.events))):
        yield (
            event.node if isinstance(event, LogLine) else "",
            _FOR_TERMINALS.sub("", text),
            isinstance(event, JobStatus),
        )


def _cut(text: str) -> str:
    return text if len(text) <= LINE_CHARACTERS else f"{text[:LINE_CHARACTERS]}…"
