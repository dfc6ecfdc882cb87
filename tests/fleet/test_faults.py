"""Real processes are killed and frozen. Each job ends as an undisturbed one would, or fails clearly."""

import random
import signal
import subprocess
import threading
import time
from collections import Counter
from contextlib import suppress

import psutil

from tests.fleet.gated import finish, gated
from tests.needs import need_root
from tests.support.commands import alive, descendants, started, wait_for
from tests.support.fleet import HEAD, running
from tests.support.jobs import cpu_cluster, read_metrics, read_status, write_json
from tests.support.reference import assert_same_curve
from tests.support.tasks import plain_curve
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.sdk import Client, StepReport, UnavailableError
from uniorch.train.checkpoint.dcp import SavedTensors

STALL = ("--stall-seconds", 8)


def training(client, job, *, attempt=0, devices=2):
    """Waits until a later attempt than ``attempt`` has taken steps beyond a checkpoint."""

    def reached():
        status = client.status(job.id)
        assert not status.ended, status.error
        running = status.state == "running" and status.attempt > attempt and len(status.workers) == devices
        return running and status.step > status.saved_step > 0 and status

    return wait_for(reached)


def test_train_resumes_by_itself_when_a_worker_is_killed(tmp_path, gate):
    settings, output = gated(gate), tmp_path / "out"
    job, cluster = write_json(tmp_path / "job.json", settings), cpu_cluster(tmp_path, {}, {})
    with started("train", job, "--cluster", cluster, "--output", output) as process:
        wait_for(lambda: len(read_metrics(output)) >= 3)
        family, states = descendants(process), set()
        psutil.Process(read_status(output)["workers"][1]["pid"]).kill()
        wait_for(lambda: states.add(read_status(output)["state"]) or read_status(output)["attempt"] == 2)
        gate.unlink()
        shown = process.communicate(timeout=120)[0]
    assert process.returncode == 0, shown
    assert "rank 1 was ended by signal 9" in shown
    assert "failed" not in states
    assert not alive(family)
    assert [row["attempt"] for row in read_metrics(output)][:: settings["steps"] - 1] == [1, 2]
    assert_same_curve(read_metrics(output), plain_curve(settings))


def test_a_job_outlives_a_frozen_worker_and_then_a_killed_agent(tmp_path, gate):
    with running(tmp_path, *HEAD, options=STALL) as fleet:
        fleet.join(a=1, b=1)
        client, settings = fleet.client(), gated(gate)
        settings["factory_args"]["daemon_pids"] = str(tmp_path / "pids")
        job = client.submit(settings, tmp_path / "out")
        status = training(client, job)
        (frozen := psutil.Process(status.workers[1].pid)).suspend()

        status = training(client, job, attempt=status.attempt)
        assert not alive([frozen])
        assert "rank 1 (b/0) sent no heartbeat" in status.failures[0]
        family = descendants(fleet.processes["b"])
        assert len(family) >= 4  # The keeper, torchrun, the worker and a daemon that ignores SIGTERM.
        fleet.kill("b")

        status = training(client, job, attempt=status.attempt, devices=1)
        assert "node 'b' was lost" in status.failures[1]
        assert {node.name: node.state for node in client.nodes()} == {"a": "ready", "b": "down"}
        finish(client, job, gate, settings)
        assert not alive(family) + descendants(fleet.processes["a"])


def test_a_job_trains_on_while_each_head_service_is_killed(tmp_path, gate):
    with running(tmp_path, *HEAD, options=STALL) as fleet:
        fleet.join(a=1, b=1)
        client, settings, seen = fleet.client(), gated(gate), []
        job = client.submit(settings, tmp_path / "out")
        watcher = threading.Thread(target=lambda: seen.extend(client.watch(job.id)), daemon=True)
        watcher.start()
        workers = training(client, job).workers
        for service, steps_meanwhile in (
            ("hhem", 3),
            ("tccl", 1),
            ("gateway", 22),
        ):  # The last outlasts the stall limit.
            fleet.kill(service)
            goal = len(read_metrics(tmp_path / "out")) + steps_meanwhile
            wait_for(lambda: len(read_metrics(tmp_path / "out")) >= goal)  # noqa: B023
            fleet.start(service)
        wait_for(lambda: answers(client))
        final = finish(client, job, gate, settings)
        watcher.join(60)
        assert (final.attempt, final.workers, final.failures) == (1, workers, ())
        assert [event.step for event in seen if isinstance(event, StepReport)] == list(range(1, 301))
        assert not descendants(fleet.processes["a"]) + descendants(fleet.processes["b"])


def answers(client):
    with suppress(UnavailableError):
        return client.nodes()


def test_a_full_disk_fails_the_job_clearly_and_spares_its_last_checkpoint(tmp_path, gate):
    need_root()
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], check=True)
    try:
        with running(tmp_path, "all") as fleet:
            client, output = fleet.client(), OutputFolder(disk / "out")
            settings = gated(gate, keep_checkpoints=0, scheduling={"devices": 1})
            settings["factory_args"]["width"] = 30_000
            gate.unlink()
            final = client.wait(client.submit(settings, output.path).id)
            assert (final.state, final.attempt) == ("failed", 1)
            assert "checkpoint could not be written" in final.error
            assert "No space left" in final.error
            assert final.saved_step == output.checkpoint_steps()[-1] > 0
            assert SavedTensors(output.checkpoint(final.saved_step)).tensor("weight/head.weight").shape == (1, 30_000)
            assert read_status(output.path)["state"] == "failed"
            assert not descendants(fleet.processes["all"])
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_retries_are_bounded_and_the_first_error_comes_first(tmp_path):
    with running(tmp_path, "all") as fleet:
        client = fleet.client()
        crash = f'[ "$UNIORCH_ATTEMPT" = 1 ] && kill -{signal.SIGSEGV.value} $$; kill -9 $$'
        final = client.wait(client.run(["sh", "-c", crash], folder=None, scheduling={"retries": 1}).id)
    assert (final.state, final.attempt, len(final.failures)) == ("failed", 2, 2)
    assert final.error.startswith("rank 0 was ended by signal 11")
    assert "the last: rank 0 was ended by signal 9" in final.error


def test_fifty_kills_of_hhem_during_submissions_lose_no_job_and_start_none_twice(tmp_path):
    starts, acknowledged, done = tmp_path / "starts", {}, threading.Event()
    command = ["sh", "-c", f'echo "$UNIORCH_JOB_ID" >> "{starts}"']
    with running(tmp_path, *HEAD) as fleet:
        fleet.join(a=1)
        client, draw = fleet.client(), random.Random(0)

        def keep_submitting(name):
            with Client(state=fleet.state.path) as own:
                for number in range(10**9):
                    while not done.is_set() and (key := f"{name}-{number}") not in acknowledged:
                        with suppress(UnavailableError):
                            acknowledged[key] = own.run(command, folder=None, request_id=key).id
                    if done.is_set():
                        return

        client.wait(client.run(command, folder=None).id)
        submitters = [threading.Thread(target=keep_submitting, args=[name], daemon=True) for name in "xy"]
        for submitter in submitters:
            submitter.start()
        for _ in range(50):
            count = len(acknowledged)
            wait_for(lambda: len(acknowledged) > count)  # noqa: B023
            time.sleep(draw.uniform(0, 0.05))
            fleet.kill("hhem")
            fleet.start("hhem")
        wait_for(lambda: len(starts.read_text().split()) >= 3)
        done.set()
        for submitter in submitters:
            submitter.join(60)
        wait_for(lambda: answers(client))
        jobs = client.jobs()
    assert acknowledged.items() <= {job.request_id: job.id for job in jobs}.items()
    assert len({job.request_id for job in jobs}) == len(jobs)
    assert not [job for job in jobs if job.state in ("failed", "cancelled")]
    assert set(Counter(starts.read_text().split()).values()) == {1}
