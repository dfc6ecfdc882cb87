"""A real agent and TCCL service, called as the head calls them, with puppets for workers."""

import asyncio
import os
import socket
from collections import Counter
from contextlib import aclosing
from datetime import timedelta
from pathlib import Path

import psutil
import pytest

from tests.support.commands import alive
from uniorch.core.chip import chip_backends
from uniorch.core.cluster import NodeSpec
from uniorch.core.errors import StaleAttemptError
from uniorch.core.host.network import LOOPBACK, listen
from uniorch.core.host.plugin_loader import Plugins
from uniorch.core.job import Job
from uniorch.core.plan import Plan
from uniorch.core.status import Exited, LogLine, Worker
from uniorch.core.worker_protocol import Assignment, Failure, Paused, Saved, StandbyReady, Training, WorkerEnded
from uniorch.hal import registration
from uniorch.hal.inventory import DeviceLocks, provide
from uniorch.hal.servicer import serve_hal
from uniorch.hal.training import launcher, watch
from uniorch.rpc.channels import AgentAccess, Peers
from uniorch.rpc.convert import event_from_message, job_to_message, to_message
from uniorch.rpc.state import StateFolder
from uniorch.tccl.errors import TcclError
from uniorch.tccl.service.servicer import serve_tccl
from uniorch.tccl.topology import Rank
from uniorch.train.agent_link.store import AttemptStore
from uniorch.v1 import hal_pb2, tccl_pb2

JOB = Job.from_dict({"factory": "puppet:none", "global_batch_size": 8, "steps": 5, "hang_seconds": 3})


class Stream:
    """The events of one attempt."""

    def __init__(self, batches):
        self.events = []
        self.ended = asyncio.ensure_future(self._follow(batches))

    async def _follow(self, batches):
        async for batch in batches:
            self.events += map(event_from_message, batch.events)

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    async def first(self, count, kind):
        for _ in range(6000):
            if len(self.of(kind)) >= count:
                return self.of(kind)[:count]
            await asyncio.sleep(0.01)
        pytest.fail(f"no {count} of {kind.__name__} in {self.events}")

    async def processes(self, count):
        """By rank, once they all train."""
        await self.first(count, Training)
        pids = {worker.rank: worker.pid for worker in self.of(Worker)}
        return [psutil.Process(pids[rank]) for rank in range(count)]

    @property
    def log(self):
        return "\n".join(line.text for line in self.of(LogLine))


class Head:
    def __init__(self, peers, agent, devices, folder):
        self.peers, self.agent, self.devices, self.folder = peers, agent, devices, folder

    async def start(self, attempt, ranks, leavers=(), standbys=(), recovery="peers", **fields):
        """Devices are given by their index. Returns the attempt's events from the first on."""
        reference = {"job_id": "job", "attempt": attempt}
        members = [Rank(rank, "n", LOOPBACK) for rank in range(len(ranks) + len(leavers))]
        creation = to_message({**reference, "ranks": members}, tccl_pb2.CreateCommunicatorRequest)
        ranks, leavers, standbys = (tuple(self.devices[index] for index in each) for each in (ranks, leavers, standbys))
        fields |= {"plan": Plan((), ranks, recovery=recovery), "leavers": leavers, "standbys": standbys}
        fields |= {"output": str(self.folder), "rendezvous_address": LOOPBACK, "own_address": LOOPBACK}
        request = to_message({**reference, "in_place": attempt > 1, **fields}, hal_pb2.StartWorkersRequest)
        request.job.CopyFrom(job_to_message(JOB))
        request.communicator.CopyFrom(await self.peers.tccl().CreateCommunicator(creation))
        await self.agent.StartWorkers(request)
        return self.watch(attempt)

    def watch(self, attempt):
        return Stream(self.agent.WatchWorkers(hal_pb2.WatchWorkersRequest(job_id="job", attempt=attempt)))

    def order(self, attempt, **words):
        """Tells the puppets on the devices d0, d1, ... what to do."""
        for device, word in words.items():
            (self.folder / f"{device[1]}-{attempt}").write_text(word)

    async def stop(self, attempt):
        await self.agent.StopWorkers(hal_pb2.StopWorkersRequest(job_id="job", attempt=attempt))


@pytest.fixture
async def head(tmp_path, monkeypatch):
    """Of a node with three devices, the last of which is throttled by signals."""
    monkeypatch.setattr(launcher, "WORKER_MODULE", "puppet")
    monkeypatch.setattr(launcher, "QUIET_WAIT_SECONDS", 0.2)
    monkeypatch.setattr(watch, "SAMPLE_SECONDS", 0.25)
    monkeypatch.setattr(registration, "HEARTBEAT_SECONDS", 0.5)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    monkeypatch.setenv("UNIORCH_THROTTLE", "duty")
    (state := StateFolder(tmp_path / "state")).create()
    plugins, before = Plugins.installed(), set(psutil.Process().children(recursive=True))
    spec = NodeSpec(name="n", devices=[{"chip": "cpu", "count": 2}, {"chip": "cpu", "throttle": 0.2}])
    inventory = provide("n", spec, chip_backends(plugins), Counter())
    async with (
        serve_tccl(state, "127.0.0.1:0", stall_seconds=1),
        serve_hal(state, "127.0.0.1:0", inventory, plugins) as address,
        aclosing(Peers(state)) as peers,
    ):
        yield Head(peers, peers.agent("n", AgentAccess(address, state.token())), inventory.node.devices, tmp_path)
    assert not alive(set(psutil.Process().children(recursive=True)) - before)


async def test_workers_stay_while_others_die_leave_and_join(head):
    first = await head.start(1, [0, 1])
    zero, one = await first.processes(2)
    first = await head.start(1, [0, 1], standbys=[2])
    assert await first.first(1, StandbyReady) == [StandbyReady("n/2")]
    zero.kill()
    assert await first.first(1, WorkerEnded) == [WorkerEnded("n/0", zero.pid, -9)]
    [failure] = first.of(Failure)
    assert (failure.device, failure.transient, failure.secondary) == ("n/0", True, False)

    second = await head.start(2, [1, 0], standbys=[2], kept=["n/0", "n/1"])
    assert await second.processes(1) == [one]
    assert [(ended.device, ended.pid) for ended in second.of(WorkerEnded)] == [("n/0", 0)]
    assert second.of(StandbyReady) == [StandbyReady("n/2")]
    await first.ended
    assert (first.of(Saved), first.of(Exited), second.of(Saved)) == ([Saved(1)], [], [])
    await (adopted := head.watch(1)).ended
    assert adopted.events == first.events
    with pytest.raises(StaleAttemptError):
        await head.start(1, [0, 1])
    await head.agent.DirectWorkers(hal_pb2.DirectWorkersRequest(job_id="job", attempt=2, directive={"pause": True}))
    assert await second.first(1, Paused) == [Paused(2)]

    third = await head.start(3, [2, 0], leavers=[1])
    two, new = await third.processes(2)
    assert Worker(2, "n/1", "n", one.pid) in third.events
    assert not third.of(Paused)
    assert two.create_time() < new.create_time()
    assert await third.first(1, WorkerEnded) == [WorkerEnded("n/1", one.pid, 0)]

    head.order(4, d0="meet")  # Rank 0 never opens its store.
    fourth = await head.start(4, [2, 0])
    await fourth.processes(2)
    assert "rank 1 of 2" in third.log
    fifth = await head.start(5, [0, 2], replaced=["n/2"])
    stayed, replacement = await fifth.processes(2)
    assert (stayed, alive([one, two]), fourth.of(Failure) + fifth.of(Failure)) == (new, [], [])
    replacement.suspend()
    stayed.parent().suspend()
    await head.stop(6)
    assert not alive([stayed, replacement])


async def test_only_the_rank_that_hangs_or_is_frozen_is_blamed(head):
    head.order(1, d0="wait", d1="hang", d2="wait")
    first = await head.start(1, [0, 1, 2])
    [failure] = await first.first(1, Failure)
    zero, one, two = await first.processes(3)
    assert (failure.device, failure.transient, failure.secondary) == ("n/1", True, False)
    assert failure.message.startswith("rank 1 (n/1) hangs")
    assert "in hold_the_gil" in first.log
    assert "in wait_in_tccl" not in first.log

    head.order(2, d0="wait", d2="wait")
    second = await head.start(2, [0, 2])
    [failure] = await second.first(1, Failure)
    assert (failure.device, second.log.count("in wait_in_tccl")) == ("", 2)
    assert (alive([one]), len(first.of(Failure))) == ([], 1)

    third = await head.start(3, [0, 2])
    assert await third.processes(2) == [zero, two]
    zero.suspend()
    [failure] = await third.first(1, Failure)
    assert failure.message.startswith("rank 0 (n/0) is frozen")
    assert "cannot show its stack" in third.log
    await head.start(4, [2])
    await third.ended
    assert (alive([zero, two]), third.of(Failure)) == ([two], [failure])


async def test_a_released_head_waits_for_a_held_device_and_sees_a_death_end_the_attempt(head):
    with await DeviceLocks(head.peers.state.path / "devices").take(head.devices[1], 1):
        events = await head.start(1, [0, 1], recovery="checkpoint")
        await events.first(2, LogLine)
        assert "waiting for n/1" in events.log
    workers = await events.processes(2)
    workers[1].suspend()
    workers[1].parent().kill()
    await events.ended
    assert (events.events[-1], alive(workers)) == (Exited(1), [])
    assert [failure.device for failure in events.of(Failure)] == ["n/1"]

    head.order(2, d0="exit")
    await (events := await head.start(2, [0], recovery="checkpoint", in_place=False)).ended
    assert (events.events[-1], events.of(Failure)) == (Exited(0), [])
    events = await head.start(2, [0], standbys=[1])
    assert (await events.first(1, StandbyReady), events.of(Exited)) == ([StandbyReady("n/1")], [])


async def test_a_head_that_comes_late_still_learns_who_trains(head, monkeypatch):
    monkeypatch.setattr("uniorch.hal.attempt.MAX_KEPT_EVENTS", 1)
    [worker] = await (await head.start(1, [0])).processes(1)
    await head.stop(1)
    await (late := head.watch(1)).ended
    assert late.events == [Worker(0, "n/0", "n", worker.pid), Training(1), Exited(1)]


async def test_a_store_serves_on_the_agents_listener_and_no_call_outlasts_it():
    def store_on(listener, port):
        return AttemptStore(Assignment(JOB, Plan((), ()), "", store_address=LOOPBACK, store_port=port), listener)

    timeout, listener = timedelta(minutes=5), listen(LOOPBACK)
    port = listener.getsockname()[1]
    host, guest = store_on(listener.detach(), port), store_on(None, port)
    connecting = asyncio.ensure_future(asyncio.to_thread(guest.open, timeout))
    await asyncio.sleep(0.1)
    (await asyncio.to_thread(host.open, timeout)).set("key", "value")
    client = await connecting
    assert client.get("key") == b"value"
    waiting = asyncio.ensure_future(asyncio.to_thread(client.wait, ["never"]))
    await asyncio.sleep(0.1)
    guest.close()
    with pytest.raises(RuntimeError):
        await waiting
    host.close()
    with socket.socket() as unserved, pytest.raises(TcclError, match="cannot reach rank 0"):
        unserved.bind((LOOPBACK, 0))
        store_on(None, unserved.getsockname()[1]).open(timeout)
