"""A table's rows as ``datasets`` streams them, and a text file's characters or lines."""

from __future__ import annotations

import io
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from uniorch.core.errors import InputError
from uniorch.core.formats.data_kinds import compression_of, kind_of
from uniorch.core.formats.files import explained

MAX_ROW_CHARACTERS = 16 << 20

_TABLE_BATCH_ROWS = 256


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Bytes that are no text become surrogates, so that ``check_decoded`` can name their line.

    The text reader of ``datasets`` names no line, and ignores the encoding of a compressed file.
    """
    encoding = encoding_of(path)
    with _open(path) as file:
        yield io.TextIOWrapper(file, encoding, "surrogateescape")


def encoding_of(path: Path) -> str:
    with _open(path) as file:
        return json.detect_encoding(file.read(4))


def lines(path: Path) -> Iterator[str]:
    """Each with its line break. Any of them may start with a byte-order mark, if files were joined with cat."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise InputError(
                    f"{path}:{number}: longer than the limit of {MAX_ROW_CHARACTERS:,} characters; split it"
                )
            check_decoded(path, number, line)
            yield line.lstrip("\ufeff")


def table_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Of a Parquet or Arrow file."""
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # Or it reports to the network, even for a local file.
    kind = kind_of(path)
    if compression_of(path):
        raise InputError(f"{path}: this format is compressed within, and is read in place; unpack the file")
    options = {"batch_size": _TABLE_BATCH_ROWS} if kind == "parquet" else {}
    # datasets takes a name for a pattern or a chain of URLs, and leaves a lock file in its cache even when it streams.
    with _reading(path), tempfile.TemporaryDirectory() as folder:
        (alias := Path(folder, f"data.{kind}").absolute()).symlink_to(path)
        yield from datasets.load_dataset(
            kind, data_files=str(alias), split="train", streaming=True, cache_dir=f"{folder}/cache", **options
        )


def check_decoded(path: Path, line: int, text: str) -> None:
    """``text`` starts in ``line``."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line += text.count("\n", 0, error.start)
        raise InputError(f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8") from None
    if (found := text.find("\0")) >= 0:
        line += text.count("\n", 0, found)
        raise InputError(f"{path}:{line}: holds a NUL character, which no text does; remove it, or save it as UTF-8")


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    from fsspec import compression

    # fsspec's own reader of zstd takes a file that was cut short for a whole one.
    compression.register_compression("zstd", _open_zstd, "zst", force=True)
    with _reading(path), path.open("rb") as file:
        yield compression.compr[compression_of(path)](file, mode="rb")


def _open_zstd(file: IO[bytes], mode: str) -> Any:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    with explained(path):
        path.open("rb").close()
    try:
        yield
    except (InputError, ImportError, MemoryError):
        raise
    except Exception as error:  # A damaged file can fail in any way.
        reason = " ".join(str(error).split()) or type(error).__name__
        raise InputError(
            f"{path}: cannot be read as its name says ({reason:.200}); save or download it again"
        ) from None
