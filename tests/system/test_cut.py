"""The workers of two machines lose sight of each other, while the head still reaches both."""

import json
import subprocess
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks.rigs import namespaces
from tests.fleet.trapped import trapped_settings
from tests.needs import need
from tests.support.commands import UNIORCH, alive, started, uniorch, wait_for
from tests.support.jobs import read_metrics, read_status, write_json
from tests.support.reference import assert_same_curve
from tests.support.tasks import plain_curve

SERVICE_PORTS = (7460, 7463)
ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parents[2]), "UNIORCH_TCCL_CUT_SECONDS": "2"}


def test_one_side_of_a_cut_goes_on_and_the_other_joins_again_when_the_link_is_back(tmp_path):
    need(namespaces.available(), "needs root and iproute2")
    settings, output = trapped_settings(tmp_path / "traps", recovery="peers", layout={"dp": 2}), tmp_path / "out"
    state, token = ["--state", tmp_path / "near"], tmp_path / "far.token"
    uniorch("token", "create", "far", "--role", "agent", "--to", token, *state)
    with namespaces.two_hosts() as (near, far), ExitStack() as stack:

        def serve(host, name, service, *options):
            cluster = write_json(tmp_path / f"{name}.json", {"nodes": [{"name": name, "devices": [{"chip": "cpu"}]}]})
            command = started("serve", service, "--cluster", cluster, *options, inside=host.command(), env=ENVIRONMENT)
            process = stack.enter_context(command)
            wait_for(lambda: "listens on tls://" in process.stdout.readline())

        def ask(*words):
            return subprocess.check_output(near.command(UNIORCH, *words, *state), text=True, timeout=120).strip()

        def workers_of(attempt):
            wait_for(lambda: (rows := read_metrics(output)) and rows[-1]["attempt"] >= attempt)
            return {psutil.Process(worker["pid"]) for worker in read_status(output)["workers"]}

        subprocess.run(near.command(UNIORCH, "certs", *state), check=True)
        serve(near, "near", "all", "--listen", "0.0.0.0:7460", *state)
        joining = ["--head", f"{near.address}:7460", "--token-file", token, "--ca", tmp_path / "near/tls/ca.pem"]
        serve(far, "far", "hal", "--listen", "0.0.0.0:7463", *joining, "--state", tmp_path / "far")
        wait_for(lambda: len(json.loads(ask("nodes", "--json"))["nodes"]) == 2)
        job = ask("submit", write_json(tmp_path / "job.json", settings), "--output", output)
        both = workers_of(1)

        for host, other in ((near, far), (far, near)):
            for port in SERVICE_PORTS:
                for end in ("sport", "dport"):
                    host.run(f"ip rule add to {other.address} ipproto tcp {end} {port} lookup main priority 10")
            host.run(f"ip rule add to {other.address} blackhole priority 20")
        (survivor,) = workers_of(2)
        wait_for(lambda: alive(both) == [survivor])
        for host in (near, far):
            host.run("ip rule delete priority 20")
        again = workers_of(3)
        assert len(again) == 2
        assert survivor in again

        ask("cancel", job)
        wait_for(lambda: not alive(again))
        why = json.loads(ask("why", job, "--json"))
    assert "is cut" in why["failures"][0]
    assert not any(each["repeated_steps"] for each in why["interruptions"])
    rows = read_metrics(output)
    assert_same_curve(rows, plain_curve({**settings, "steps": rows[-1]["step"]}), tolerance=2e-3)
