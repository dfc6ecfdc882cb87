"""The records of a data file, read in constant memory."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from uniorch.core.data.summary import Counts
from uniorch.core.errors import InputError
from uniorch.core.formats.data_kinds import kind_of
from uniorch.train.data.reading import streams
from uniorch.train.data.reading.columns import Columns, PromptColumns
from uniorch.train.data.reading.spreadsheet import sheet_rows
from uniorch.train.data.rows import Row, RowError, TextRow

_BLOCK_CHARACTERS = 1 << 14
_LAST_WORD_END = re.compile(r".*\S(?=\s)", re.DOTALL)
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_SIZE_OF_A_TABLE_ROW = 1000


class Record(NamedTuple):
    """A row before it is checked: a line of JSON, the cells of a table, or a block of plain text.

    ``place`` names it in a message, and ``size`` is about its characters.
    """

    place: str
    content: str | dict[str, Any] | TextRow
    size: int
    padded: bool = False

    def row(self, columns: Columns) -> Row:
        if isinstance(self.content, TextRow):
            return self.content
        cells = _json_object(self.content) if isinstance(self.content, str) else self.content
        return columns.row(cells, padded=self.padded)


def read_records(path: Path, columns: Columns, counts: Counts) -> Iterator[Record]:
    """Adds to ``counts`` the rows of a sheet that hold no data."""
    kind = kind_of(path)
    if kind == "text":
        if columns.names:
            raise InputError(f"{path}: plain text has no columns; remove 'columns', or name a table")
        return _prompt_lines(path) if isinstance(columns, PromptColumns) else _text_blocks(path)
    if kind in ("csv", "tsv"):
        rows = sheet_rows(path, columns, counts)
        return (Record(f"{path}:{line}", cells, sum(map(len, cells.values()))) for line, cells in rows)
    if kind == "json":
        return _array_items(path) if is_json_array(path) else _json_lines(path)
    numbered = enumerate(streams.table_rows(path), start=1)
    return (Record(f"{path}: row {number}", cells, _size_of(cells), padded=True) for number, cells in numbered)


def is_json_array(path: Path) -> bool:
    with streams.open_text(path) as file:
        return file.read(_BLOCK_CHARACTERS).lstrip().startswith("[")


def _size_of(cells: dict[str, Any]) -> int:
    return _SIZE_OF_A_TABLE_ROW + sum(len(cell) for cell in cells.values() if isinstance(cell, str | list))


def _text_blocks(path: Path) -> Iterator[Record]:
    """Blocks end at the end of a word, where cutting does not change how a text is tokenized."""
    with streams.open_text(path) as file:
        line, starts, text = 1, True, file.read(_BLOCK_CHARACTERS)
        while text or starts:
            more = file.read(_BLOCK_CHARACTERS)
            word = _LAST_WORD_END.match(text) if more else None
            block = text[: word.end()] if word else text
            streams.check_decoded(path, line, block)
            blank = starts and not more and not block.strip()
            yield Record(f"{path}:{line}", TextRow("" if blank else block, starts, ends=not more), len(block))
            line += block.count("\n")
            starts = False
            text = text[len(block) :] + more


def _prompt_lines(path: Path) -> Iterator[Record]:
    for number, line in enumerate(streams.lines(path), start=1):
        if line.strip():
            yield Record(f"{path}:{number}", {"prompt": line.rstrip("\r\n")}, len(line))


def _json_lines(path: Path) -> Iterator[Record]:
    """Lines are parsed as JSON one by one: as a table, their values would be cast to a type for each column."""
    for number, line in enumerate(streams.lines(path), start=1):
        if text := line.strip():
            yield Record(f"{path}:{number}", text, len(text))


def _json_object(line: str) -> dict[str, Any]:
    if not line.startswith("{"):
        raise RowError(
            f'expected one JSON object per line, such as {{"text": "..."}}, or one array of them, found {line!r:.40}; '
            "remove comments, ``` lines and all else that is no row"
        )
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise RowError(
            f"not valid JSON ({error.msg}, column {error.colno}); write one whole object per line, or one array of them"
        ) from None
    except (ValueError, RecursionError) as error:
        raise RowError(f"not usable JSON ({error!s:.100}); simplify the row") from None


def _array_items(path: Path) -> Iterator[Record]:
    """One item at a time, where ``datasets`` would hold the whole array in memory."""
    decoder = json.JSONDecoder()
    with streams.open_text(path) as file:
        text = file.read(_BLOCK_CHARACTERS)
        streams.check_decoded(path, 1, text)
        line, number, start = 1, 1, text.index("[") + 1
        while True:
            start = _BETWEEN_ITEMS.match(text, start).end()  # type: ignore[union-attr]
            if text.startswith("]", start):
                break
            try:
                item, end = decoder.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                pending = len(text) - start
                if pending < streams.MAX_ROW_CHARACTERS and (more := file.read(max(pending, 4 * _BLOCK_CHARACTERS))):
                    line += text.count("\n", 0, start)
                    text, start = text[start:] + more, 0
                    streams.check_decoded(path, line, text)
                    continue
                raise InputError(
                    f"{path}:{line + getattr(error, 'lineno', 1) - 1}: row {number} is not valid JSON "
                    f"({getattr(error, 'msg', error)!s:.100}), or longer than {streams.MAX_ROW_CHARACTERS:,} "
                    "characters; check its quotes, commas and brackets"
                ) from None
            if not isinstance(item, dict):
                raise InputError(f'{path}: row {number}: is {item!r:.60}; write each row as an object: {{"text": ...}}')
            yield Record(f"{path}: row {number}", item, end - start)
            number, start = number + 1, end
        if (text[start + 1 :] + file.read(_BLOCK_CHARACTERS)).strip():
            line += text.count("\n", 0, start)
            raise InputError(f"{path}:{line}: more follows the end of the array; keep all rows in one array")
