"""The fabric as the head's state folder holds it."""

from __future__ import annotations

from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from uniorch.core.errors import InputError
from uniorch.core.formats.files import check_format_version, explained, read_json, write_json
from uniorch.core.formats.schema import describe_problem
from uniorch.hhem.fabric.layout import Layout

FORMAT_VERSION = 1


def load(path: Path) -> Layout:
    """The stored layout. A damaged file is an error, since the teams' jobs would then run on the ordinary network."""
    if not path.exists():
        return Layout()
    document = read_json(path)
    check_format_version(path, document, FORMAT_VERSION)
    remedy = "restore the file, or delete it and run 'uniorch fabric apply' again"
    try:
        layout = TypeAdapter(Layout).validate_python(document)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{path}: {describe_problem(first['loc'], first['msg'])}; {remedy}") from None
    shared = any(len(set(each.values())) < len(each) for each in (layout.vnis, layout.subnets, layout.hosts))
    if shared or "spec" not in document or layout.changed_to(layout.spec) != layout:
        raise InputError(f"{path}: the numbers do not fit the description; {remedy}")
    return layout


def save(path: Path, layout: Layout) -> None:
    document = TypeAdapter(Layout).dump_python(layout, mode="json")
    with explained(path):
        write_json(path, {"format_version": FORMAT_VERSION, **document}, durable=True)
