"""What a worker prepares once for its job, whatever the plan, and from which it makes each attempt's workload."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple, Protocol

from uniorch.core.host.plugin_loader import Plugins
from uniorch.core.job import Job
from uniorch.core.worker_protocol import Assignment
from uniorch.train.attempts.world import world_of_one
from uniorch.train.claim import Claim
from uniorch.train.monitoring.mfu import MfuMeter
from uniorch.train.parallel.rank_layout import RankLayout
from uniorch.train.task import Task
from uniorch.train.workloads.base import Workload
from uniorch.train.workloads.factory import FactoryWorkload, build_task


class Work(NamedTuple):
    """The ``job`` knows its data's lengths, and so its number of steps. A factory's has no ``meter`` of MFU.

    ``restored`` leaves out what an old checkpoint holds of other modalities.
    """

    job: Job
    workload: Workload
    meter: MfuMeter | None
    restored: Collection[str]


class Supplies(Protocol):
    def warm_up(self, assignment: Assignment) -> None:
        """Not collective, and outside any world. Does what it can of the start-up of a worker that joins late."""

    def work(self, job: Job, claim: Claim, layout: RankLayout, restored: Collection[str]) -> Work:
        """Collective. The ``restored`` weights are about to be overwritten, so their values may be anything."""

    def detach(self) -> None:
        """Lets go of what belongs to the attempt that has ended."""


class FactorySupplies:
    """The factory is called once, and again only if the job begins anew."""

    def __init__(self, plugins: Plugins) -> None:
        self._plugins = plugins
        self._task: Task | None = None

    def warm_up(self, assignment: Assignment) -> None:
        """The task's loss is not tried, since it may count or record its calls."""
        if self._task is None:
            with world_of_one(self._plugins):
                self._task = build_task(assignment.job)

    def work(self, job: Job, claim: Claim, layout: RankLayout, restored: Collection[str]) -> Work:
        if layout.plan.sharding == "full":
            raise job.error("sharding", "a factory builds its model whole on every device; use optimizer")
        if self._task is None or not restored:
            self._task = None  # There may be no room for two.
            self._task = build_task(job)
        workload = FactoryWorkload(job, self._task, layout)
        if not restored:
            workload.share_first_weights()
        if layout.rank == 0 and not (restored and claim.output.model_files.exists()):
            workload.save_config(claim.output)
        return Work(job, workload, None, restored)

    def detach(self) -> None:
        if self._task:
            self._task.model.zero_grad()
