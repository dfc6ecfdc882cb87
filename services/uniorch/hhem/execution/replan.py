"""What a running plan is worth once the lengths of the job's data are known, and whether another is worth a restart."""

from __future__ import annotations

from dataclasses import replace

from uniorch.core.plan import Plan
from uniorch.hhem.cost.batch_split import split_samples
from uniorch.hhem.cost.mirrors import estimate_plan
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.cost.uncertainty import uncertainty_of
from uniorch.hhem.rebalance.moves import MOVE_MIN_GAIN, MOVE_PAYBACK


def repriced(plan: Plan, cost: CostModel) -> Plan:
    """The same plan, with the step time that ``cost`` predicts for a job that has lengths."""
    cost = cost.with_sharding(plan.sharding)
    assert cost.job.lengths is not None
    estimate = estimate_plan(cost, plan)
    tokens_per_second = cost.job.global_batch_size * cost.job.lengths.mean_tokens / estimate.seconds
    plan = replace(
        plan, step_seconds=estimate.seconds, breakdown=estimate.breakdown, tokens_per_second=tokens_per_second
    )
    if plan.mirrors and plan.recovery_choice:
        plain_seconds = estimate.seconds - estimate.breakdown.mirror_seconds
        plan = replace(plan, recovery_choice=replace(plan.recovery_choice, checkpoint_step_seconds=plain_seconds))
    return replace(plan, uncertainty=uncertainty_of(cost, plan))


def seconds_saved_per_step(present: Plan, other: Plan, cost: CostModel) -> float:
    """The gain of ``other``, or 0 if it is not clearly faster. Samples move without a restart, so theirs is no gain."""
    replicas = present.replicas
    samples = split_samples(
        sum(present.samples), [1] * len(replicas), lambda index, count: cost.pass_seconds(replicas[index], count)
    )
    staying = min(repriced(each, cost).step_seconds for each in (present, present.with_samples(samples)))
    moving = repriced(other, cost).step_seconds
    return staying - moving if moving <= staying * (1 - MOVE_MIN_GAIN) else 0.0


def repays(saved_seconds: float, steps_left: int, move_seconds: float) -> bool:
    """Whether a gain of ``saved_seconds`` a step is worth a restart that takes ``move_seconds``."""
    return saved_seconds * steps_left > MOVE_PAYBACK * move_seconds
