"""The head and the agents over real gRPC, with a vendor's driver in place of FRR."""

import asyncio
import subprocess
import sys
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from types import SimpleNamespace

import pytest

from tests.hhem.fabric.lab import ADDRESSES, DESCRIPTION, LEAVES
from uniorch.core.cluster import Device, Node
from uniorch.core.errors import InputError, NotFoundError, UnavailableError, UniOrchError
from uniorch.core.fabric import Attachment, FabricDriver, NodeReport, Session
from uniorch.core.fabric.file import FabricFile
from uniorch.core.hooks import hookimpl
from uniorch.core.host.plugin_loader import Plugins
from uniorch.hal.overlays import Overlays
from uniorch.hhem.fabric import controller, service
from uniorch.hhem.fabric.layout import Layout
from uniorch.rpc.channels import AgentAccess, Peers
from uniorch.rpc.convert import to_message
from uniorch.rpc.server import serving
from uniorch.rpc.state import StateFolder
from uniorch.rpc.tasks import in_background
from uniorch.v1 import fabric_pb2 as pb
from uniorch.v1 import fabric_pb2_grpc

ACME = {**DESCRIPTION, "driver": "acme", "driver_options": {"port": 7}}


class AcmeDriver(FabricDriver):
    name = "acme"
    plan, complaint, converged = None, "", True

    def program(self, plan, *, dry_run):
        if self.complaint:
            raise UniOrchError(self.complaint)
        changes = [] if plan == self.plan else ["programmed"]
        self.plan = self.plan if dry_run else plan
        return changes

    def clear(self, *, dry_run):
        return ["cleared"] if self.program(None, dry_run=dry_run) else []

    def inspect(self, *, routes):
        unreached = () if self.converged else self.plan.vteps
        return NodeReport(
            sessions=tuple(Session(each.name, each.address, "Established", 1, 2) for each in self.plan.neighbors),
            attachments=tuple(Attachment(each.team, each.address, "/ns", unreached) for each in self.plan.overlays),
        )

    def namespace(self, team):
        return f"/ns/{team}"

    @hookimpl
    def uniorch_fabric_drivers(self):
        return [self]


class Site:
    def __init__(self, state, stack):
        self.state, self.stack, self.peers = state, stack, Peers(state)
        self.agents, self.up, self.busy = {}, set(), set()

    def nodes(self):
        return [Node(name, (Device("cpu", 1),) * (name != "spine")) for name in self.up]

    def agent(self, name, stub):
        return self.peers.agent(name, AgentAccess(self.agents[name].address, self.state.token()), stub)

    async def join(self, name):
        driver, plugins = AcmeDriver(), Plugins()
        plugins.register(driver, "acme")
        overlays = Overlays(name, plugins)
        address = await self.stack.enter_async_context(serving("127.0.0.1:0", self.state, [], overlays.register))
        self.agents[name] = SimpleNamespace(driver=driver, overlays=overlays, address=address)
        self.up.add(name)

    @asynccontextmanager
    async def head(self):
        self.fabric = service.Fabric(self.state.path, self, lambda: self.busy)
        async with serving("127.0.0.1:0", self.state, [], self.fabric.register) as address:
            access = AgentAccess(address, self.state.token())
            self.api = self.peers.agent("head", access, fabric_pb2_grpc.FabricServiceStub)
            async with in_background(self.fabric.run()):
                yield

    async def apply(self, *, dry_run=False, force=False, **changes):
        request = {"spec": {**ACME, **changes}, "dry_run": dry_run, "force": force}
        return await self.api.ApplyFabric(to_message(request, pb.ApplyFabricRequest))

    async def problems(self):
        return {node.name: node.problem for node in (await self.api.GetFabric(pb.GetFabricRequest())).nodes}

    def programmed(self):
        return {name for name, agent in self.agents.items() if agent.driver.plan}


async def until(condition):
    async def poll():
        while not condition():
            await asyncio.sleep(0.01)

    await asyncio.wait_for(poll(), 30)


@pytest.fixture
async def site(tmp_path, monkeypatch):
    monkeypatch.setattr(controller, "RECONCILE_SECONDS", 0.05)
    state = StateFolder(tmp_path)
    state.create()
    async with AsyncExitStack() as stack:
        site = Site(state, stack)
        await stack.enter_async_context(aclosing(site.peers))
        for name in ADDRESSES:
            await site.join(name)
        yield site


async def test_a_dry_run_changes_nothing_and_a_second_apply_finds_nothing_to_do(site):
    async with site.head():
        planned = await site.apply(dry_run=True)
        assert [node.changes for node in planned.nodes] == [["programmed"]] * 3
        assert not site.programmed() and not (site.state.path / "fabric.json").exists()
        assert site.fabric.addresses("red", LEAVES) is None
        assert await site.apply() == planned
        assert not any(node.changes for node in (await site.apply()).nodes)
        assert not any((await site.problems()).values())
    assert site.agents["leaf1"].driver.plan.driver_options == {"port": 7}


async def test_a_team_runs_in_its_own_overlay_or_not_at_all(site):
    async with site.head():
        await site.apply()
        assert site.fabric.addresses("blue", LEAVES) == {"leaf1": "10.200.1.1", "leaf2": "10.200.1.2"}
        assert await site.fabric.prepare("green", ["spine"]) is None
        with pytest.raises(UniOrchError, match="does not reach spine"):
            site.fabric.addresses("blue", ["leaf1", "spine"])
        assert (await site.apply(leaves=ACME["leaves"][:1], dry_run=True)).outside == ["leaf2"]
    overlays = site.agents["leaf1"].overlays
    assert overlays.namespace("blue", "10.200.1.1") == "/ns/blue"
    assert overlays.namespace("green", ADDRESSES["leaf1"]) is None
    with pytest.raises(UniOrchError, match="no overlay of team 'red'"):
        overlays.namespace("red", "10.200.1.1")


async def test_late_and_restarted_nodes_are_programmed_also_by_a_restarted_head(site):
    site.up.remove("leaf2")
    async with site.head():
        assert "its agent is not up" in (await site.apply()).nodes[2].problem
        site.agents["leaf1"].driver.converged = False
        assert [name for name, problem in (await site.problems()).items() if problem] == ["leaf2"]
    async with site.head():
        site.up.add("leaf2")
        await site.join("leaf1")
        await until(lambda: site.programmed() == set(ADDRESSES))
        site.agents["spine"].driver.complaint = "the fan has stopped"
        await until(lambda: site.fabric._controller._problems["spine"])
        assert await site.problems() == {"spine": "the fan has stopped", "leaf1": "", "leaf2": ""}


async def test_a_job_waits_for_the_overlay_of_a_node_that_has_just_restarted(site, monkeypatch):
    monkeypatch.setattr(controller, "RECONCILE_SECONDS", 3600)
    async with site.head():
        await site.apply()
        await site.join("leaf2")
        assert await site.fabric.prepare("red", LEAVES) == site.fabric.addresses("red", LEAVES)
        assert "leaf2" in site.programmed()
        site.agents["leaf2"].driver.converged = False
        monkeypatch.setattr(controller, "CONVERGE_SECONDS", 0)
        assert await site.fabric.prepare("red", ["leaf2"])
        with pytest.raises(UnavailableError, match=r"not ready on node 'leaf2': no EVPN route from 10.0.0.11"):
            await site.fabric.prepare("red", LEAVES)


async def test_a_node_that_misses_the_teardown_is_cleared_when_it_returns(site):
    async with site.head():
        await site.apply()
        site.up.remove("leaf2")
        await site.api.DeleteFabric(pb.DeleteFabricRequest())
        assert site.programmed() == {"leaf2"} and site.fabric.addresses("red", LEAVES) is None
    async with site.head():
        site.up.add("leaf2")
        await until(lambda: not site.programmed())


async def test_running_jobs_are_cut_off_only_by_force(site):
    async with site.head():
        await site.apply()
        site.busy.add("red")
        await site.apply(teams=["red", "green"])
        for refused in (site.apply(teams=["green"]), site.api.DeleteFabric(pb.DeleteFabricRequest())):
            with pytest.raises(UniOrchError, match="running jobs of red"):
                await refused
        await site.apply(teams=["green"], force=True)
        assert site.fabric.addresses("red", LEAVES) is None


async def test_one_node_that_cannot_follow_stops_the_whole_change(site):
    async with site.head():
        with pytest.raises(UniOrchError, match=r"no fabric driver 'acmee'.*did you mean 'acme'"):
            await site.apply(driver="acmee")
        site.agents["leaf2"].driver.complaint = "no free port"
        with pytest.raises(UniOrchError, match=r"nothing was changed. node 'leaf2': no free port"):
            await site.apply()
        assert not site.programmed() and not await site.problems()
        with pytest.raises(NotFoundError, match="there is none"):
            await site.api.GetFabric(pb.GetFabricRequest(routes_of="leaf1"))


async def test_an_external_spine_is_a_neighbor_and_needs_no_agent(site):
    async with site.head():
        await site.apply(spines=[{"name": "core-switch", "address": "10.0.0.2", "external": True}])
        assert await site.problems() == {"leaf1": "", "leaf2": ""}
    assert [each.name for each in site.agents["leaf1"].driver.plan.neighbors] == ["core-switch"]


@pytest.mark.parametrize("text", ["x\n no router bgp", "x; reboot", "$(id)", "../x", "-x", "10.0.0.1 netns 1"])
async def test_text_that_is_no_name_or_address_never_reaches_a_driver(site, text):
    async with site.head():
        for changes in ({"teams": [text]}, {"leaves": [{"name": text, "address": "10.0.0.11"}]}, {"pool": text}):
            with pytest.raises(InputError):
                await site.apply(**changes)
    plan = Layout().changed_to(FabricFile(**ACME)).plan("leaf1")
    for part, field in (("neighbors", "name"), ("neighbors", "address"), ("overlays", "team"), ("overlays", "address")):
        request = to_message({"plan": plan}, pb.ProgramNodeRequest)
        setattr(getattr(request.plan, part)[0], field, text)
        with pytest.raises(InputError, match=rf"{part}\[0\].{field}"):
            await site.agent("leaf1", fabric_pb2_grpc.FabricAgentServiceStub).ProgramNode(request)
    assert not site.programmed()


def test_services_without_a_fabric_do_not_load_its_code():
    code = "import sys, uniorch.cli.main, uniorch.cli.embedded; sys.exit('uniorch.core.fabric' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
