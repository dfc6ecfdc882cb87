"""A file's characters, lines or table rows, streamed by ``datasets`` and by fsspec, which opens its files."""

from __future__ import annotations

import codecs
import io
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from uniorch.core.errors import InputError
from uniorch.core.formats.data_kinds import compression_of, kind_of
from uniorch.core.formats.files import detect_encoding, explained

MAX_ROW_CHARACTERS = 16 << 20

_CHUNK_CHARACTERS = 1 << 20
_TABLE_BATCH_ROWS = 256
# What cannot be decoded becomes a NUL, which no text holds, so that the error can name its line.
_AS_NUL = "uniorch-nul"
codecs.register_error(_AS_NUL, lambda error: ("\0", error.end))


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    with _reading(path), _open(path) as file:
        yield io.TextIOWrapper(file, _encoding(path), _AS_NUL)


def lines(path: Path) -> Iterator[str]:
    """Each with its line break. Any of them may start with a byte-order mark, if files were joined with cat."""
    from datasets.io.text import TextDatasetReader

    number = 0
    with _reading(path), _plainly_named(path) as alias:
        options = {"encoding": _encoding(path), "encoding_errors": _AS_NUL, "chunksize": _CHUNK_CHARACTERS}
        reader = TextDatasetReader(str(alias), keep_linebreaks=True, **_streaming(alias), **options)
        for batch in reader.read().with_format("arrow").iter(_TABLE_BATCH_ROWS):
            for line in batch["text"].to_pylist():
                number += 1
                if len(line) > MAX_ROW_CHARACTERS:
                    raise too_long(f"{path}:{number}")
                check_decoded(path, number, line)
                yield line.lstrip("\ufeff")


def table_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Of a Parquet or Arrow file."""
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # Or it reports to the network, even for a local file.
    kind = kind_of(path)
    if compression_of(path):
        raise InputError(f"{path}: this format is compressed within, and is read in place; unpack the file")
    with _reading(path), _plainly_named(path) as alias:
        options = {"batch_size": _TABLE_BATCH_ROWS} if kind == "parquet" else {}
        yield from datasets.load_dataset(kind, data_files=str(alias), split="train", **_streaming(alias), **options)


def check_decoded(path: Path, line: int, text: str) -> None:
    """``text`` starts in ``line``."""
    if (found := text.find("\0")) >= 0:
        line += text.count("\n", 0, found)
        raise InputError(f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8")


def too_long(place: str) -> InputError:
    return InputError(f"{place}: longer than the limit of {MAX_ROW_CHARACTERS:,} characters; split it")


def _encoding(path: Path) -> str:
    with _open(path) as file:
        return detect_encoding(file.read(4))


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    from fsspec import compression

    # fsspec's own reader of zstd takes a file that was cut short for a whole one.
    compression.register_compression("zstd", _open_zstd, "zst", force=True)
    with path.open("rb") as file:
        yield compression.compr[compression_of(path)](file, mode="rb")


def _open_zstd(file: IO[bytes], mode: str) -> Any:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))


def _streaming(alias: Path) -> dict[str, Any]:
    """Streaming copies nothing into the cache of ``datasets``, but would leave a lock file there."""
    return {"streaming": True, "cache_dir": str(alias.parent / "cache")}


@contextmanager
def _plainly_named(path: Path) -> Iterator[Path]:
    """A link to the file. ``datasets`` takes a name for a pattern or a chain of URLs, and knows fewer suffixes."""
    packed = {None: "", "gzip": ".gz", "zstd": ".zst", "bz2": ".bz2", "xz": ".xz"}[compression_of(path)]
    suffix = kind if (kind := kind_of(path)) in ("parquet", "arrow") else "txt"
    with tempfile.TemporaryDirectory() as folder:
        (alias := Path(folder, f"data.{suffix}{packed}").absolute()).symlink_to(path)
        yield alias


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
