"""docker/compose.yaml on podman, from images that docker/Dockerfile builds."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.containers.podman import private_podman
from tests.support import tasks
from tests.support.commands import wait_for
from tests.support.jobs import read_metrics, read_status, write_json
from tests.support.project import ROOT
from tests.support.reference import assert_same_curve, train_plainly

HEAD, AGENTS = ("gateway", "hhem", "tccl"), ("fast", "slow")
HEAD_IMAGE, CPU_IMAGE = "localhost/uniorch-head", "localhost/uniorch-cpu"

CLIENT = """
import dataclasses, importlib.util, json, sys, time
from uniorch.sdk import Client, StepReport, UnavailableError
assert not importlib.util.find_spec("torch")

def ready(client):
    try:
        return [node.name for node in client.nodes() if node.state == "ready"]
    except UnavailableError:
        return []

with Client() as client:
    while len(ready(client)) < 2:
        time.sleep(0.2)
    job = client.submit(json.loads(sys.argv[1]), sys.argv[2])
    waiting = client.run(["true"], folder=None, scheduling={"devices": 2, "priority": -1})
    for event in client.watch(job.id):
        if isinstance(event, StepReport):
            print(event.step, flush=True)
    jobs = [dataclasses.asdict(client.status(each.id)) for each in (job, waiting)]
    print(json.dumps({"jobs": jobs, "ready": ready(client)}))
"""


def container(service):
    return f"fleet_{service}_1"


@pytest.fixture
def podman():
    with private_podman() as podman:
        podman.prepare()
        podman.build("head", HEAD_IMAGE)
        podman.build("cpu", CPU_IMAGE)
        yield podman


@pytest.fixture
def desk(podman):
    """Starts the fleet, and gives the user's folder, which none of its containers sees."""
    (desk := podman.folder / "desk").mkdir()
    desk.chmod(0o777)
    closed = write_json(podman.folder / "closed.json", {"networks": {"default": {"internal": True}}})
    files = ("--file", ROOT / "docker/compose.yaml", "--file", closed)
    podman("--project-name", "fleet", *files, "up", "--detach", "--no-build", program="podman-compose")
    assert podman("wait", container("setup")).strip() == "0"
    podman.pin_bridge("fleet_default")
    yield desk
    for service in (*HEAD, *AGENTS):  # pytest shows these if the test fails.
        print(service, podman("logs", container(service), with_errors=True), sep="\n")


def start_client(podman, desk, settings):
    """A member's own container, without torch."""
    token = podman("exec", container("gateway"), "uniorch", "token", "create", "ada").strip()
    variables = {"UNIORCH_ADDRESS": "gateway:7460", "UNIORCH_CA": "/join/ca.pem", "UNIORCH_TOKEN": token}
    podman(
        *("run", "--detach", "--name", "client", "--network", "fleet_default"),
        *("--volume", "fleet_join:/join:ro", "--volume", f"{desk}:{desk}"),
        *(f"--env={name}={value}" for name, value in variables.items()),
        *("--entrypoint", "python3", HEAD_IMAGE, "-c", CLIENT, json.dumps(settings), desk / "out"),
    )


@pytest.mark.timeout(1200)
def test_containers_that_share_no_file_outlive_a_restart_of_the_head_and_a_lost_node_and_export(podman, desk):
    disks = {name: Path(podman.inspect(f"fleet_{name}")["Mountpoint"]) for name in AGENTS}
    for name, disk in disks.items():
        assert {mount["Name"] for mount in podman.inspect(container(name))["Mounts"]} == {f"fleet_{name}", "fleet_join"}
        (disk / "gate").touch()
    shutil.copy(tasks.__file__, desk)
    settings = tasks.task_settings(gate="/var/lib/uniorch/gate")
    settings |= {"factory": f"{desk}/tasks.py:regression", "steps": 300, "checkpoint_every": 4}
    start_client(podman, desk, settings)

    def copies(name):
        return list(disks[name].glob(".cache/uniorch/files/*/workers/*/run"))

    def steps_seen():
        return int(["0", *podman("logs", "client").split()][-1])

    def wait_until(condition):
        deadline = time.monotonic() + 300
        while not (value := condition()):
            assert podman.inspect("client")["State"]["Running"], podman("logs", "client", with_errors=True)
            assert time.monotonic() < deadline, "the job stands still"
            time.sleep(0.5)
        return value

    def train_on(steps):
        goal = len(read_metrics(run)) + steps
        wait_until(lambda: len(read_metrics(run)) >= goal)

    [(first, run)] = wait_until(lambda: [(name, run) for name in AGENTS for run in copies(name) if read_metrics(run)])
    [survivor] = set(AGENTS) - {first}
    wait_until(lambda: steps_seen() >= 5)
    before = read_status(run)
    assert [worker["host"] for worker in before["workers"]] == [first, survivor]
    assert [podman.inspect(container(name))["HostConfig"]["NanoCpus"] / 1e9 for name in AGENTS] == [1.0, 0.5]

    podman("kill", *map(container, HEAD))
    train_on(2)
    podman("start", *map(container, HEAD))
    with ThreadPoolExecutor() as pool:
        assert all(pool.map(lambda name: wait_for(lambda: podman.is_healthy(container(name))), (*HEAD, *AGENTS)))
    taken = len(read_metrics(run))
    wait_until(lambda: steps_seen() > taken)  # The head has adopted the job.
    assert read_status(run) == before
    for name in (*HEAD, *AGENTS):
        assert set(podman("top", container(name), "huser").split()[1:]) == {"10001"}

    # A killed agent takes along the reports that it has not passed on yet, so the job is held until there are none.
    (disks[first] / "gate.shut").touch()
    wait_until(lambda: (disks[first] / "gate.reached").exists() and steps_seen() == len(read_metrics(run)))
    podman("kill", container(first))
    (disks[survivor] / "gate").unlink()
    assert podman("wait", "client", timeout=300).strip() == "0", podman("logs", "client", with_errors=True)
    *steps, seen = map(json.loads, podman("logs", "client").splitlines())
    job, waiting = seen["jobs"]
    assert (job["state"], job["attempt"], seen["ready"]) == ("succeeded", 2, [survivor]), job
    assert [(each["host"], each["pid"]) for each in job["workers"]] == [(survivor, before["workers"][1]["pid"])]
    assert steps == list(range(1, 301))
    assert waiting["state"] == "queued"
    metrics = read_metrics(desk / "out")
    assert [len(row["samples"]) for row in (metrics[0], metrics[-1])] == [2, 1]
    torch.manual_seed(0)
    task = tasks.regression()
    model, curve = train_plainly(settings, task.model, partial(tasks.mean_loss, task))
    assert_same_curve(metrics, curve)

    mounted = ("--network", "none", "--volume", f"{desk}:{desk}")
    podman("run", "--rm", *mounted, CPU_IMAGE, "export", desk / "out", "--to", desk / "model")
    torch.testing.assert_close(
        load_file(desk / "model/model.safetensors"), dict(model.state_dict()), rtol=1e-4, atol=1e-5
    )
    wait_for(lambda: not copies(survivor))
