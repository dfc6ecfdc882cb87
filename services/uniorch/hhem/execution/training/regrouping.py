"""The changes of a job's devices while its workers stay: after a failure, for a newcomer, and for the scheduler."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from uniorch.core.cluster import Device
from uniorch.core.errors import UniOrchError
from uniorch.core.plan import Plan
from uniorch.hhem.execution.account import say
from uniorch.hhem.execution.launcher import Crew
from uniorch.hhem.execution.plans import Planned, PlanningError, Plans, node_of
from uniorch.hhem.execution.supervisor import Supervisor
from uniorch.hhem.execution.training.roster import Roster
from uniorch.hhem.execution.training.steering import Steering
from uniorch.hhem.execution.wiring import Outcome, Wiring
from uniorch.hhem.planning.resize import plan_for_more
from uniorch.hhem.state.entry import Entry
from uniorch.rpc.tasks import wait_at_most

TICK_SECONDS = 0.5
PROBE_SECONDS = 3.0
# A leaver that has handed its state over is killed if it has not ended by then.
LEAVE_SECONDS = 10.0
# Standbys that are ready wait this long for those that are not.
COMPANY_SECONDS = 20.0
# A plan that could not be made for a passing reason is tried again this often.
REVIEW_SECONDS = 5.0
MAX_KEPT_GOALS = 8


def review() -> float:
    """A value that changes whenever a review is due."""
    return time.monotonic() // REVIEW_SECONDS


class Regrouping:
    """The choice of each next plan of a run in place, and of the standbys that lead to it.

    The goal is the best plan on the devices that the job may use. Those that it lacks get standbys, and join once they
    are ready. The scheduler wants the ``releasing`` devices back, and the ``missing`` went with their nodes.
    """

    def __init__(self, wiring: Wiring, entry: Entry) -> None:
        self.roster, self.changed = Roster(), asyncio.Event()
        self.releasing: set[str] = set()
        self.missing: set[str] = set()
        self.why_releasing = ""
        self._wiring, self._entry, self._plans = wiring, entry, Plans(wiring, entry)
        self._cut: set[str] = set()
        self._goals: dict[frozenset[str], Planned | None] = {}
        self._goal: Planned | None = None
        self._largest: Planned | None = None

    @property
    def usable(self) -> frozenset[str]:
        held = set(self._entry.status.devices) - self.releasing
        held -= self._wiring.fleet.set_aside.devices.keys() - self.roster.holders
        return frozenset(device for device in held if node_of(device) not in self._cut)

    @property
    def _wanted(self) -> frozenset[str]:
        return self.usable - self.roster.left_out

    @property
    def _warm(self) -> set[str]:
        return self.roster.holders | self.roster.ready

    @property
    def _staffed(self) -> list[Device]:
        """The devices that should have a worker. The rest of a broken replica keep theirs, to wait for it."""
        earlier = self._largest.plan.devices if self._largest else ()
        devices = {device.id: device for device in earlier if device.id in self.roster.busy}
        devices |= {device.id: device for device in (self._goal.plan.devices if self._goal else ())}
        return [device for device in devices.values() if device.id in self._wanted]

    def aim(self, goal: Planned) -> None:
        """Makes it the goal for the present devices. With a ``reason``, the job moves even if no device joins."""
        self._goal = self._goals[self._wanted] = goal
        if not self._largest or len(goal.plan.devices) >= len(self._largest.plan.devices):
            self._largest = goal
        self.changed.set()

    def growing(self, plan: Plan) -> bool:
        """Whether devices are to join or leave."""
        return bool(self.releasing) or bool(self._goal and self._goal.plan.ranks.keys() - plan.ranks.keys())

    def failed(self, devices: Iterable[str], *, standby: bool = False) -> None:
        for device in sorted(devices):
            # A standby that hangs is dropped first, so its successor cannot come at once.
            seconds = self.roster.strike(device, time.monotonic(), least_seconds=2 * TICK_SECONDS * standby)
            if seconds == math.inf and self._set_aside(device):
                self._say(f"{device} keeps failing, so it is set aside")
            elif seconds == math.inf:
                self._say(f"{device} keeps failing, so the job leaves it out")
            elif seconds > 2 * TICK_SECONDS:
                self._say(f"{device} has failed again, so its next worker starts in {seconds:g} s")
        self.changed.set()

    def take_losses(self, outcome: Outcome, members: Collection[str]) -> None:
        self._cut |= outcome.cut
        self.failed(outcome.failed | {device for device in members if node_of(device) in outcome.lost | outcome.cut})
        self.roster.forget([device for device in self.roster.busy if node_of(device) in outcome.cut])
        self.give_back(outcome.lost)

    def give_back(self, lost: Collection[str]) -> None:
        """Frees the devices of the ``lost`` nodes, and those without a worker that are wanted back or unfit."""
        held, fleet = self._entry.status.devices, self._wiring.fleet
        self.roster.forget([device for device in held if node_of(device) in lost])
        idle = set(held) - self.roster.busy
        gone = {device for device in idle if node_of(device) in lost or not fleet.is_fit(device)}
        if freed := gone | (idle & self.releasing):
            self.missing |= gone - self.releasing
            self.releasing -= freed
            self._cut -= set(map(node_of, gone))
            kept = tuple(device for device in held if device not in freed)
            # With none left, the run ends, and its transition frees them.
            self._wiring.jobs.advance(self._entry, announce=False, devices=kept or held)
            fleet.on_change()

    def crew(self, plan: Plan, before: Supervisor) -> Crew:
        """New standbys start only once the job trains again, so that they take no time from the handover."""
        wanted = self._staffed if self._goal else before.crew.standbys
        working = self._wanted & self.roster.busy
        return self.roster.crew(plan, before.members, [d for d in wanted if d.id in working], time.monotonic())

    async def quick_plan(self, present: Planned) -> Planned | None:
        """For the workers that are there: at best without those that are to leave, and else with new workers."""
        if self._largest is None:  # A head that has adopted the job hears of a failure before it has had a goal.
            self._goal = self._largest = present
        warm = self._warm
        for devices in dict.fromkeys(map(frozenset, (warm & self.usable, warm, self.usable))):
            if planned := await self._within(present, devices):
                died_meanwhile = planned.plan.ranks.keys() & (warm - self._warm)
                return await self.quick_plan(present) if died_meanwhile else planned
        return None

    async def searched_plan(self) -> Planned | None:
        """For all devices, of which a job that waits may have been given new ones."""
        if (usable := self.usable) not in self._goals:
            with suppress(UniOrchError):
                self._remember(usable, await self._search(usable))
        self._goal = self._goals.get(usable)
        return self._goal

    def can_move_to(self, plan: Plan) -> bool:
        return plan.ranks.keys() <= self._warm & self.usable

    async def next_move(self, supervisor: Supervisor, steering: Steering) -> Planned | None:
        """Tends the standbys until a move is due. None if devices must go, and the others cannot hold the model."""
        began_at, ranks = time.monotonic(), steering.plan.ranks.keys()
        tried: object = None
        ready_at = math.inf
        while True:
            self.changed.clear()
            self.give_back(supervisor.take_losses())
            state = self._wanted, self._warm, set(self.roster.starting), self._goal, review()
            ready_at = min(ready_at, time.monotonic()) if self.roster.ready else math.inf
            if state != tried:
                tried, present = state, await steering.present()
                leaving = ranks & self.releasing
                if leaving and (smaller := await self._within(present, self._warm & self.usable)):
                    return smaller._replace(reason=f"it gives up {_names(leaving)}, since {self.why_releasing}")
                await self._update_goal(present, steering)
                if self._goal is None:
                    return None
                self._staff(supervisor, steering.plan, began_at)
                if move := await self._move_towards(self._goal, present, time.monotonic() - ready_at):
                    return move
            self._staff(supervisor, steering.plan, began_at)
            await wait_at_most(self.changed, TICK_SECONDS)

    async def watch_cuts(self) -> None:
        """A node that was cut off is used again once a probe gets through."""
        while True:
            await asyncio.sleep(PROBE_SECONDS)
            for node in sorted(self._cut):
                near = min(map(node_of, self.roster.holders), default=None)
                if near and await self._wiring.fleet.reaches(node, near):
                    self._cut.discard(node)
                    self._say(f"node '{node}' reaches the others again")
                    self.changed.set()

    async def _within(self, present: Planned, devices: Collection[str]) -> Planned | None:
        """The goal comes first if it can use a device that the present plan cannot."""
        bases = [present]
        if self._goal:
            newcomers = (self._goal.plan.ranks.keys() - present.plan.ranks.keys()) & set(devices)
            bases.insert(0 if newcomers else 1, self._goal)
        for base in bases:
            if planned := await self._plans.within(base, devices):
                return planned
        return None

    async def _update_goal(self, present: Planned, steering: Steering) -> None:
        wanted = self._wanted | (present.plan.ranks.keys() - self.releasing)
        if (wanted := frozenset(wanted)) not in self._goals:
            fits = present.plan.ranks.keys() <= wanted
            with suppress(UniOrchError):
                self._remember(wanted, await (self._grown(present, steering, wanted) if fits else self._search(wanted)))
        self._goal = goal = self._goals.get(wanted, present)
        if goal and (not self._largest or len(goal.plan.devices) > len(self._largest.plan.devices)):
            self._largest = goal

    async def _grown(self, present: Planned, steering: Steering, wanted: frozenset[str]) -> Planned:
        if wanted == present.plan.ranks.keys():
            return present
        measured = await self._plans.cost(self._plans.nodes(wanted), patient=False)
        cost = (await steering.balancer()).cost(time.time(), measured)
        if plan := await self._plans.errand(partial(plan_for_more, cost, present.plan)):
            return Planned(plan, cost)
        # A layout of which some replicas are back.
        partly = (
            self._largest and self._plans.job.layout is not None and await self._plans.within(self._largest, wanted)
        )
        return partly if partly and len(partly.plan.devices) > len(present.plan.devices) else present

    async def _search(self, devices: Collection[str]) -> Planned | None:
        with suppress(PlanningError):
            return await self._plans.search(self._plans.nodes(devices), patient=False) if devices else None
        return None

    def _remember(self, devices: frozenset[str], goal: Planned | None) -> None:
        self._goals = {**dict(list(self._goals.items())[-MAX_KEPT_GOALS:]), devices: goal}

    async def _move_towards(self, goal: Planned, present: Planned, waited_seconds: float) -> Planned | None:
        """Standbys that warm up together join together."""
        ranks = present.plan.ranks.keys()
        if goal.reason and self.can_move_to(goal.plan):
            self.aim(goal._replace(reason=""))
            return goal
        if not self.roster.ready or (self.roster.starting and waited_seconds < COMPANY_SECONDS):
            return None
        nearer = await self._plans.within(goal, self._warm & self.usable)
        if nearer is None or not (joining := nearer.plan.ranks.keys() - ranks):
            return None
        if nearer is not goal and len(nearer.plan.devices) <= len(ranks):
            return None
        return nearer._replace(reason=f"{_names(joining)} {'joins' if len(joining) == 1 else 'join'}")

    def _staff(self, supervisor: Supervisor, plan: Plan, began_at: float) -> None:
        crew, roster = supervisor.crew, self.roster
        standbys = roster.standbys(plan, self._staffed, time.monotonic())
        new = roster.hire(standbys)
        overdue = sorted(roster.leavers) if time.monotonic() - began_at > LEAVE_SECONDS else []
        if new or overdue or set(standbys) != set(crew.standbys):
            roster.forget(overdue)
            supervisor.restaff(replace(crew, standbys=standbys, replaced=(*new, *overdue)))
            self._wiring.jobs.advance(self._entry, announce=False, standbys=tuple(each.id for each in standbys))
        if new:
            self._say(f"a standby warms up on {_names(new)}")

    def _set_aside(self, device: str) -> bool:
        """Only if the job works on others. Once the device is back, it has one more try."""
        reason = "the workers of a job that trains on other devices kept failing there"
        if is_aside := bool(self.roster.steps) and self._wiring.fleet.suspect_device(device, reason):
            self.roster.reprieve(device)
        return is_aside

    def _say(self, text: str) -> None:
        say(self._wiring.jobs, self._entry, text)


def _names(devices: Collection[str]) -> str:
    return ", ".join(sorted(devices)[:8]) + (f" and {len(devices) - 8} more" if len(devices) > 8 else "")
