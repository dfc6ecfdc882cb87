"""Real processes are killed and frozen. Each job ends as an undisturbed one would, or fails clearly."""

import asyncio
import random
import re
import shutil
import signal
import threading
import time
from collections import Counter
from contextlib import suppress

import psutil

from tests.fleet.gated import finish, gated
from tests.support.commands import alive, descendants, started, wait_for
from tests.support.fleet import HEAD, running
from tests.support.jobs import cpu_cluster, read_metrics, read_status, write_json
from tests.support.reference import assert_same_curve
from tests.support.tasks import plain_curve
from uniorch.cli.embedded import LocalFleet, embedded_client
from uniorch.sdk import Client, StepReport, UnavailableError

STALL = ("--stall-seconds", 8)


def training(client, job, *, attempt=0, devices=2):
    """Waits until a later attempt than ``attempt`` has taken steps beyond a checkpoint."""

    def reached():
        status = client.status(job.id)
        assert not status.ended, status.error
        running = status.state == "running" and status.attempt > attempt and len(status.workers) == devices
        return running and status.step > status.saved_step > 0 and status

    return wait_for(reached)


def test_train_goes_on_when_a_worker_is_killed_and_restarts_when_all_are(tmp_path, gate):
    settings, output = gated(gate, recovery="peers", checkpoint_every=3), tmp_path / "out"
    job, cluster = write_json(tmp_path / "job.json", settings), cpu_cluster(tmp_path, {}, {})

    def workers_of(attempt):
        wait_for(lambda: len(rows := read_metrics(output)) > 4 and rows[-1]["attempt"] >= attempt)
        return [psutil.Process(worker["pid"]) for worker in read_status(output)["workers"]]

    with started("train", job, "--cluster", cluster, "--output", output) as process:
        first, survivor = workers_of(1)
        family = descendants(process)
        first.kill()
        assert survivor in workers_of(2)
        for worker in workers_of(3):
            worker.suspend()
        for worker in workers_of(3):
            worker.kill()
        workers_of(4)
        gate.unlink()
        shown = process.communicate(timeout=120)[0]
    assert process.returncode == 0, shown
    assert re.search(r"(?s)rank 0 was ended by signal 9.* from its workers' memory .* no step is lost", shown), shown
    assert "went back to the checkpoint" in shown
    assert "goodput" in shown.splitlines()[-2]
    assert 0 < read_status(output)["goodput"] < 1
    assert not alive(family)
    assert_same_curve(read_metrics(output), plain_curve(settings))


def test_a_hung_job_is_cancelled_by_its_deadline_and_one_whose_output_is_deleted_fails(tmp_path, gate, monkeypatch):
    monkeypatch.setattr("uniorch.hhem.execution.run.STOP_SECONDS", 0.5)
    monkeypatch.setattr("uniorch.hhem.execution.run.STOP_STEPS", 0)
    (other_gate := tmp_path / "other").touch()
    fleet, alone = LocalFleet.load(cpu_cluster(tmp_path, {}, {}), to_run=True), {"devices": 1}

    async def disturb():
        async with embedded_client(fleet) as client:
            hung = await client.submit(gated(gate, scheduling=alone), tmp_path / "hung")
            homeless = await client.submit(gated(other_gate, scheduling=alone), tmp_path / "gone")
            await asyncio.to_thread(
                wait_for, lambda: read_metrics(tmp_path / "hung") and read_metrics(tmp_path / "gone")
            )
            shutil.rmtree(tmp_path / "gone", ignore_errors=True)
            gate.with_suffix(".shut").touch()
            await asyncio.to_thread(wait_for, gate.with_suffix(".reached").exists)
            await client.cancel(hung.id)
            return await asyncio.wait_for(client.wait(hung.id), 30), await client.wait(homeless.id)

    hung, homeless = asyncio.run(disturb())
    assert (hung.state, read_status(tmp_path / "hung")["state"]) == ("cancelled", "cancelled")
    assert not psutil.pid_exists(hung.workers[0].pid)
    assert (homeless.state, homeless.attempt) == ("failed", 1)
    assert str(tmp_path / "gone") in homeless.error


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
