"""The steering of one attempt by what its workers report."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from uniorch.core.errors import UniOrchError
from uniorch.core.plan import Plan
from uniorch.core.worker_protocol import Directive, StepReport
from uniorch.hhem.cost.mirrors import handover_seconds
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.execution.plans import Planned, Plans
from uniorch.hhem.execution.replan import repays, repriced, seconds_saved_per_step
from uniorch.hhem.execution.supervisor import ADOPT_SECONDS
from uniorch.hhem.execution.wiring import Wiring
from uniorch.hhem.rebalance.balancer import Balancer
from uniorch.hhem.state.entry import Entry

STEER_SECONDS = 0.1
LEARN_SECONDS = 60.0
READ_AGAIN_SECONDS = 30.0


class Steering:
    """The balancer of one attempt. One that was adopted has no ``cost`` at first.

    Samples move through ``direct``. Anything else is for the run to do, which hears of it through ``propose``.
    ``move_seconds`` is the price of that, less the transfer of the state, and ``restart_seconds`` that of a restart.
    """

    def __init__(
        self,
        wiring: Wiring,
        entry: Entry,
        plan: Plan,
        cost: CostModel | None,
        direct: Callable[[Directive], None],
        propose: Callable[[Planned], None],
        move_seconds: Callable[[], float],
        restart_seconds: Callable[[], float],
    ) -> None:
        self.plan = plan
        self.lengths_changed = asyncio.Event()
        self._wiring, self._entry, self._plans = wiring, entry, Plans(wiring, entry)
        self._direct, self._propose, self._move_seconds = direct, propose, move_seconds
        self._restart_seconds = restart_seconds
        self._balancer = Balancer(plan, cost) if cost else None
        self._stepped = asyncio.Event()

    async def balancer(self) -> Balancer:
        if self._balancer is None:
            facts = await self._plans.facts()
            cost = self._wiring.cost_models.cost(self._plans.job, facts, self._plans.nodes(self.plan.ranks))
            self._balancer = self._balancer or Balancer(self.plan, cost)
        return self._balancer

    async def present(self) -> Planned:
        """The plan with today's samples, and the cost model with the speeds that were learnt."""
        balancer = await self.balancer()
        return Planned(balancer.current_plan, balancer.cost(time.time()))

    def observe(self, report: StepReport) -> None:
        """A step that a later attempt reports has no timings."""
        if self._balancer and report.ranks and not report.traced:
            self._balancer.observe(report)
            self._stepped.set()

    def learn(self) -> None:
        """Compiled layers are faster than the chip's factors should tell other jobs."""
        if self._balancer and not self._plans.job.compile:
            self._wiring.cost_models.factors.learn(self._balancer.learnt(time.time()))

    async def follow_steps(self) -> None:
        """Acts on the newest steps, but not more often than would keep this process busy."""
        await self._wiring.fleet.wait_until_up({device.node for device in self.plan.devices}, ADOPT_SECONDS)
        while self._balancer is None:
            try:
                await self.balancer()
            except UniOrchError as error:  # The job trains on as it is.
                self._entry.note(reason=f"it is not balanced: {error}")
                await asyncio.sleep(READ_AGAIN_SECONDS)
                self._entry.note(reason="")
        learnt_at = time.monotonic()
        while True:
            await self._stepped.wait()
            self._stepped.clear()
            balancer = await self.balancer()
            if directive := balancer.directive():
                self._direct(directive)
            if search := balancer.search(self._steps_left, self._move_seconds(), self._restart_seconds(), time.time()):
                with suppress(UniOrchError):  # The present plan still works.
                    if move := await self._plans.errand(search):
                        reason = f"the devices' speeds have changed, so {_change(self.plan, move.plan)}"
                        self._propose(Planned(move.plan, balancer.cost(time.time()), reason, move.by_checkpoint))
            if time.monotonic() - learnt_at > LEARN_SECONDS:
                self.learn()
                learnt_at = time.monotonic()
            await asyncio.sleep(STEER_SECONDS)

    async def follow_lengths(self) -> None:
        """Predicts with the lengths that the workers report, and plans again if the job was planned with none."""
        planned_with = self._plans.job.lengths
        await self.lengths_changed.wait()
        with suppress(UniOrchError):  # The present plan still works.
            nodes = self._plans.nodes(self._entry.status.devices)
            cost = await self._plans.cost(nodes)
            self.plan = plan = repriced(self.plan, cost)
            self._balancer = Balancer(plan, cost)
            self._entry.note(plan=plan)
            self._direct(Directive(predicted_step_seconds=plan.step_seconds))
            if planned_with or not plan.adaptive:
                return
            other, cost, *_ = await self._plans.search(nodes)
            saved_seconds = await self._plans.errand(partial(seconds_saved_per_step, plan, other, cost))
            if repays(saved_seconds, self._steps_left, self._move_seconds() + handover_seconds(cost, other)):
                self._propose(Planned(other, cost, f"the data's lengths are known, so {_change(plan, other)}"))

    @property
    def _steps_left(self) -> int:
        return self._plans.job.steps - self._entry.status.step


def _change(old: Plan, new: Plan) -> str:
    def cuts(plan: Plan) -> str:
        return ", ".join("/".join(str(stage.layers) for stage in replica.stages) for replica in plan.replicas)

    return "the shares of the work move" if cuts(old) == cuts(new) else f"the layers move to {cuts(new)}"
