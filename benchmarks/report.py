"""Prints each speed target beside the figure that was measured."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

HEADER = "| Target | Wanted | Figure | Met |\n|---|---|---|---|"


@dataclass(frozen=True)
class Target:
    name: str
    figure: float
    at_least: float | None = None
    at_most: float | None = None
    unit: str = "x"
    spread: tuple[float, float] | None = None

    @classmethod
    def of_rounds(cls, name: str, ratios: Iterable[float], **bounds: Any) -> Target:
        """The median and the range. With the unit "%", the ratios are shown as percentages."""
        figures = sorted(ratio * (100 if bounds.get("unit") == "%" else 1) for ratio in ratios)
        return cls(name, statistics.median(figures), spread=(figures[0], figures[-1]), **bounds)

    @property
    def met(self) -> bool:
        return (self.at_least is None or self.figure >= self.at_least) and (
            self.at_most is None or self.figure <= self.at_most
        )


def print_targets(targets: list[Target]) -> None:
    print(f"\n{HEADER}")
    for target in targets:
        figure = f"{target.figure:.2f}{target.unit}"
        if target.spread:
            figure += f" ({target.spread[0]:.2f}-{target.spread[1]:.2f})"
        if target.at_least is None and target.at_most is None:
            print(f"| {target.name} | | {figure} | |")
            continue
        wanted = f">= {target.at_least:g}" if target.at_least is not None else f"<= {target.at_most:g}"
        print(f"| {target.name} | {wanted}{target.unit} | {figure} | {'yes' if target.met else 'NO'} |")
