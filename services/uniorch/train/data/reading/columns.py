"""A source's ``columns``: which of its own columns stand for ours."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from uniorch.core.errors import suggest
from uniorch.core.job import Job
from uniorch.train.data.cells import structure
from uniorch.train.data.rows import COLUMNS, Row, RowError, holds_messages, parse_row

# The columns that make each form of row.
_FORMS = (
    {"input_ids"},
    {"messages"},
    {"prompt", "completion"},
    {"text"},
    {"conversations"},
    {"conversation"},
    {"instruction", "output"},
)
_LISTS = ("messages", "conversations", "conversation", "tools", "history")
_COLUMN_OF_A_PROBLEM = re.compile(r"\w+(?=[:\[.])")


class Columns:
    """``names`` maps ours to the source's, whose letter case does not matter. Naming one picks the form of the rows."""

    forms: tuple[set[str], ...] = _FORMS

    def __init__(self, names: Mapping[str, str]) -> None:
        self.names = names
        others = [form for form in self.forms if not form & names.keys()]
        rivals = set().union(*others) if len(others) < len(self.forms) else set()
        self._hidden = rivals | names.keys() | {_plain(name) for name in names.values()}

    @classmethod
    def checked(cls, job: Job, field: str, names: Mapping[str, str]) -> Columns:
        for ours, theirs in names.items():
            if ours not in COLUMNS:
                reversed_ = _plain(theirs) in COLUMNS
                remedy = f"write it as {_plain(theirs)}: {ours}" if reversed_ else suggest(ours, COLUMNS)
                raise job.error(field, f"columns: '{ours:.60}' is none of the columns that a row can have; {remedy}")
        return cls(names)

    def fit(self, header: Iterable[str]) -> bool:
        """Whether rows with these columns have a form."""
        plain = set(map(_plain, header))
        ours = (plain - self._hidden) | {name for name, theirs in self.names.items() if _plain(theirs) in plain}
        return any(form <= ours for form in self.forms)

    def is_text(self, name: str, header: Iterable[str]) -> bool:
        """Whether ``name`` is the column of plain text, in a table whose rows can have no other form."""
        text = _plain(self.names.get("text", "text"))
        return _plain(name) == text and not self.fit(other for other in header if _plain(other) != text)

    def row(self, cells: Mapping[str, Any], *, padded: bool) -> Row:
        renamed = {_plain(key): value for key, value in cells.items() if value is not None}
        if self.names:
            chosen = {ours: cells.get(theirs, renamed.get(_plain(theirs))) for ours, theirs in self.names.items()}
            renamed = {key: value for key, value in renamed.items() if key not in self._hidden}
            renamed |= {key: value for key, value in chosen.items() if value is not None}
        for key in _LISTS:
            if isinstance(value := renamed.get(key), str) and value.startswith(("[{'", "[['")):
                with suppress(ValueError, SyntaxError, RecursionError):  # As pandas writes a list into a CSV file.
                    renamed[key] = ast.literal_eval(value)
        if not any(form <= renamed.keys() for form in self.forms):
            self._name_what_is_missing(cells, renamed)
        try:
            return self._parsed(renamed, padded)
        except RowError as error:
            raise RowError(self.explain(error)) from None

    def _parsed(self, cells: Mapping[str, Any], padded: bool) -> Row:
        return parse_row(cells, padded=padded)

    def explain(self, error: RowError) -> str:
        """The problem, under the name that the source has for its column."""
        found = _COLUMN_OF_A_PROBLEM.match(problem := str(error))
        return self.names[found[0]] + problem[found.end() :] if found and found[0] in self.names else problem

    def _name_what_is_missing(self, cells: Mapping[str, Any], renamed: Mapping[str, Any]) -> None:
        """Leaves it to ``parse_row`` if the row has no part of any form, or is preference data."""
        missing = [theirs for ours, theirs in self.names.items() if ours not in renamed]
        if not missing and "rejected" not in renamed:
            missing = [min(form - renamed.keys()) for form in self.forms if form & renamed.keys()]
        if missing:
            found = ", ".join(str(key) for key, value in cells.items() if value is not None) or "none"
            raise RowError(
                f"{missing[0]}: is empty or missing, and the row has: {found:.200}; fill it in, or name the right "
                "column in the job's data, as in columns: {prompt: question, completion: answer}"
            )


class PromptColumns(Columns):
    """Of rows that need no answer."""

    forms = tuple(form - {"completion", "output"} for form in _FORMS)

    def _parsed(self, cells: Mapping[str, Any], padded: bool) -> Row:
        """An answer that a row lacks is taken as empty."""
        if not any(form <= cells.keys() for form in self.forms):
            raise RowError(
                f"columns: a row needs the key 'prompt', 'messages' or 'input_ids', but found "
                f"{', '.join(cells) or 'none':.200}; rename yours, or name it with --set data.columns.prompt=NAME"
            )
        if holds_messages(prompt := cells.get("prompt")) and "messages" not in cells:
            cells = {**cells, "prompt": structure(prompt, "prompt")}
        return parse_row({"completion": "", "output": "", **cells}, padded=padded)


def _plain(name: Any) -> str:
    return str(name).strip().lower()
