"""A checkpoint's manifest, and the checksums in it. Nothing here needs torch."""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict, TypeVar

from uniorch.core.errors import InputError, UnavailableError
from uniorch.core.formats.files import check_format_version, write_json
from uniorch.core.formats.run_folder import MANIFEST, OutputFolder

FORMAT_VERSION = 2
READ_PAUSES_SECONDS: tuple[float, ...] = (0.2, 1.0, 3.0, 6.0)

_FIELDS = ("step", "identity", "updates", "loss_scale", "good_steps")
_ABSENT = (FileNotFoundError, IsADirectoryError, NotADirectoryError)

T = TypeVar("T")


class StoredFile(TypedDict):
    bytes: int
    sha256: str


class DamagedError(InputError):
    """A checkpoint is not what was written. Reading it again would not help."""

    def __init__(self, folder: Path, reason: str) -> None:
        super().__init__(f"{folder}: this checkpoint is damaged ({reason})")
        self.reason = reason


def write_manifest(folder: Path, fields: Mapping[str, Any], files: Mapping[str, StoredFile]) -> None:
    document = {"format_version": FORMAT_VERSION, **fields, "files": files}
    write_json(folder / MANIFEST, {**document, "sha256": _checksum(document)}, durable=True)


def manifest_of(folder: Path) -> dict[str, Any]:
    """Checked against its own checksum. One of version 1 has none, and no ``files``."""
    try:
        document = json.loads(patiently(folder, (folder / MANIFEST).read_bytes))
    except _ABSENT:
        raise DamagedError(folder, f"{MANIFEST} is missing") from None
    except (ValueError, RecursionError):
        raise DamagedError(folder, f"{MANIFEST} is not valid JSON") from None
    if not isinstance(document, dict) or not isinstance(document.get("format_version"), int):
        raise DamagedError(folder, f"{MANIFEST} has no format version")
    check_format_version(folder / MANIFEST, document, FORMAT_VERSION)
    if document.keys() & {"files", "sha256"} and document.pop("sha256", None) != _checksum(document):
        raise DamagedError(folder, f"{MANIFEST} does not match its checksum")
    if lacking := [key for key in _FIELDS if key not in document]:
        raise DamagedError(folder, f"{MANIFEST} lacks '{lacking[0]}'")
    return document


def newest_manifest(run: OutputFolder) -> dict[str, Any] | None:
    """Of those that are intact themselves, whatever became of their files."""
    for step in reversed(run.checkpoint_steps()):
        with suppress(DamagedError):
            return manifest_of(run.checkpoint(step))
    return None


def verify(folder: Path) -> None:
    """Reads all of a checkpoint, and raises if it is damaged."""
    verify_files(folder, manifest_of(folder).get("files", {}).items())


def verify_files(folder: Path, files: Iterable[tuple[str, StoredFile]]) -> None:
    for name, written in files:
        try:
            found = patiently(folder, lambda: describe_file(folder / name))  # noqa: B023
        except _ABSENT:
            raise DamagedError(folder, f"{name} is missing") from None
        if found["bytes"] != written["bytes"]:
            raise DamagedError(folder, f"{name} has {found['bytes']:,} bytes instead of {written['bytes']:,}")
        if found != written:
            raise DamagedError(folder, f"{name} does not match its checksum")


def describe_file(path: Path) -> StoredFile:
    digest, size, block = hashlib.sha256(), 0, memoryview(bytearray(4 << 20))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(block):
            digest.update(block[:count])
            size += count
    return {"bytes": size, "sha256": digest.hexdigest()}


def patiently(folder: Path, read: Callable[[], T]) -> T:
    """Tries again after an I/O error, such as a network file system's, which says nothing about the content."""
    pauses = list(READ_PAUSES_SECONDS)
    while True:
        try:
            return read()
        except _ABSENT:
            raise
        except OSError as error:
            if not pauses:
                raise UnavailableError(
                    f"{error.filename or folder}: cannot be read ({error.strerror or error}); try again when the "
                    "disk is back, or move this checkpoint away to use the one before"
                ) from None
            time.sleep(pauses.pop(0))


def _checksum(document: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
