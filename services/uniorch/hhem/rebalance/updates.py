"""How long each replica's update takes, and what other shares of the optimizer would save."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from uniorch.core.balancing.median_filter import MedianFilter
from uniorch.core.plan import Plan
from uniorch.core.worker_protocol import RankTiming

# Shares are out of line once one is this far from its replica's part of the speed.
SHARE_IMBALANCE = 1.25
# They move only after so many steps out of line, and for this part of a step.
PATIENCE_STEPS, MIN_GAIN = 5, 0.005


class Updates:
    """All wait for an owner's update, since they need its weights. A mirror's, or a twin's, delays only its replica.

    ``lost_seconds`` is what the present shares have cost since they came out of line.
    """

    def __init__(self, plan: Plan, twins: Collection[str]) -> None:
        self._devices = [replica.devices for replica in plan.replicas]
        self._ranks, self._twins, self._fractions = plan.ranks, twins, _fractions_of(plan)
        self._shared = [MedianFilter(0.0) for _ in plan.replicas]
        self._delays = [MedianFilter(0.0) for _ in plan.replicas]
        self._patience_steps, self._steps_out_of_line = PATIENCE_STEPS, 0
        self.lost_seconds = self.saving_seconds = 0.0

    def split(self, timings: Sequence[RankTiming]) -> tuple[list[float], list[float]]:
        """For each replica, the seconds that all wait for, and those that delay it alone."""
        shared, delays = [], []
        for devices in self._devices:
            own = [(timings[self._ranks[name]], name in self._twins) for name in devices]
            shared.append(max(0.0 if twin else each.update_seconds for each, twin in own))
            delays.append(max(each.mirror_seconds + (each.update_seconds if twin else 0.0) for each, twin in own))
        return shared, delays

    def add(self, shared: Sequence[float], delays: Sequence[float]) -> None:
        for estimate, seconds in zip([*self._shared, *self._delays], [*shared, *delays], strict=True):
            estimate.add(seconds)

    def delay_seconds(self, replica: int) -> float:
        return self._delays[replica].value

    def compare(self, speeds: Sequence[float], step_seconds: float) -> None:
        """Once a step, holds the shares against the replicas' ``speeds``."""
        total = sum(speeds)
        wanted = [speed / total for speed in speeds]
        ratios = [new / old for new, old in zip(wanted, self._fractions, strict=True)]
        self.saving_seconds = self._saving(wanted)
        if max(*ratios, 1 / min(ratios)) > SHARE_IMBALANCE and self.saving_seconds > MIN_GAIN * step_seconds:
            self._steps_out_of_line += 1
            self.lost_seconds += self.saving_seconds
        else:
            self._steps_out_of_line, self.lost_seconds = 0, 0.0

    @property
    def are_out_of_line(self) -> bool:
        return self._steps_out_of_line >= self._patience_steps

    def back_off(self) -> None:
        """After a look for better shares, the next comes twice as late."""
        self._steps_out_of_line, self._patience_steps = 0, 2 * self._patience_steps

    def saving_with(self, plan: Plan) -> float:
        """The seconds by which the wait for the update shrinks under the shares of ``plan``."""
        return self._saving(_fractions_of(plan))

    def _saving(self, fractions: Sequence[float]) -> float:
        now = [each.value for each in self._shared]
        return max(now) - max(s * new / old for s, new, old in zip(now, fractions, self._fractions, strict=True))


def _fractions_of(plan: Plan) -> list[float]:
    shares = [replica.stages[0].optimizer_share for replica in plan.replicas]
    total = sum(shares)
    return [share / total for share in shares]
