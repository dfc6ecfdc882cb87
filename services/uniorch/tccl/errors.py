"""What the collective library raises."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from uniorch.core.errors import SettingError, UniOrchError

__all__ = ["SettingError", "TcclError", "name_ranks"]


class TcclError(UniOrchError, RuntimeError):
    """A collective or a link failed. ``ranks`` holds the global ranks that the message blames."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


def name_ranks(ranks: Sequence[int]) -> str:
    shown = ", ".join(map(str, ranks[:16])) + (f" and {len(ranks) - 16} more" if len(ranks) > 16 else "")
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}"
