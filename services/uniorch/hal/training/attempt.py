"""This node's part of one attempt at a training job: which workers stay, which go and which start."""

from __future__ import annotations

import asyncio
import socket
from dataclasses import replace

from uniorch.core.cluster import Device
from uniorch.core.status import Exited, Worker
from uniorch.core.worker_protocol import Assignment, Directive, Failure, StandbyReady, WorkerEnded
from uniorch.hal.attempt import Attempt
from uniorch.hal.orders import Order
from uniorch.hal.training.launcher import Launcher
from uniorch.hal.training.worker import WorkerProcess
from uniorch.rpc.tasks import spawn


class TrainingAttempt(Attempt):
    """It reports what becomes of its workers, and leaves it to the head what follows.

    It ends with ``Exited`` when no process is left, or without when all have gone on to a later attempt. ``ranks``
    are those that this agent answers for.
    """

    def __init__(self, order: Order, launcher: Launcher) -> None:
        super().__init__(order, launcher.node)
        assert isinstance(order.work, Assignment)
        self._launcher = launcher
        self._ranks = {device.id: rank for rank, device in enumerate(order.work.members) if device.node == self.node}
        self.ranks = list(self._ranks.values())
        self._listener: socket.socket | None = self._listen() if 0 in self.ranks else None
        self.rendezvous_port = self._listener.getsockname()[1] if self._listener else order.port
        self._assignment = replace(order.work, store_address=order.address, store_port=self.rendezvous_port)
        self._directive = Directive()
        self._workers: dict[str, WorkerProcess] = {}
        # Also those that are dying, and those that have yet to leave for a later attempt.
        self._present: set[WorkerProcess] = set()
        self._status = 0
        self._stopped = self._superseded = False
        self._deadlock: asyncio.Future[None] | None = None

    @property
    def overdue_ranks(self) -> list[int]:
        """Those that will not end another's wait: they have long been waiting themselves, or have left the plan."""
        waiting = [
            self._ranks[device] for device in self._ranks.keys() & self._workers if self._workers[device].overdue
        ]
        return [rank for rank in self.ranks if rank in waiting or rank >= len(self.order.devices)]

    def begin(self, earlier: Attempt | None) -> None:
        wanted = {device.id: device for device in self.order.devices_on(self.node)}
        if isinstance(earlier, TrainingAttempt) and self._assignment.in_place:
            self._workers = earlier.pass_on(wanted.keys() - self.order.replaced, self)
            self._present.update(self._workers.values())
        elif earlier:
            earlier.stop()
        expected = self.order.kept | {device.id for device in self._assignment.leavers}
        for device in wanted.values():
            if worker := self._workers.get(device.id):
                if worker.pid:
                    self.brief(worker)
            elif device.id in expected:
                gone = Failure(f"{self.name_of(device)} had already ended", transient=True, device=device.id)
                self._report_end(device, 0, 1, gone)
            elif device.id in self._ranks:
                self._start(device)
        self._start_standbys()
        self._end_if_empty()

    def repeat(self, order: Order) -> None:
        """Takes over that order's standbys, and kills the leavers that it says are replaced."""
        if self._stopped:
            return
        self.order = replace(self.order, standbys=order.standbys)
        standbys = {device.id for device in order.standbys}
        for device in list(self._workers):
            unwanted = device in order.replaced and self._leaves(device)
            if unwanted or (device not in self._ranks and device not in standbys):
                self._workers.pop(device).drop()
                self._ranks.pop(device, None)
        self._start_standbys()

    def pass_on(self, devices: set[str], successor: TrainingAttempt) -> dict[str, WorkerProcess]:
        """Gives up the workers on those devices, and kills the others."""
        staying = {device: self._workers.pop(device) for device in devices & self._workers.keys()}
        self._superseded = True
        for worker in staying.values():
            worker.move_to(successor)
        self.stop()
        return staying

    def direct(self, directive: Directive) -> None:
        self._directive = directive
        for device, worker in self._workers.items():
            if self._ranks.get(device) == 0 and worker.pid:
                worker.tree.send(directive)

    def stop(self, *, abandon: bool = False) -> None:
        self._stopped = True
        self.ranks.clear()
        self._close_listener()
        while self._workers:
            self._status = 1
            self._workers.popitem()[1].drop(abandon=abandon)

    def report_deadlock(self) -> None:
        async def report(stuck: list[WorkerProcess]) -> None:
            for worker in stuck:
                await worker.show_stacks()
            if not self._stopped:
                self.add(Failure("the job hangs: each rank waits for another; the log has the stacks", transient=True))

        if not self._deadlock and (stuck := [worker for worker in self._workers.values() if worker.overdue]):
            self._deadlock = spawn(report(stuck))

    def role_of(self, device: Device) -> str:
        return f"rank {self._ranks[device.id]}" if device.id in self._ranks else "the standby"

    def name_of(self, device: Device) -> str:
        return f"{self.role_of(device)} ({device.id})"

    def brief(self, worker: WorkerProcess) -> None:
        """Gives a worker that has said hello its assignment."""
        rank = self._ranks.get(worker.device.id)
        if rank is None:  # Its device may have been a leaver's.
            worker.tell(replace(self._assignment, device=worker.device, leavers=()), None)
        else:
            assignment = replace(self._assignment, device=self._assignment.members[rank])
            worker.tell(assignment, self._listener if rank == 0 else None)
        worker.tree.answer_for(self.order.output if rank == 0 else "", self.order.job_id, self.order.attempt)
        if rank is not None:
            self.add(Worker(rank, worker.device.id, self.node, worker.pid))
        elif worker.standing_by:
            self.on_standby(worker)
        if rank == 0:
            self._close_listener()
            worker.tree.send(self._directive)

    def on_standby(self, worker: WorkerProcess) -> None:
        if any(device.id == worker.device.id for device in self.order.standbys):
            self._ranks.pop(worker.device.id, None)
            self.add(StandbyReady(worker.device.id))
        else:
            worker.drop()
            self.on_end(worker, 0, None)

    def on_end(self, worker: WorkerProcess, status: int, failure: Failure | None) -> None:
        del self._workers[worker.device.id]
        self._report_end(worker.device, worker.pid, status, failure)
        alone = self._assignment.plan.recovery == "checkpoint" and not self._assignment.in_place
        if failure and alone and worker.device.id in self._ranks:  # Nothing can come of the other ranks.
            for device in self._workers.keys() & self._ranks.keys():
                self._workers.pop(device).drop()

    def release(self, worker: WorkerProcess) -> None:
        self._present.discard(worker)
        self._end_if_empty()

    def _leaves(self, device: str) -> bool:
        return self._ranks.get(device, -1) >= len(self.order.devices)

    def _start_standbys(self) -> None:
        for device in self.order.standbys:
            if device.node == self.node and device.id not in self._workers and device.id not in self._ranks:
                self.reopen()
                self._start(device)

    def _start(self, device: Device) -> None:
        self._workers[device.id] = worker = WorkerProcess(device, self, self._launcher)
        self._present.add(worker)

    def _report_end(self, device: Device, pid: int, status: int, failure: Failure | None) -> None:
        if self._leaves(device.id):
            del self._ranks[device.id]
        if self._ranks.get(device.id) == 0:
            self._close_listener()
        if failure:
            self.add(failure)
            if device.id in self._ranks:
                self._status = 1
        self.add(WorkerEnded(device.id, pid, status))

    def _close_listener(self) -> None:
        if self._listener:
            self._listener.close()
            self._listener = None

    def _end_if_empty(self) -> None:
        if not self._present and not self.ended.is_set():
            self.end(None if self._superseded else Exited(self._status))
