"""The kinds of data file, which a file's name tells."""

from __future__ import annotations

from pathlib import PurePath
from typing import Literal

Kind = Literal["text", "json", "csv", "tsv", "parquet", "arrow"]

KINDS: dict[str, Kind] = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
}
# By fsspec's names for them.
COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}


def compression_of(path: PurePath) -> str | None:
    return COMPRESSIONS.get(path.suffix.lower())


def kind_of(path: PurePath) -> Kind | None:
    """None for a file that holds no data of a known kind."""
    plain = PurePath(path.stem) if compression_of(path) else path
    return KINDS.get(plain.suffix.lower())
