"""The names that cross between machines: of a run's files, and of the proof that a folder is shared."""

from __future__ import annotations

import hashlib

from uniorch.core.errors import InputError

# In an output folder whose run the head keeps.
KEPT_NOTE = ".uniorch-kept.json"
MAX_JOB_FILES = 10_000
MAX_NAME_CHARACTERS = 1024
MAX_NAME_DEPTH = 16


def checked_name(name: str) -> str:
    """Refuses a name that could lead out of a run's folder."""
    parts = name.split("/")
    if {"", ".", ".."} & set(parts) or "\0" in name or len(name) > MAX_NAME_CHARACTERS or len(parts) > MAX_NAME_DEPTH:
        raise InputError(f"{name!r:.100} is not the name of a file in a run; give a relative path without '..'")
    return name


def proof_name(secret: str) -> str:
    """Who can list the folder learns nothing that would pass for the proof."""
    return f".uniorch-proof-{hashlib.sha256(secret.encode()).hexdigest()}"
