"""A head and a second machine, as two network namespaces with a slow link between them."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

from benchmarks.rigs import namespaces
from tests.needs import need
from tests.support.commands import UNIORCH, started, uniorch, wait_for
from tests.support.jobs import job_settings, read_metrics, write_json
from tests.support.reference import assert_same_curve, train_plainly

CLIENT = """
import dataclasses, json, sys, time
from uniorch.sdk import Client
with Client() as client:
    while len(client.nodes()) < 2:
        time.sleep(0.1)
    print(json.dumps(dataclasses.asdict(client.wait(client.submit(sys.argv[1], sys.argv[2]).id))))
"""


def test_an_agent_and_a_user_on_another_host_come_in_over_tls_and_the_plan_uses_the_measured_link(tmp_path):
    need(namespaces.available(), "needs root and iproute2")
    settings = job_settings(tmp_path, layout={"dp": 2})
    job = write_json(tmp_path / "job.json", settings)
    clusters = {
        name: write_json(tmp_path / f"{name}.json", {"nodes": [{"name": name, "devices": [{"chip": "cpu"}]}]})
        for name in ("head", "far")
    }
    state, ca = ["--state", tmp_path / "near"], tmp_path / "near/tls/ca.pem"
    uniorch("token", "create", "far", "--role", "agent", "--to", tmp_path / "far.token", *state)
    with namespaces.two_hosts(megabits_per_second=40) as (near, far), ExitStack() as stack:

        def serve(host, service, *options):
            process = stack.enter_context(started("serve", service, *options, inside=host.command()))
            wait_for(lambda: "listens on tls://" in process.stdout.readline())

        subprocess.run(near.command(UNIORCH, "certs", *state), check=True)
        serve(near, "all", "--listen", "0.0.0.0:7460", "--cluster", clusters["head"], *state)
        joining = ["--head", f"{near.address}:7460", "--token-file", tmp_path / "far.token", "--ca", ca]
        serve(far, "hal", *joining, "--cluster", clusters["far"], "--state", tmp_path / "far")
        token = uniorch("token", "create", "ada", *state).stdout
        user = {**os.environ, "UNIORCH_ADDRESS": f"{near.address}:7460", "UNIORCH_TOKEN": token}
        distrustful = subprocess.run(far.command(UNIORCH, "queue"), env=user, capture_output=True, text=True)
        assert "certificate that is not trusted" in distrustful.stderr
        command = far.command(sys.executable, "-c", CLIENT, job, tmp_path / "out")
        status = json.loads(subprocess.check_output(command, env={**user, "UNIORCH_CA": str(ca)}, timeout=200))
    assert status["state"] == "succeeded", status["error"]
    assert sorted(worker["host"] for worker in status["workers"]) == ["far", "head"]
    model, expected = train_plainly(settings)
    assert_same_curve(read_metrics(tmp_path / "out"), expected)
    assert status["plan"]["network_source"] == "measured"
    # Half of the gradients cross the link and half of the weights come back, at 5 MB/s and no faster.
    assert status["plan"]["breakdown"]["gradient_seconds"] > 0.7 * 4 * model.num_parameters() / 5e6
