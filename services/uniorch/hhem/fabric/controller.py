"""The fabric's controller, which keeps its description and the nodes in line with it."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from uniorch.core.errors import NotFoundError, UnavailableError, UniOrchError, suggest
from uniorch.core.fabric import FabricStatus, NodeReport
from uniorch.core.fabric.file import FabricFile
from uniorch.hhem.fabric import store
from uniorch.hhem.fabric.layout import Layout
from uniorch.hhem.fabric.nodes import Agents, Nodes, listed, shortfall
from uniorch.rpc.tasks import Signal, spawn

RECONCILE_SECONDS = 5.0
# How long a job that is about to start waits for the routes between its nodes.
CONVERGE_SECONDS = 30.0
POLL_SECONDS = 0.25
MAX_LISTED_UNREACHED = 16

log = logging.getLogger(__name__)


class Controller:
    def __init__(self, path: Path, fleet: Agents, busy_teams: Callable[[], Collection[str]]) -> None:
        self._path, self._nodes, self._busy_teams = path, Nodes(fleet), busy_teams
        self._layout = store.load(self._path)
        self._problems: dict[str, str] = {}
        self._changing, self._changed = asyncio.Lock(), Signal()
        self._programming: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def run(self) -> None:
        """Repairs restarted and drifted nodes, each in a task of its own so that one that hangs delays no other."""
        repairs: dict[str, asyncio.Future[None]] = {}
        try:
            while True:
                names = {*self._layout.agents, *self._layout.leaving}
                for name in names and names & self._nodes.up():
                    if name not in repairs or repairs[name].done():
                        repairs[name] = spawn(self._repair(name))
                await (asyncio.sleep(RECONCILE_SECONDS) if names else self._changed.wait())
        finally:
            for repair in repairs.values():
                repair.cancel()

    @property
    def layout(self) -> Layout:
        return self._layout

    def addresses(self, team: str, node_names: Collection[str]) -> Mapping[str, str] | None:
        layout = self._layout
        if team not in layout.networks:
            return None
        if outside := sorted(set(node_names).difference(layout.leaves)):
            raise UniOrchError(
                f"team '{team}' runs only inside its overlay, which does not reach {listed(outside)}; "
                "add each to the fabric's leaves, or drain it"
            )
        return {name: layout.overlay(team, name).address for name in node_names}

    async def connect(self, team: str, node_names: Collection[str]) -> None:
        """Programs these nodes, and waits until the team's overlay has routes between them."""
        vteps, deadline = self._layout.underlay_addresses(node_names), time.monotonic() + CONVERGE_SECONDS

        async def joined(name: str) -> None:
            report = await self._program(name)
            while not report.problem and not (report := await self._nodes.inspect(name)).problem:
                unreached = next((each.unreached for each in report.attachments if each.team == team), vteps)
                if not (missing := vteps.intersection(unreached)):
                    return
                if time.monotonic() > deadline:
                    report = replace(report, problem=f"no EVPN route from {listed(sorted(missing))}")
                await asyncio.sleep(POLL_SECONDS)
            raise UnavailableError(f"the overlay of team '{team}' is not ready on node '{name}': {report.problem}")

        await asyncio.gather(*map(joined, node_names))

    async def inspect(self, chosen: str) -> FabricStatus:
        """Every node, or a ``chosen`` one with its routes."""
        layout = self._layout
        if chosen and chosen not in layout.agents:
            remedy = suggest(chosen, layout.agents) if layout.agents else "there is none; run 'uniorch fabric apply'"
            raise NotFoundError(f"'{chosen:.80}' is not a node of the fabric; {remedy}")
        absent = layout.underlay_addresses(set(layout.agents) - self._nodes.up())

        async def examined(name: str) -> NodeReport:
            report, plan = await self._nodes.inspect(name, routes=bool(chosen)), layout.plan(name)
            assert plan is not None
            problem = report.problem or self._problems.get(name) or shortfall(plan, report, absent)
            brief = tuple(replace(each, unreached=each.unreached[:MAX_LISTED_UNREACHED]) for each in report.attachments)
            return replace(report, problem=problem, attachments=brief)

        reports = await asyncio.gather(*map(examined, [chosen] if chosen else layout.agents))
        return self._status(layout, reports)

    async def change(self, spec: FabricFile | None, *, dry_run: bool, force: bool) -> FabricStatus:
        """Without a ``spec``, tears the fabric down."""
        async with self._changing:
            old, new, up = self._layout, self._layout.changed_to(spec), self._nodes.up()
            names = [*new.agents, *(name for name in new.leaving if name in up or name in old.agents)]
            trials = await asyncio.gather(*(self._nodes.program(name, new.plan(name), dry_run=True) for name in names))
            # Nothing is awaited from here until the layout is replaced, so no job can start in between.
            if not force and (busy := sorted(old.cut_off_by(new).intersection(self._busy_teams()))):
                raise UniOrchError(
                    f"this would cut off the running jobs of {listed(busy)}; let them end, or add --force"
                )
            if dry_run:
                return self._status(new, trials)
            if unable := [each for each in trials if each.problem and each.name in up and each.name in new.agents]:
                reasons = [f"node '{each.name}': {each.problem}" for each in unable]
                raise UniOrchError(f"nothing was changed. {listed(reasons, most=3)}")
            self._adopt(self._layout.changed_to(spec))
            return self._status(new, await asyncio.gather(*map(self._program, names)))

    def _adopt(self, layout: Layout) -> None:
        if layout != self._layout:
            store.save(self._path, layout)
            self._layout = layout
            self._changed.notify()

    async def _program(self, name: str) -> NodeReport:
        async with self._programming[name]:
            plan = self._layout.plan(name)
            report = await self._nodes.program(name, plan, dry_run=False)
            self._problems[name] = report.problem
            if plan is None and not report.problem:
                self._adopt(replace(self._layout, leaving=tuple(n for n in self._layout.leaving if n != name)))
            return report

    async def _repair(self, name: str) -> None:
        if self._changing.locked():  # Else the change would find its work done, and have nothing to list.
            return
        known, report = self._problems.get(name), await self._program(name)
        if report.changes:
            log.info("fabric: repaired node '%s': %s", name, listed(report.changes, most=3))
        elif report.problem and report.problem != known:
            log.warning("fabric: node '%s': %s", name, report.problem)

    def _status(self, layout: Layout, reports: Sequence[NodeReport]) -> FabricStatus:
        outside = self._nodes.with_devices().difference(layout.leaves) if layout.networks else ()
        return FabricStatus(tuple(layout.networks.values()), tuple(reports), tuple(sorted(outside)))
