"""docker/compose.yaml on podman, from images that docker/Dockerfile builds."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.containers.podman import private_podman
from tests.support import tasks
from tests.support.commands import wait_for
from tests.support.jobs import read_metrics, read_status, write_json
from tests.support.project import ROOT
from tests.support.reference import assert_same_curve

HEAD, AGENTS = ("gateway", "hhem", "tccl"), ("fast", "slow")
HEAD_IMAGE = "localhost/uniorch-head"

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
        podman.build("cpu", "localhost/uniorch-cpu")
        yield podman


@pytest.fixture
def work(podman):
    """Starts the fleet, and gives the folder that it shares with the host."""
    (work := podman.folder / "work").mkdir()
    work.chmod(0o777)
    podman.environment["UNIORCH_WORK"] = str(work)
    closed = write_json(podman.folder / "closed.json", {"networks": {"default": {"internal": True}}})
    files = ("--file", ROOT / "docker/compose.yaml", "--file", closed)
    podman("--project-name", "fleet", *files, "up", "--detach", "--no-build", program="podman-compose")
    assert podman("wait", container("setup")).strip() == "0"
    podman.pin_bridge("fleet_default")
    yield work
    for service in (*HEAD, *AGENTS):  # pytest shows these if the test fails.
        print(service, podman("logs", container(service), with_errors=True), sep="\n")


def start_client(podman, work, settings):
    """A member's own container, without torch."""
    token = podman("exec", container("gateway"), "uniorch", "token", "create", "ada").strip()
    variables = {"UNIORCH_ADDRESS": "gateway:7460", "UNIORCH_CA": "/join/ca.pem", "UNIORCH_TOKEN": token}
    podman(
        *("run", "--detach", "--name", "client", "--network", "fleet_default"),
        *("--volume", "fleet_join:/join:ro", "--volume", f"{work}:{work}:ro"),
        *(f"--env={name}={value}" for name, value in variables.items()),
        *("--entrypoint", "python3", HEAD_IMAGE, "-c", CLIENT, json.dumps(settings), work / "out"),
    )


@pytest.mark.timeout(1200)
def test_a_job_spans_unequal_containers_and_outlives_a_restart_of_the_head_and_a_killed_agent(podman, work):
    output, gate = work / "out", work / "gate"
    gate.touch()
    shutil.copy(tasks.__file__, work)
    settings = tasks.task_settings(gate=str(gate))
    settings |= {"factory": f"{work}/tasks.py:regression", "steps": 300, "checkpoint_every": 4}
    start_client(podman, work, settings)

    def train_on(steps):
        goal, deadline = len(read_metrics(output)) + steps, time.monotonic() + 300
        while len(read_metrics(output)) < goal:
            assert podman.inspect("client")["State"]["Running"], podman("logs", "client", with_errors=True)
            assert time.monotonic() < deadline, "the job stands still"
            time.sleep(1)
        return read_status(output)

    before = train_on(5)
    assert sorted(worker["host"] for worker in before["workers"]) == list(AGENTS)
    assert [podman.inspect(container(name))["HostConfig"]["NanoCpus"] / 1e9 for name in AGENTS] == [1.0, 0.5]

    podman("kill", *map(container, HEAD))
    train_on(2)
    podman("start", *map(container, HEAD))
    with ThreadPoolExecutor() as pool:
        assert all(pool.map(lambda name: wait_for(lambda: podman.is_healthy(container(name))), (*HEAD, *AGENTS)))
    taken = len(read_metrics(output))
    while int(podman("logs", "client").split()[-1]) <= taken:  # Until the head has adopted the job.
        train_on(1)
    assert read_status(output) == before
    for name in (*HEAD, *AGENTS):
        assert set(podman("top", container(name), "huser").split()[1:]) == {"10001"}

    # A killed agent takes along the reports that it has not passed on yet, so the job is held until there are none.
    gate.with_suffix(".shut").touch()
    assert wait_for(gate.with_suffix(".reached").exists)
    assert wait_for(lambda: int(podman("logs", "client").split()[-1]) == len(read_metrics(output)))
    podman("kill", container("fast"))
    gate.unlink()
    gate.with_suffix(".shut").unlink()
    assert podman("wait", "client", timeout=300).strip() == "0", podman("logs", "client", with_errors=True)
    *steps, seen = map(json.loads, podman("logs", "client").splitlines())
    job, waiting = seen["jobs"]
    assert (job["state"], job["attempt"], seen["ready"]) == ("succeeded", 2, ["slow"]), job
    assert [worker["host"] for worker in job["workers"]] == ["slow"]
    assert set(steps) == set(range(1, 301))
    assert waiting["state"] == "queued"
    metrics = read_metrics(output)
    assert [len(row["samples"]) for row in (metrics[0], metrics[-1])] == [2, 1]
    assert_same_curve(metrics, tasks.plain_curve(settings))
