"""Draws a plan: which chips hold which layers, and what each stage does when."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from uniorch.cli.output.plot_file import save_plot
from uniorch.cli.plan.text import alike_replicas, chip_label
from uniorch.core.plan import Plan, Replica
from uniorch.hhem.cost.timeline import play

MAX_ROWS = 12
MAX_SPANS = 200_000
_CHIP_COLOURS = ("#4e79a7", "#f28e2b", "#59a14f", "#e15759", "#b07aa1", "#76b7b2", "#edc948", "#9c755f")
_FORWARD, _BACKWARD, _AFTER = ("#9ecae1", "#6baed6"), ("#3a7d44", "#275d30"), "#c9c9c9"


def plot_plan(plan: Plan, path: Path) -> None:
    groups = alike_replicas(plan)[:MAX_ROWS]
    deepest = max(plan.replicas, key=lambda replica: (replica.samples > 0, len(replica.stages), replica.samples))
    heights = [1.3 + 0.45 * len(groups), 1.4 + min(6.0, 0.3 * len(deepest.stages))]
    figure = Figure(figsize=(11, sum(heights)), layout="constrained")
    placement, timeline = figure.subplots(2, 1, height_ratios=heights)
    labels = {device.id: chip_label(device).replace("$", r"\$") for device in plan.devices}
    _draw_placement(placement, groups, labels)
    _draw_timeline(timeline, plan, deepest, labels)
    save_plot(figure, path)


def _draw_placement(axes: Any, groups: list[list[Replica]], labels: dict[str, str]) -> None:
    colours = {chip: _CHIP_COLOURS[i % len(_CHIP_COLOURS)] for i, chip in enumerate(dict.fromkeys(labels.values()))}
    layers = sum(stage.layers for stage in groups[0][0].stages)
    for row, (replica, *_) in enumerate(groups):
        for position, span in replica.chunks():
            stage = replica.stages[position]
            axes.barh(row, len(span), left=span.start, color=colours[labels[stage.devices[0]]], edgecolor="white")
            if len(span) / layers > 0.025:
                text = f"{len(span)}" + (f"\ntp {len(stage.devices)}" if len(stage.devices) > 1 else "")
                axes.text(span.start + len(span) / 2, row, text, ha="center", va="center", color="white", fontsize=7)
    axes.set_yticks(range(len(groups)), [f"{len(group)} x {group[0].samples} samples" for group in groups])
    axes.set(xlim=(0, layers), xlabel="layer", title="Placement: replicas, and the layers of each stage")
    axes.invert_yaxis()
    handles = [Patch(color=colour, label=chip) for chip, colour in colours.items()]
    axes.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _draw_timeline(axes: Any, plan: Plan, replica: Replica, labels: dict[str, str]) -> None:
    most = replica.microbatch_size * max(1, MAX_SPANS // (2 * len(replica.chunks())))
    spans = play(replace(replica, samples=min(replica.samples, most)))
    end = max(span.end_seconds for span in spans)
    after = plan.breakdown.gradient_seconds + plan.breakdown.update_seconds + plan.breakdown.mirror_seconds
    for position in range(len(replica.stages)):
        own = [span for span in spans if span.stage == position]
        bars = [(span.start_seconds, span.end_seconds - span.start_seconds) for span in own]
        colours = [(_BACKWARD if span.backward else _FORWARD)[span.microbatch % 2] for span in own]
        axes.broken_barh([*bars, (end, after)], (position - 0.4, 0.8), facecolors=[*colours, _AFTER], linewidth=0)
    names = [f"{position}: {labels[stage.devices[0]]}" for position, stage in enumerate(replica.stages)]
    axes.set_yticks(range(len(names)), names, fontsize=8 if len(names) < 30 else 5)
    shortened = f", first {most} samples" if replica.samples > most else ""
    axes.set(xlim=(0, end + after), xlabel="predicted seconds", title=f"One step of the deepest replica{shortened}")
    axes.invert_yaxis()
    keys = (("forward", _FORWARD[1]), ("backward", _BACKWARD[0]), ("traffic that does not hide, update", _AFTER))
    handles = [Patch(color=colour, label=label) for label, colour in keys]
    axes.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
