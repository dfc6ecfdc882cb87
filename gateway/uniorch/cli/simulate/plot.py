"""Draws which job holds each device when, one panel for each policy."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping
from pathlib import Path

from matplotlib import colormaps
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from uniorch.cli.output.plot_file import save_plot
from uniorch.core.scheduling import Allocation
from uniorch.core.shapes import shape_of
from uniorch.hhem.simulation.engine import History
from uniorch.hhem.simulation.scenario import Scenario


def plot_timelines(scenario: Scenario, histories: Mapping[str, History], path: Path) -> None:
    figure = Figure(figsize=(11, 0.6 + 2.3 * len(histories)), layout="constrained")
    panels = figure.subplots(len(histories), 1, sharex=True, squeeze=False)[:, 0]
    first, colours = scenario.jobs[0].arrival_seconds, colormaps["tab20"]
    for axes, (name, history) in zip(panels, histories.items(), strict=True):
        boxes, faces = [], []
        for job, row, start, end in _bars(scenario.capacity, history):
            left, right = (start - first) / 3600, (end - first) / 3600
            boxes.append([(left, row), (right, row), (right, row + 1), (left, row + 1)])
            faces.append(colours(job % colours.N))
        axes.add_collection(PolyCollection(boxes, facecolors=faces, linewidths=0, antialiaseds=False, rasterized=True))
        top, ticks = 0, {}
        for kind, count in shape_of(scenario.capacity).items():
            ticks[top + count / 2] = f"{count} {kind}".replace("$", r"\$")
            top += count
            axes.axhline(top, color="black", linewidth=0.6)
        axes.set_yticks(list(ticks), list(ticks.values()))
        axes.set_ylim(top, 0)
        axes.margins(x=0)
        forked = " (forks jobs, which changes their results)" if any(run.was_forked for run in history.runs) else ""
        axes.set_title(name + forked, loc="left", parse_math=False)
    panels[-1].set_xlabel("simulated hours; a row is a device and a colour is a job")
    save_plot(figure, path, dpi=90)


def _bars(capacity: Allocation, history: History) -> Iterator[tuple[int, int, float, float]]:
    """Job, device, start and end. Of a pool's devices a job is drawn on those that have been idle longest."""
    rows = iter(range(sum(capacity.values())))
    idle_since = {pool: [(0.0, next(rows)) for _ in range(count)] for pool, count in capacity.items()}
    spans = [(span, job) for job, run in enumerate(history.runs) for span in run.spans]
    for span, job in sorted(spans, key=lambda pair: pair[0].start_seconds):
        for pool, count in span.allocation.items():
            for _, row in [heapq.heappop(idle_since[pool]) for _ in range(count)]:
                heapq.heappush(idle_since[pool], (span.end_seconds, row))
                yield job, row, span.start_seconds, span.end_seconds
