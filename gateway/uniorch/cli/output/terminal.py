"""Output to a terminal, in which users' text stays text."""

from __future__ import annotations

import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_PIPE_COLUMNS = 160
_MEASURED_ROWS = 500


def printable(text: str) -> str:
    """Spells out the characters that a terminal would obey."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def make_console() -> Console:
    width = None if sys.stdout.isatty() else _PIPE_COLUMNS
    return Console(markup=False, emoji=False, highlight=False, width=width)


def make_table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, left_columns: int = 1) -> Table:
    """The first ``left_columns`` hold words, and the others figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index < left_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    return table


def print_rows(headers: Sequence[str], rows: Iterator[Sequence[str]]) -> None:
    """A table of any length, which is printed as it comes. Its first rows set the widths of its columns."""
    shown = ([printable(cell) for cell in row] for row in rows)
    first = [list(headers), *itertools.islice(shown, _MEASURED_ROWS)]
    widths = [max(map(cell_len, column)) for column in zip(*first, strict=True)]
    for count, row in enumerate(itertools.chain(first, shown), start=1):
        cells = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        print("  ".join(cells).rstrip(), flush=count == len(first))


def print_json_list(key: str, entries: Iterable[object]) -> None:
    """``{key: [entries]}`` for dataclasses, one on a line, as they come."""
    opening = f"{{{json.dumps(key)}: [\n"
    for entry in entries:
        print(opening + json.dumps(entry, default=vars), end="")
        opening = ",\n"
    print(("\n" if opening == ",\n" else opening) + "]}")


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))
