"""Reads the YAML and JSON files that users write, and writes files atomically."""

from __future__ import annotations

import errno
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.nodes import MappingNode, SequenceNode

from uniorch.core.errors import InputError
from uniorch.core.formats.schema import Location, Settings, describe_problem, normalise_key, validate

MAX_DOCUMENT_BYTES = 1 << 20
MAX_DOCUMENT_VALUES = 200_000

# Text that was copied from a web page has no-break spaces, which YAML does not take for indentation or separation.
_PASTED_SPACES = re.compile(r"(?:^|(?<=[:,-]))[ \xa0]+", re.MULTILINE)

SettingsT = TypeVar("SettingsT", bound=Settings)


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turns a failure to open or read ``path`` into an input error."""
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{path}: no such file; check the path") from None
    except IsADirectoryError:
        raise InputError(f"{path}: this is a folder; name a file") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; check the path and its permissions") from None


def read_text(path: Path, limit_bytes: int = MAX_DOCUMENT_BYTES) -> str:
    with explained(path), path.open("rb") as file:
        raw = file.read(limit_bytes + 1)
    if len(raw) > limit_bytes:
        raise InputError(f"{path}: larger than the limit of {limit_bytes >> 20} MiB; is this the right file?")
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


def read_json(path: Path, limit_bytes: int = 64 * MAX_DOCUMENT_BYTES) -> dict[str, Any]:
    try:
        document = json.loads(read_text(path, limit_bytes))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: not valid JSON ({error.msg}); mend or restore the file") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path}: is nested too deeply, or has a number that is too long; mend it") from None
    if not isinstance(document, dict):
        raise InputError(f"{path}: expected a JSON object; is this the right file?")
    return document


def read_settings(path: Path, model: type[SettingsT]) -> SettingsT:
    """Reads a YAML or JSON file into ``model``. An error names the file, the line and the field."""
    return validate(model, *read_document(path))


def read_document(path: Path) -> tuple[dict[str, Any], Callable[[Location, str], InputError]]:
    """The mapping in a YAML or JSON file, and what makes an error of a problem with one of its keys."""
    text = _PASTED_SPACES.sub(lambda found: " " * len(found[0]), read_text(path))
    document = _parse(path, text)
    if not isinstance(document, dict):
        found = "is empty" if document is None else "does not hold 'key: value' lines"
        raise InputError(f"{path}: the file {found}; see docs/files.md for an example")
    check_size(path, document)

    def fail(location: Location, problem: str) -> InputError:
        line = _line_of(text, location)
        return InputError(f"{path}{f':{line}' if line else ''}: {describe_problem(location, problem)}")

    return document, fail


def _parse(path: Path, text: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(pairs)) < len(pairs):
            raise ValueError("duplicate key")  # The YAML parser below says where.
        return dict(pairs)

    try:
        return json.loads(text, object_pairs_hook=unique)
    except (ValueError, RecursionError):
        pass
    try:
        documents = [each for each in YAML(typ="safe", pure=True).load_all(text) if each is not None]
    except (YAMLError, RecursionError, ValueError, TypeError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        if isinstance(error, RecursionError):
            problem = "it is nested too deeply"
        remedy = "indent with spaces, not tabs" if "\\t" in problem else "check the indentation, quotes and brackets"
        if "'`'" in problem:
            remedy = "remove the ``` lines around the text"
        elif re.search(r"^\s*(//|/\*)", text, re.MULTILINE):
            remedy = "start comments with #"
        elif "duplicate key" in problem:
            remedy = "keep one of the two"
        raise InputError(f"{path}{f':{mark.line + 1}' if mark else ''}: {problem}; {remedy}") from None
    if len(documents) > 1:
        raise InputError(f"{path}: holds {len(documents)} YAML documents; keep one per file")
    return documents[0] if documents else None


def check_size(path: Path | str, document: Any) -> None:
    """YAML aliases let a small file describe a huge or endless value."""
    pending = [document]
    for _ in range(MAX_DOCUMENT_VALUES):
        if not pending:
            return
        value = pending.pop()
        pending.extend(value.values() if isinstance(value, dict) else value if isinstance(value, list) else ())
    raise InputError(f"{path}: expands to more than {MAX_DOCUMENT_VALUES:,} values; use 'count' for repeated entries")


def _line_of(text: str, location: Location) -> int | None:
    try:
        node = YAML(typ="safe", pure=True).compose(text)
    except (YAMLError, RecursionError):
        return None
    line = None
    for part in location:
        if isinstance(node, MappingNode):
            entries = {normalise_key(key.value): (key, value) for key, value in node.value}
            if part not in entries:
                break
            marked, node = entries[part]
        elif isinstance(node, SequenceNode) and isinstance(part, int):
            marked = node = node.value[part]
        else:
            break
        line = marked.start_mark.line + 1
    return line


def write_json(path: Path, document: Any, *, durable: bool = False) -> None:
    """Replaces ``path`` atomically: a reader sees the old document or the new one."""
    write_text(path, json.dumps(document, indent=2) + "\n", durable=durable)


def write_text(path: Path, text: str, *, durable: bool = False) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    partial.unlink(missing_ok=True)  # With "x", a link that another user left there is never followed.
    try:
        with partial.open("x", encoding="utf-8") as file:
            file.write(text)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_in_place(path: Path, text: str) -> None:
    """For a full disk: overwrites a file within the blocks that it has, and pads with spaces. It follows no link."""
    descriptor = os.open(path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        status, content = os.fstat(descriptor), text.encode()
        if status.st_nlink != 1 or len(content) > max(status.st_size, status.st_blocks * 512):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
        os.pwrite(descriptor, content.ljust(status.st_size), 0)
    finally:
        os.close(descriptor)


def link_or_copy(source: Path, target: Path) -> None:
    """Gives a file that never changes a second name, which takes no space on the same file system."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
        sync(target)


def sync(path: Path) -> None:
    """Returns when a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def check_format_version(path: Path, document: dict[str, Any], newest: int) -> None:
    version = document.get("format_version")
    if not isinstance(version, int) or version > newest:
        raise InputError(f"{path}: has format version {version}, but this UniOrch reads up to {newest}; upgrade it")


class Watched:
    """A file that is checked for changes.

    Tells whether a file has been written, replaced or removed since the last look. The first look says yes.
    """

    def __init__(self, path: Path) -> None:
        self._path = str(path)
        self._seen: tuple[int, ...] | None = None

    def changed(self) -> bool:
        try:
            status = os.stat(self._path)  # noqa: PTH116 (this runs on every call)
            now: tuple[int, ...] = (status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size)
        except OSError:
            now = ()
        seen, self._seen = self._seen, now
        return now != seen
