"""Checks for optional packages without importing them."""

from __future__ import annotations

import importlib.util

from uniorch.core.errors import UniOrchError


def require(*packages: str, extra: str = "train") -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise UniOrchError(f"this needs {' and '.join(missing)}; in UniOrch's folder, run: pip install '.[{extra}]'")
