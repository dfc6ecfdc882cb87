"""Where UniOrch keeps files outside a job's output folder."""

from __future__ import annotations

import os
from pathlib import Path


def cache_folder() -> Path:
    """For what can be measured again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "uniorch")


def state_folder() -> Path:
    """For the services' token, addresses and job database, unless ``--state`` names another."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "uniorch")
