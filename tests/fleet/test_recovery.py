"""One job takes fault after fault. Its other workers stay alive, and it ends as an undisturbed run would."""

import itertools
import os
import signal
from contextlib import suppress
from pathlib import Path

import psutil

from tests.fleet.trapped import set_trap, trapped_settings
from tests.support.commands import alive, descendants, uniorch, wait_for
from tests.support.fleet import HEAD, running
from tests.support.jobs import read_metrics, read_status
from tests.support.reference import assert_same_curve
from tests.support.tasks import plain_curve
from uniorch.hhem.execution.training.roster import PROVEN_STEPS
from uniorch.sdk import UnavailableError

EVERYONE = ("a/0", "a/1", "b/0")
ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parents[2])}


class Watched:
    """A job, and the process of each of its devices."""

    def __init__(self, client, job):
        self.client, self.id, self.pids, self.seen = client, job.id, {}, []

    def status(self):
        status = self.client.status(self.id)
        assert not status.ended, status.error
        return status

    def trains_on(self, devices, steps=1):
        """Waits until it does. Those of the devices that were there before must have the same process."""

        def current():
            with suppress(UnavailableError):
                status = self.status()
                pids = {worker.device: worker.pid for worker in status.workers}
                after = status.interruptions[-1].step if status.interruptions else 0
                return (
                    status.state == "running" and pids.keys() >= set(devices) and status.step >= after + steps and pids
                )

        pids = wait_for(current)
        assert self.pids.items() <= pids.items()
        self.seen += [psutil.Process(pid) for device, pid in pids.items() if device not in self.pids]
        self.pids = pids

    def loses(self, *devices):
        """Waits until it trains without their present processes."""
        gone = {self.pids.pop(device) for device in devices}

        def without():
            with suppress(UnavailableError):
                status = self.status()
                return status.state == "running" and status.workers and not gone & {w.pid for w in status.workers}

        wait_for(without)
        self.trains_on(self.pids)


def test_a_job_outlives_every_kind_of_fault_and_loses_no_step(tmp_path):
    traps, output = tmp_path / "traps", tmp_path / "out"
    settings = trapped_settings(traps, recovery="peers", layout={"dp": 3}, eval_every=5, scheduling={"retries": 1})
    settings["factory_args"]["daemon_pids"] = str(daemons := tmp_path / "daemons")
    with running(tmp_path, *HEAD, env=ENVIRONMENT, options=("--stall-seconds", 6)) as fleet:
        fleet.join(a=2, b=1)
        client = fleet.client()
        job = Watched(client, client.submit(settings, output))

        phases = "forward", "gradient sum", "update", "weights' return", "save"
        for turn, (phase, device) in enumerate(itertools.product(phases, EVERYONE)):
            if turn % 2 == 0:  # Two die before their successors are back, which halves the waiting.
                job.trains_on(EVERYONE, PROVEN_STEPS + 2)
            set_trap(traps, job.pids[device], phase)
            job.loses(device)

        job.trains_on(EVERYONE, PROVEN_STEPS + 2)
        set_trap(traps, job.pids["a/1"], "handover")
        os.kill(job.pids["a/0"], signal.SIGKILL)
        job.loses("a/0", "a/1")
        assert "; then " in job.status().interruptions[-1].cause

        job.trains_on(EVERYONE, PROVEN_STEPS + 2)
        (frozen := psutil.Process(job.pids["a/0"])).suspend()
        job.loses("a/0")
        wait_for(lambda: not alive([frozen]))

        fleet.kill("b")
        job.loses("b/0")
        assert "node 'b' was lost" in job.status().failures[-1]
        assert job.status().devices == ("a/0", "a/1")
        fleet.join(b=1)

        # The head is away when a worker dies, and goes away again while the next attempt starts.
        job.trains_on(EVERYONE, PROVEN_STEPS + 2)
        fleet.kill("hhem")
        set_trap(traps, job.pids["b/0"], "handover", "wait")
        os.kill(job.pids["a/1"], signal.SIGKILL)
        fleet.start("hhem")
        wait_for((traps / "waiting").exists)
        fleet.kill("hhem")
        fleet.start("hhem")
        (traps / "waiting").unlink()
        job.loses("a/1")
        job.trains_on(EVERYONE)

        client.cancel(job.id)
        final = client.wait(job.id)
        why = uniorch("why", job.id, "--state", fleet.state.path).stdout
        assert not alive(job.seen) + descendants(fleet.processes["a"]) + descendants(fleet.processes["b"])
        assert not any(map(psutil.pid_exists, map(int, daemons.read_text().split())))
        assert not any(node.holders for node in client.nodes())
    assert (final.state, read_status(output)["state"], final.saved_step) == ("cancelled", "cancelled", final.step)
    assert all(each.in_place and each.repeated_steps == 0 for each in final.interruptions)
    assert "was ended by signal 9" in why
    assert "no step is lost" in why
    rows = read_metrics(output)
    assert [row["step"] for row in rows] == list(range(1, final.step + 1))
    assert [row["step"] for row in rows if "eval_loss" in row] == list(range(5, final.step + 1, 5))
    assert_same_curve(rows, plain_curve({**settings, "steps": final.step}), tolerance=2e-3)
