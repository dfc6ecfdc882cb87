"""The four services as separate processes."""

import asyncio
import socket
import stat
import subprocess
import sys
import threading

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from tests.support.commands import alive, uniorch, wait_for
from tests.support.fleet import running
from tests.support.jobs import job_settings, read_metrics, read_status
from tests.support.tasks import task_settings
from uniorch.hal.processes import ProcessTree
from uniorch.rpc.channels import CHANNEL_OPTIONS, bearer
from uniorch.sdk import (
    AsyncClient,
    AuthenticationError,
    Client,
    InputError,
    NotFoundError,
    StepReport,
    UnavailableError,
)
from uniorch.v1 import hal_pb2, hhem_pb2, tccl_pb2

SERVICES = {
    "gateway": hhem_pb2.DESCRIPTOR.services_by_name["HhemService"],
    "hhem": hhem_pb2.DESCRIPTOR.services_by_name["HhemService"],
    "tccl": tccl_pb2.DESCRIPTOR.services_by_name["TcclService"],
    "hal-local": hal_pb2.DESCRIPTOR.services_by_name["HalService"],
}
ENDLESS = {"steps": 10**8, "checkpoint_every": 0}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with running(tmp_path_factory.mktemp("fleet"), "hal", "gateway", "tccl", "hhem") as fleet:
        yield fleet


class WithToken(grpc.UnaryUnaryClientInterceptor, grpc.StreamStreamClientInterceptor):
    def __init__(self, token):
        self._token = token

    def intercept_unary_unary(self, continuation, details, request):
        return continuation(details._replace(metadata=bearer(self._token)), request)

    intercept_stream_stream = intercept_unary_unary


@pytest.mark.parametrize("name", SERVICES)
def test_health_and_reflection(fleet, name):
    with grpc.insecure_channel(fleet.state.address(name), CHANNEL_OPTIONS) as plain:
        channel = grpc.intercept_channel(plain, WithToken(fleet.state.token()))
        request = health_pb2.HealthCheckRequest(service=SERVICES[name].full_name)
        assert health_pb2_grpc.HealthStub(channel).Check(request).status == health_pb2.HealthCheckResponse.SERVING
        database = ProtoReflectionDescriptorDatabase(channel)
        assert SERVICES[name].full_name in database.get_services()
        assert database.FindFileContainingSymbol(SERVICES[name].full_name).name == SERVICES[name].file.name


def test_only_the_owner_reads_the_token(fleet, tmp_path):
    assert stat.S_IMODE((fleet.state.path / "token").stat().st_mode) == 0o600
    (tmp_path / "token").write_text("a" * 40)
    (tmp_path / "token").chmod(0o644)
    assert "chmod 600" in uniorch("serve", "tccl", "--state", tmp_path, expect=2).stderr


def test_p3_a_second_bind_fails_clearly(fleet, tmp_path):
    address = fleet.state.address("gateway")
    for listen in (address, address.replace("127.0.0.1", "localhost")):
        result = uniorch("serve", "gateway", "--listen", listen, "--state", tmp_path, expect=1)
        assert (
            result.stderr == f"error: cannot listen on {listen}: address already in use; choose another with --listen\n"
        )
    assert "already uses" in uniorch("serve", "hhem", "--state", fleet.state.path, expect=1).stderr


def test_p3_proxy_variables_do_not_divert_calls(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        for name in ("http_proxy", "https_proxy", "grpc_proxy"):
            monkeypatch.setenv(name, url)
        for name in ("no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        with running(tmp_path, "all") as fleet:
            assert [node.name for node in fleet.client().nodes()] == ["local"]
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_errors_pass_through_the_gateway(fleet, tmp_path, unused_tcp_port):
    client = fleet.client()
    with pytest.raises(NotFoundError, match="no job 'nothing'"):
        client.wait("nothing")
    with pytest.raises(InputError, match="needs 3 devices"):
        client.submit({**task_settings(), "layout": {"dp": 3}}, tmp_path / "out")
    with Client(fleet.state.address("gateway"), token="wrong") as stranger, pytest.raises(AuthenticationError):
        stranger.jobs()
    with Client(f"127.0.0.1:{unused_tcp_port}", token="any") as lost, pytest.raises(UnavailableError, match="running"):
        lost.jobs()


async def test_p2_the_async_client_runs_a_job_whose_workers_fork(fleet, tmp_path):
    fleet.client()
    async with AsyncClient(state=fleet.state.path) as client:
        settings = {**task_settings(loader_workers=2), "name": "forks"}
        first, again = await asyncio.gather(*(client.submit(settings, tmp_path / "out", request_id="r") for _ in "12"))
        assert first.id == again.id
        steps = [event async for event in client.watch(first.id) if isinstance(event, StepReport)]
        final = await client.wait(first.id)
        assert (final.state, final.step, final.saved_step, len(final.workers)) == ("succeeded", 5, 5, 2)
        assert [step.loss for step in steps] == [row["loss"] for row in read_metrics(tmp_path / "out")]
        assert [job.id for job in await client.jobs() if job.name == "forks"] == [first.id]
        assert (await client.plan(settings)).samples == (4, 4)


def test_a_job_of_epochs_runs_to_its_end_and_the_head_learns_its_steps(fleet, tmp_path):
    settings = job_settings(tmp_path, layers=1, epochs=1.5, layout={"dp": 1})  # Of 28 rows, in batches of 8.
    del settings["steps"]
    client = fleet.client()
    job = client.submit(settings, tmp_path / "out")
    reported = [event.step for event in client.watch(job.id) if isinstance(event, StepReport)]
    final = client.wait(job.id)
    assert (final.state, final.step, final.saved_step, final.steps) == ("succeeded", 6, 6, 6), final.error
    assert reported == [row["step"] for row in read_metrics(tmp_path / "out")] == [1, 2, 3, 4, 5, 6]


async def test_p2_fifty_launches_under_live_calls(fleet):
    client, done, calls = fleet.client(), threading.Event(), []

    def keep_calling():
        while not done.is_set():
            calls.append(len(client.nodes()))

    callers = [asyncio.ensure_future(asyncio.to_thread(keep_calling)) for _ in range(2)]
    try:
        for number in range(50):
            logs = []
            tree = ProcessTree({}, lambda _: None, logs.append)
            await tree.start(["echo", str(number)], {})
            assert (await tree.wait(), logs) == (0, [str(number)])
    finally:
        done.set()
        await asyncio.gather(*callers)
    assert set(calls) == {1}


def daemons(path):
    return [psutil.Process(int(pid)) for pid in path.read_text().split()]


def test_p1_a_cancelled_job_frees_its_devices_before_the_next_starts(fleet, tmp_path):
    client = fleet.client()
    both = {"scheduling": {"devices": 2, "preemptible": False}}
    first = client.submit({**task_settings(daemon_pids=str(tmp_path / "pids")), **ENDLESS, **both}, tmp_path / "first")
    second, third = (client.submit({**task_settings(), **both}, tmp_path / name) for name in ("second", "third"))
    wait_for(lambda: client.status(first.id).step)
    stubborn = daemons(tmp_path / "pids")
    assert client.cancel(third.id).state == "cancelled"
    assert (len(stubborn), client.status(second.id).state) == (2, "queued")
    client.cancel(first.id, force=True)
    wait_for(lambda: client.status(second.id).state != "queued")
    assert not alive(stubborn)
    assert client.status(first.id).state == read_status(tmp_path / "first")["state"] == "cancelled"
    assert client.wait(second.id).state == "succeeded"
    assert not (tmp_path / "third").exists()


@pytest.mark.parametrize(
    ("modules", "forbidden"),
    [
        (
            "uniorch.cli.main, uniorch.cli.train, uniorch.cli.fleet.serve, uniorch.cli.diagnose.doctor, uniorch.sdk",
            "torch",
        ),
        ("uniorch.train.worker, uniorch.train.session, uniorch.train.workloads.causal_lm, uniorch.tccl.torch", "grpc"),
    ],
)
def test_with_all_plugins_loaded_the_two_sides_keep_their_imports_apart(modules, forbidden):
    load = "uniorch.core.host.plugin_loader.Plugins.installed()"
    script = f"import sys, {modules}; {load}; print({forbidden!r} in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
