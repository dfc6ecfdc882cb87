"""The file that ``--plot`` names."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from uniorch.cli.packages import require
from uniorch.core.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def check_plot(path: Path | None) -> None:
    """Before the work, so that none is lost to a mistyped name."""
    if path is None:
        return
    require("matplotlib", extra="plot")
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir() or path.is_dir():
        raise InputError(f"--plot: cannot write {path}; name a .png, .svg or .pdf file in a folder that exists")


def save_plot(figure: Figure, path: Path, dpi: int = 110) -> None:
    try:
        figure.savefig(path, dpi=dpi)
    except OSError as error:
        raise InputError(f"--plot: cannot write {path} ({error.strerror}); name another file") from None
