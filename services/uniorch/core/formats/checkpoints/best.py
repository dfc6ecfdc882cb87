"""A run's best checkpoint: that of the lowest held-out loss in its metrics."""

from __future__ import annotations

import json
import logging
import math
from contextlib import suppress

from uniorch.core.errors import InputError
from uniorch.core.formats.run_folder import OutputFolder

BEST = "best"

log = logging.getLogger(__name__)


def held_out_losses(run: OutputFolder) -> dict[int, float]:
    """By step. Those of a forked job's copies are left out, since its checkpoints hold their average."""
    losses = {}
    with suppress(FileNotFoundError), run.metrics.open("rb") as rows:
        for line in (line for line in rows if b'"eval_loss"' in line):
            with suppress(ValueError, KeyError, TypeError):
                row = json.loads(line)
                if "copy" not in row and math.isfinite(row["eval_loss"]):
                    losses[int(row["step"])] = row["eval_loss"]
    return losses


def best_step(run: OutputFolder) -> int | None:
    """Of equals, the later one. None if no checkpoint is of a step that was evaluated."""
    return _lowest(held_out_losses(run), run.checkpoint_steps())


def named_step(run: OutputFolder, name: int | str | None) -> int | None:
    """The checkpoint that ``--step`` names, by its number or as "best". None stands for the newest."""
    steps = run.checkpoint_steps(incomplete=True)
    if not steps:
        raise InputError(f"{run.path}: holds no checkpoint; name the --output folder of a run that has saved one")
    if name is None:
        return None
    if (word := str(name).strip().lower()) == BEST:
        return _best(run)
    try:
        step = int(word)
    except ValueError:
        raise InputError(f"--step: should be a number or '{BEST}', found '{word:.40}'") from None
    if step not in steps:
        raise InputError(f"--step: {run.path} has no checkpoint of step {step}; it has {', '.join(map(str, steps))}")
    return step


def _best(run: OutputFolder) -> int:
    losses = held_out_losses(run)
    if (step := _lowest(losses, run.checkpoint_steps())) is None:
        raise InputError(
            f"--step: no checkpoint in {run.path} has a held-out loss; name a step, or train with eval_data or "
            "eval_fraction, and with checkpoint_every a multiple of eval_every"
        )
    if losses[lowest := min(losses, key=losses.__getitem__)] < losses[step]:
        log.warning(
            "step %d had a lower held-out loss than the best checkpoint, %.4f against %.4f, but has no checkpoint; "
            "set checkpoint_every to eval_every to keep such a step",
            *(lowest, losses[lowest], losses[step]),
        )
    return step


def _lowest(losses: dict[int, float], steps: list[int]) -> int | None:
    return min(losses.keys() & steps, key=lambda step: (losses[step], -step), default=None)
