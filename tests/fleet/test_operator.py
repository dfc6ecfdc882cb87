"""What an operator needs of a head that runs for years: pruning, accounts, backups, and a full or damaged disk."""

import csv
import errno
import io
import json
import os
import shutil
import subprocess
import threading
import time
import urllib.request
from contextlib import ExitStack, suppress

import psutil
import pytest

from benchmarks.rigs.history import DAY_SECONDS, fill_history
from tests.fleet.gated import finish, gated
from tests.needs import need_root
from tests.support.commands import UNIORCH, alive, descendants, uniorch, wait_for
from tests.support.fleet import HEAD, Fleet, running
from tests.support.jobs import read_metrics
from uniorch.cli.fleet.usage_report import as_text
from uniorch.rpc.tokens import Tokens
from uniorch.sdk import LogLine, NotFoundError, PermissionDeniedError, UniOrchError

SLEEP = ["sleep", "600"]


def is_running(client, job):
    return lambda: client.status(job.id).state == "running"


def metrics_of(fleet):
    request = urllib.request.Request(
        fleet.state.address("page") + "metrics", headers={"Authorization": f"Bearer {fleet.state.token()}"}
    )
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read().decode()


def test_a_long_history_streams_and_is_pruned_only_when_asked(tmp_path):
    (tmp_path / "state").mkdir()
    fill_history(tmp_path / "state", 4000)
    size = (tmp_path / "state/jobs.sqlite").stat().st_size
    with running(tmp_path, "all", options=["--page", "127.0.0.1:0"]) as fleet:
        state, client = ("--state", fleet.state.path), fleet.client()
        with subprocess.Popen([UNIORCH, "queue", "--all", *state], stdout=subprocess.PIPE, text=True) as listing:
            assert listing.stdout.readline().startswith("id") and "old-0" in listing.stdout.readline()
            (pages,) = (
                line for line in metrics_of(fleet).splitlines() if 'calls_total{code="OK",method="ListJobs"' in line
            )
            assert float(pages.split()[-1]) < 6
            assert len(listing.stdout.readlines()) == 3999

        (stale := fleet.state.path / "files/inputs/vision" / ("0" * 64)).parent.mkdir(parents=True)
        stale.write_text("an upload")
        os.utime(stale, (time.time() - 7200,) * 2)
        assert "Removed 0 jobs, the logs of 0 more, and 0 uploads" in uniorch("prune", *state).stdout
        asked = ("prune", "--jobs", "50d", "--logs", "25d", "--uploads", "1h", "--json", *state)
        planned = json.loads(uniorch(*asked, "--dry-run").stdout)
        assert (planned["jobs"], planned["logs"], planned["uploads"]) == (2001, 1000, 1)
        assert len(client.jobs()) == 4000 and stale.exists()
        with pytest.raises(PermissionDeniedError):
            fleet.client(fleet.token("ann")).prune(jobs_seconds=0)
        assert json.loads(uniorch(*asked).stdout) == {**planned, "dry_run": False}

        jobs = json.loads(uniorch("queue", "--all", "--json", *state).stdout)["jobs"]
        assert [job["name"] for job in jobs] == [f"old-{n}" for n in range(2001, 4000)] and not stale.exists()
        notice, final = client.logs(jobs[0]["id"])
        assert "has been pruned" in notice.text and final == client.wait(final.id)
        assert len(list(client.logs(jobs[-1]["id"]))) == 23
        with pytest.raises(NotFoundError):
            client.status("0" * 12)
    assert (tmp_path / "state/jobs.sqlite").stat().st_size < size / 2
    with running(tmp_path, "all", options=["--keep-jobs", "10d"]) as fleet:
        client = fleet.client()
        wait_for(lambda: len(client.jobs()) < 400)
        assert client.jobs()[0].ended_at == pytest.approx(time.time() - 10 * DAY_SECONDS, abs=DAY_SECONDS / 10)


def test_accounts_add_up_by_team_and_period_and_outlast_the_jobs(tmp_path):
    with running(tmp_path, "all") as fleet:
        owner, state = fleet.client(), ("--state", fleet.state.path)
        ann, bob = fleet.client(fleet.token("007", "vision")), fleet.client(fleet.token("bob", "speech"))
        first = ann.run(SLEEP, folder=None, scheduling={"devices": 2})
        wait_for(is_running(ann, first))
        second, midway = bob.run(SLEEP, folder=None), time.time()
        assert [(each.team, each.chip) for each in bob.usage()] == [("speech", "")]
        time.sleep(1)
        ann.cancel(first.id, force=True)
        first = ann.wait(first.id)
        wait_for(lambda: bob.status(second.id).devices)
        bob.cancel(second.id, force=True)
        second = bob.wait(second.id)
        assert owner.prune(jobs_seconds=0).jobs == 2

        speech, vision = owner.usage()
        life = first.ended_at - first.submitted_at
        assert 3600 * (vision.device_hours / 2 + vision.waiting_hours) == pytest.approx(life, abs=0.1)
        life = second.ended_at - second.submitted_at
        assert 3600 * (speech.device_hours + speech.waiting_hours) == pytest.approx(life, abs=0.1)
        assert 3600 * speech.waiting_hours >= first.ended_at - second.submitted_at
        assert 3600 * ann.usage(since=midway)[0].device_hours == pytest.approx(2 * (first.ended_at - midway), abs=0.01)

        rows = list(csv.DictReader(io.StringIO(uniorch("usage", "--csv", "--since", "1h", *state).stdout)))
        assert [(row["user"], row["chip"]) for row in rows] == [("bob", "cpu"), ("'007", "cpu")]
        (total,) = json.loads(uniorch("usage", "--by", "CHIP", "--json", *state).stdout)["usage"]
        assert total["device_hours"] == pytest.approx(speech.device_hours + vision.device_hours)
        assert "No job" in uniorch("usage", "--until", "2020-01-01", *state).stdout
        assert "--since" in uniorch("usage", "--since", "last week", *state, expect=2).stderr


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "1e5", "TRUE"])
def test_a_name_stays_text_in_a_spreadsheet(name):
    assert as_text(name) == f"'{name}"


def test_a_backup_among_submissions_restores_every_job_that_was_acknowledged(tmp_path):
    (work := tmp_path / "work").mkdir()
    (work / "note").write_text("uploaded before the backup")
    acknowledged, done = [], threading.Event()
    with running(tmp_path, "all") as fleet:
        client, token = fleet.client(), fleet.token("ann")
        client.drain("local")
        first = client.run(["cat", "note"], folder=work)

        def keep_submitting():
            while not done.is_set():
                acknowledged.append(client.run(["true"], folder=None, scheduling={"priority": -1}).id)

        (submitter := threading.Thread(target=keep_submitting, daemon=True)).start()
        before = wait_for(lambda: len(acknowledged) > 20 and list(acknowledged))
        uniorch("backup", backup := tmp_path / "backup", "--state", fleet.state.path)
        done.set()
        submitter.join()
        assert "already exists" in uniorch("backup", backup, "--state", fleet.state.path, expect=2).stderr
        assert "stop it" in uniorch("restore", backup, "--state", fleet.state.path, expect=1).stderr
    assert backup.stat().st_mode & 0o077 == 0
    shutil.rmtree(fleet.state.path)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    uniorch("restore", backup, "--state", elsewhere / "state")
    with running(elsewhere, "all") as fleet:
        assert [job.id for job in fleet.client(token).jobs()][: len(before) + 1] == [first.id, *before]
        wait_for(lambda: fleet.client().nodes()[0].state == "drained")
        fleet.client().undrain("local")
        assert LogLine("local", "uploaded before the backup") in list(fleet.client(token).watch(first.id))


def test_a_restored_head_goes_on_with_a_job_that_has_made_attempts_since(tmp_path, gate):
    settings, output = gated(gate, recovery="checkpoint", scheduling={"devices": 1}), tmp_path / "out"
    with running(tmp_path, "all") as fleet:
        (client := fleet.client()).drain("local")
        job = client.submit(settings, output)
        uniorch("backup", tmp_path / "backup", "--no-files", "--state", fleet.state.path)
        client.undrain("local")
        wait_for(lambda: client.status(job.id).saved_step)
        client.cancel(job.id)
        client.wait(job.id)
    uniorch("restore", tmp_path / "backup", "--state", fleet.state.path)
    with running(tmp_path, "all") as fleet:
        (client := fleet.client()).undrain("local")
        assert finish(client, job, gate, settings).attempt == 1001
    assert [row["attempt"] for row in read_metrics(output)[:2]] == [1, 1]


def test_a_damaged_database_shows_in_health_and_names_the_backup_to_go_back_to(tmp_path):
    (state := tmp_path / "state").mkdir()
    fill_history(state, 300)
    with running(tmp_path, "gateway", "hhem", options=["--page", "127.0.0.1:0"]) as fleet:
        fleet.token("mallory")
        wait_for((state / "backup/backup.json").exists)
        assert "hhem is serving" in uniorch("health", "--state", state).stdout
        Tokens(state).revoke("mallory")
        with (state / "jobs.sqlite").open("r+b") as file:
            file.seek(40 * 4096)
            file.write(b"\xff" * 8 * 4096)
        wait_for(lambda: 'uniorch_problems{kind="database",service="hhem"} 1.0' in metrics_of(fleet), 30)
        remedy = f"uniorch restore {state}/backup --state {state}"
        assert remedy in uniorch("health", "--state", state, expect=1).stderr
    assert remedy in uniorch("serve", "hhem", "--listen", "127.0.0.1:0", "--state", state, expect=2).stderr
    assert "replaced-" in uniorch(*remedy.split()[1:]).stdout
    with running(tmp_path, "all") as fleet:
        assert len(fleet.client().jobs()) == 300 and not Tokens(state).records()


def fill(path):
    with suppress(FileExistsError), path.open("xb", buffering=0) as file, pytest.raises(OSError, check=is_full):
        while True:
            file.write(bytes(4096))


def is_full(error):
    return error.errno == errno.ENOSPC


def test_with_the_state_disk_full_jobs_are_still_cancelled_and_nodes_drained(tmp_path):
    need_root()
    (state := tmp_path / "state").mkdir()
    with ExitStack() as stack:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m,mode=700", "tmpfs", state], check=True)
        stack.callback(subprocess.run, ["umount", "--lazy", state], check=True)
        fleet = Fleet(tmp_path, stack)
        fleet.start(*HEAD)
        fleet.join(a=1)
        client = fleet.client()
        talking = client.run(["sh", "-c", "while :; do date; sleep 0.01; done"], folder=None)
        wait_for(is_running(client, talking))
        waiting = [client.run(SLEEP, folder=None) for _ in range(2)]
        fill(state / "first")
        assert "nearly full" in uniorch("health", "hhem", "--state", state, expect=1).stderr
        with pytest.raises(UniOrchError, match="free some space"):
            while True:
                waiting.append(client.run(SLEEP, folder=None))
        assert client.cancel(waiting[0].id).state == "cancelled"
        fill(state / "second")  # Something else takes the reserve, too.
        assert client.drain("a", reason="the disk").state == "draining"
        for job in (talking, *waiting):
            client.cancel(job.id, force=True)
        assert client.wait(talking.id).state == "cancelled"
        assert (client.queue(), client.nodes()[0].state) == ([], "drained")
        assert not descendants(fleet.processes["a"])

        for name in ("first", "second"):
            (state / name).unlink()
        wait_for(lambda: not client.problems() and (state / "jobs.reserve").exists())
        fleet.restart("hhem")
        assert {job.state for job in client.jobs()} == {"cancelled"}
        assert (client.nodes()[0].state, client.nodes()[0].reason) == ("drained", "the disk")


def test_a_starting_agent_ends_what_the_one_before_left_behind(tmp_path):
    starts = tmp_path / "starts"
    script = f'setsid sleep 600 & echo $$ $! >> "{starts}"; exec env -i sleep 600'
    with running(tmp_path, *HEAD) as fleet:
        fleet.join(a=1)
        client = fleet.client()
        job = client.run(["sh", "-c", script], folder=None)

        def processes_of(attempt):
            lines = wait_for(lambda: starts.exists() and starts.read_text().split("\n")[attempt - 1 : -1])
            return [psutil.Process(int(pid)) for pid in lines[0].split()]

        first, (keeper,) = processes_of(1), psutil.Process(fleet.processes["a"].pid).children()
        keeper.suspend()
        fleet.kill("a")
        keeper.kill()
        fleet.join(a=1)
        assert not alive(first)
        second = processes_of(2)
        client.cancel(job.id, force=True)
        assert client.wait(job.id).state == "cancelled"
        assert not alive(second)
