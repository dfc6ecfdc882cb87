"""The searches for a plan that is worth moving state for."""

from __future__ import annotations

from typing import NamedTuple

from uniorch.core.plan import Plan
from uniorch.hhem.cost.mirrors import estimate_plan, handover_seconds
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.planning.resize import can_move, recut, reshared
from uniorch.hhem.rebalance.updates import Updates

# Layers move for at least this gain. Anything moves only if the steps that are left repay that this many times.
MOVE_MIN_GAIN, MOVE_PAYBACK = 0.08, 2.0


class Move(NamedTuple):
    """One ``by_checkpoint`` saves and starts the workers anew, since the old state has no room beside the new."""

    plan: Plan
    by_checkpoint: bool = False


def better_cut(
    cost: CostModel, present: Plan, steps_left: float, move_seconds: float, restart_seconds: float
) -> Move | None:
    staying, plan = estimate_plan(cost, present).seconds, recut(cost, present)
    if plan is None or plan.step_seconds > staying * (1 - MOVE_MIN_GAIN):
        return None
    move = Move(plan, by_checkpoint=not can_move(cost, present, plan))
    price_seconds = (restart_seconds if move.by_checkpoint else move_seconds) + handover_seconds(cost, plan)
    return move if (staying - plan.step_seconds) * steps_left > MOVE_PAYBACK * price_seconds else None


def better_shares(
    cost: CostModel, present: Plan, updates: Updates, steps_left: int, price_seconds: float
) -> Move | None:
    if (plan := reshared(cost, present)) is None or not can_move(cost, present, plan):
        return None
    staying, moving = estimate_plan(cost, present).breakdown, plan.breakdown
    # The update has been measured. What else changes with the shares, such as the traffic, is predicted.
    others = (staying.total_seconds - staying.update_seconds) - (moving.total_seconds - moving.update_seconds)
    return Move(plan) if (updates.saving_with(plan) + others) * steps_left > MOVE_PAYBACK * price_seconds else None
