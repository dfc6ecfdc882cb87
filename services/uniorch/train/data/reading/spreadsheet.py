"""CSV and TSV as a spreadsheet saves them. Every cell is text."""

from __future__ import annotations

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from uniorch.core.data.summary import Counts
from uniorch.core.errors import InputError
from uniorch.train.data.reading import streams
from uniorch.train.data.reading.columns import Columns

_SEPARATORS = ",;\t|"
# For a sheet of one column, whose commas need no quotes. The unit separator occurs in no text.
_NO_SEPARATOR = "\x1f"
_HEADER_WITHIN_LINES = 20
_EXCEL_HINT = re.compile(r"sep=.\s*", re.IGNORECASE)


def sheet_rows(path: Path, columns: Columns, counts: Counts) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's first line, and its cells by the header's names. An empty cell is left out, unless it is a text."""
    csv.field_size_limit(streams.MAX_ROW_CHARACTERS)
    lines = streams.lines(path)
    first_lines = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
    skipped, separator = _find_header(first_lines, columns)
    for line, title in enumerate(first_lines[:skipped], start=1):
        if title.startswith("```"):
            raise InputError(f"{path}:{line}: this starts a Markdown block; remove the ``` lines around the table")
    counts.heading_rows += sum(not _is_padding(line) for line in first_lines[:skipped])
    reader = csv.reader(
        itertools.chain(first_lines[skipped:], lines),
        delimiter=separator,
        skipinitialspace=f"{separator} " in "".join(first_lines[skipped : skipped + 1]),
        strict=True,
    )
    header: list[str] = []
    while True:
        line = skipped + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise InputError(
                f"{path}:{line}: this row's quotes do not match ({error}); put a cell that holds a quote in quotes, "
                'and write that one as ""'
            ) from None
        if cells is None:
            return
        if not any(cell.strip() for cell in cells):
            continue
        if not header:
            header = _names(f"{path}:{line}", cells)
        elif [cell.strip() for cell in cells] == header:
            counts.heading_rows += 1
        else:
            _check_width(f"{path}:{line}", header, cells, separator)
            named = zip(header, cells, strict=False)
            yield line, {name: cell for name, cell in named if name and (cell or columns.is_text(name, header))}


def _is_padding(line: str) -> bool:
    return not line.strip(f'{_SEPARATORS}" \n') or bool(_EXCEL_HINT.fullmatch(line))


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _find_header(lines: list[str], columns: Columns) -> tuple[int, str]:
    """The number of lines above the header, and the separator. Only titles, of a cell or two, may be above it."""
    filled = [index for index, line in enumerate(lines) if not _is_padding(line)]
    for index in filled:
        for separator in (_NO_SEPARATOR, *_SEPARATORS):
            titles = (_cells(line, separator) for line in lines[:index])
            if columns.fit(_cells(lines[index], separator)) and all(sum(map(bool, each)) <= 2 for each in titles):
                return index, separator
    if not filled:
        return 0, ","
    return filled[0], max(_SEPARATORS, key=lines[filled[0]].count)


def _names(place: str, cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    if twice := [name for name, count in Counter(map(str.lower, names)).items() if name and count > 1]:
        raise InputError(f"{place}: {twice[0]:.60}: the header has this column twice; rename one of them")
    return names


def _check_width(place: str, header: list[str], cells: list[str], separator: str) -> None:
    """A spreadsheet may pad its rows with empty cells."""
    width = max(index for index, name in enumerate(header) if name) + 1
    if len(cells) < width:
        raise InputError(
            f"{place}: {header[len(cells)]:.60}: is missing, as the row has {len(cells)} cells and the header {width}; "
            "add it, or put a cell that holds a line break in quotes"
        )
    if any(cell.strip() for cell in cells[width:]):
        raise InputError(
            f"{place}: the row has {len(cells)} cells, but the header ends after {width}, with "
            f"'{header[width - 1]:.60}'; put a cell that holds {separator!r} in quotes"
        )
