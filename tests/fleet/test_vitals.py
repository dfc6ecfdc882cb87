"""Faults of tasks, devices and agents, in real services that share this process so that a test can cause them."""

import asyncio
import fcntl
from contextlib import asynccontextmanager

import aiohttp
import pytest

from tests.fleet.gated import gated
from tests.gateway.rig import LOOPBACK
from tests.support.commands import uniorch
from tests.support.jobs import read_metrics, write_json
from tests.support.reference import assert_same_curve
from tests.support.tasks import plain_curve
from uniorch.cli.embedded import LocalFleet, all_services
from uniorch.core.errors import UniOrchError
from uniorch.hal.agent import Agent
from uniorch.hhem.rebalance.balancer import Balancer
from uniorch.hhem.scheduling import scheduler
from uniorch.hhem.scheduling.suspects import Suspects
from uniorch.hhem.service import HeadSettings
from uniorch.rpc.state import StateFolder
from uniorch.rpc.tokens import Tokens
from uniorch.sdk import AsyncClient


@asynccontextmanager
async def two_nodes(folder):
    nodes = [{"name": name, "devices": [{"chip": "cpu"}]} for name in "ab"]
    fleet = LocalFleet.load(write_json(folder / "cluster.json", {"nodes": nodes}), to_run=True)
    (state := StateFolder(folder / "state")).create()
    async with all_services(state, fleet, HeadSettings(shared=False), page=LOOPBACK):  # noqa: SIM117
        async with AsyncClient(state=state.path) as client:
            yield state, client


async def until(ask, seconds=60):
    async def poll():
        while not (answer := await ask()):
            await asyncio.sleep(0.05)
        return answer

    return await asyncio.wait_for(poll(), seconds)


async def command(state, *words, expect=0):
    result = await asyncio.to_thread(uniorch, *words, "--state", state.path, expect=expect)
    return result.stdout + result.stderr


async def page(state, path, token=None):
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {token or state.token()}"}) as http:
        return await (await http.get(state.address("page") + path)).text()


async def problems_by_device(client):
    return {device.id: device.problem for node in await client.nodes() for device in node.devices if device.problem}


def fail_once(monkeypatch, owner, name, error):
    """Returns the list of the calls that came afterwards."""
    real, calls = getattr(owner, name), []

    def call(*arguments, **options):
        calls.append(arguments)
        if len(calls) == 1:
            raise error
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, call)
    return calls


async def test_tasks_that_die_are_started_again_and_health_tells(tmp_path, gate, monkeypatch, caplog):
    fail_once(monkeypatch, Suspects, "review", KeyError("in the scheduler"))
    directives = fail_once(monkeypatch, Balancer, "directive", KeyError("in the balancer"))
    async with two_nodes(tmp_path) as (state, client):
        job = await client.submit(gated(gate, scheduling={"devices": 1}), tmp_path / "out")
        await until(lambda: asyncio.sleep(0, len(directives) > 2))
        await client.cancel(job.id, force=True)
        said = await command(state, "health", expect=1)
        assert "hhem: the scheduler failed" in said and f"hhem: the balancer of job {job.id} failed" in said
        assert "gateway is serving" in said and "in the balancer" in caplog.text
        assert "hhem is serving" in await command(state, "health", "hhem", "--alive")
        metrics = await page(state, "metrics")
        assert 'uniorch_problems{kind="task",service="hhem"} 2.0' in metrics and "uniorch_healthy 0.0" in metrics
        told = await page(state, "api/health", Tokens(state.path).create("ann", "vision", "viewer")[1])
        assert "a background task" in told and job.id not in told
        monkeypatch.setattr("uniorch.rpc.vitals.SHOWN_SECONDS", 0)
        assert "uniorch_healthy 1.0" in await page(state, "metrics")


async def test_health_tells_of_a_scheduler_that_has_stopped_deciding(tmp_path, monkeypatch):
    async def never(*_):
        await asyncio.Event().wait()

    monkeypatch.setattr(scheduler, "STALLED_SECONDS", 1.5)
    monkeypatch.setattr(scheduler.Scheduler, "_pass", never)
    async with two_nodes(tmp_path) as (_, client):
        await client.run(["true"], folder=None)
        (problem,) = await until(client.problems)
        assert (problem.kind, "has decided nothing" in problem.text) == ("scheduler", True)


async def test_a_stuck_device_is_set_aside_until_its_check_passes(tmp_path, monkeypatch):
    monkeypatch.setattr("uniorch.hal.agent.DEVICE_WAIT_SECONDS", 0.3)
    monkeypatch.setattr("uniorch.hhem.execution.supervisor.FAULT_CHECK_SECONDS", 0)
    monkeypatch.setattr("uniorch.hhem.scheduling.suspects.CHECK_AGAIN_SECONDS", 0)
    async with two_nodes(tmp_path) as (state, client):
        (state.path / "devices").mkdir()
        with (state.path / "devices/a-0").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            await client.drain("b")
            job = await client.run(["true"], folder=None, scheduling={"retries": 0})
            assert "a/0" in await until(lambda: problems_by_device(client))
            await client.undrain("b")
            final = await client.wait(job.id)
            assert (final.state, final.workers[0].device, final.failures) == ("succeeded", "b/0", ())
            assert "set aside, since a/0 is still held" in await page(state, "api/nodes")
            both = await client.run(["true"], folder=None, scheduling={"devices": 2})
            assert "a/0 is unusable: set aside" in await until(lambda: reason_of(client, both))
        assert (await client.wait(both.id)).state == "succeeded"


async def test_a_training_job_leaves_a_stuck_device_and_one_that_keeps_failing(tmp_path, gate, monkeypatch):
    monkeypatch.setattr("uniorch.hal.training.launcher.QUIET_WAIT_SECONDS", 0.1)
    monkeypatch.setattr("uniorch.hal.training.launcher.DEVICE_WAIT_SECONDS", 0.2)
    monkeypatch.setattr("uniorch.hhem.execution.training.roster.LAST_STRIKE", 4)
    settings = gated(gate, recovery="peers")
    settings["factory"] = settings["factory"].replace(":regression", ":crashing")
    settings["factory_args"]["device"] = "b/0"
    async with two_nodes(tmp_path) as (state, client):
        (state.path / "devices").mkdir()
        with (state.path / "devices/b-0").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            job = await client.submit({**settings, "steps": 10**6}, tmp_path / "out")
            assert "still held" in (await until(lambda: problems_by_device(client)))["b/0"]
            await until(lambda: asyncio.sleep(0, read_metrics(tmp_path / "out")))
        # On a busy machine, a worker that has crashed takes longer than that to let go of its device.
        monkeypatch.setattr("uniorch.hal.training.launcher.DEVICE_WAIT_SECONDS", 20)
        await client.release("b")
        assert "kept failing there" in (await until(lambda: problems_by_device(client)))["b/0"]
        await client.cancel(job.id)
        final = await client.wait(job.id)
    assert final.state == "cancelled"
    assert_same_curve(read_metrics(tmp_path / "out"), plain_curve({**settings, "steps": final.step}))


async def reason_of(client, job):
    return (await client.status(job.id)).reason


async def test_a_retry_goes_elsewhere_and_only_a_job_that_works_there_condemns_a_device(tmp_path):
    def crashing_unless(condition, retries):
        return client.run(["sh", "-c", f"{condition} || kill -SEGV $$"], folder=None, scheduling={"retries": retries})

    async with two_nodes(tmp_path) as (state, client):
        hopeless = await client.wait((await crashing_unless("false", 1)).id)
        assert (hopeless.state, await problems_by_device(client)) == ("failed", {})

        job = await client.wait((await crashing_unless('[ "$UNIORCH_ATTEMPT" = 2 ]', 3)).id)
        (bad,) = {"a/0", "b/0"} - {job.workers[0].device}
        assert (job.state, list(await problems_by_device(client))) == ("succeeded", [bad])
        assert "set aside, since a job that works on other devices failed there" in await command(state, "nodes")
        assert (await client.usage())[-1].fault_hours > 0
        assert f"{bad} is not set aside any more" in await command(state, "release", bad)
        assert not await problems_by_device(client)
        with pytest.raises(UniOrchError, match="no device 'a/7'"):
            await client.release("a/7")


async def test_a_node_that_could_not_be_measured_is_tried_again_by_itself(tmp_path, monkeypatch):
    async def are_ready():
        return [node.state for node in await client.nodes()] == ["ready", "ready"]

    fail_once(monkeypatch, Agent, "profile", UniOrchError("the driver hiccups"))
    async with two_nodes(tmp_path) as (_, client):
        await client.plan(gated(tmp_path / "gate"))
        assert [node.reason for node in await client.nodes()] == ["the driver hiccups", ""]
        await until(are_ready, 20)
        await client.cancel((await client.run(["true"], folder=None, scheduling={"devices": 2})).id, force=True)
