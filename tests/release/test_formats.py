"""What a release stored opens whole, what it printed still is, and no format changes under the same version."""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import pytest

from tests.release.record import FORMATS, LAST_STEP, ROUNDING, WORKPLACE
from tests.release.tour import keys_of
from tests.support.commands import uniorch, wait_for
from tests.support.fleet import running
from tests.support.jobs import read_metrics
from uniorch.core.formats.layer_times import LayerTimes
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.host.plugin_loader import Plugins
from uniorch.core.worker_protocol import load_plan
from uniorch.gateway import chain as gateway_chain
from uniorch.hhem.fabric import store as fabric_store
from uniorch.hhem.state.jobs import Jobs
from uniorch.hhem.state.schema import MIGRATIONS
from uniorch.hhem.state.store import JobStore
from uniorch.rpc.convert import event_from_message
from uniorch.rpc.tokens import Tokens
from uniorch.sdk import StepReport
from uniorch.v1.hhem_pb2 import JobStatus, SubmitJobRequest

RECORDED = json.loads(FORMATS.read_text())


def read(path):
    return json.loads(path.read_text())


def assert_holds(present, released, path=""):
    """``present`` has every value of the document ``released``, and perhaps more keys."""
    if isinstance(released, dict):
        for key in released.keys() - {"format_version"}:
            assert_holds(present[key], released[key], f"{path}.{key}")
    elif isinstance(released, list):
        for index, pair in enumerate(zip(present, released, strict=True)):
            assert_holds(*pair, f"{path}[{index}]")
    else:
        assert present == released, path


@pytest.mark.parametrize("name", RECORDED)
def test_a_format_does_not_change_without_a_new_version(tour, name):
    written = tour.written()[name]
    outline = RECORDED[name].get(str(written["version"]))
    assert outline, "record the new version with 'python -m tests.release.record --formats'"
    assert not sorted(set(outline) ^ set(written["outline"])), "raise the format's version, and keep reading the old"


def test_every_json_key_of_a_release_is_still_printed_with_its_type(release, tour):
    released = json.loads((release / "json_keys.json").read_text())
    assert not sorted(set(released) - tour.diagnose().json_facts().keys())


def test_the_docs_name_each_formats_version():
    page = (Path(__file__).parents[2] / "docs/compatibility.md").read_text().lower()
    documented = {name: int(version) for name, version in re.findall(r"^\| ([a-z ]+) \|.*\| (\d+) \|", page, re.M)}
    newest = {name: max(map(int, versions)) for name, versions in RECORDED.items()}
    assert documented == {**newest, "gateway config": gateway_chain.FORMAT_VERSION}


def test_a_saved_plan_opens_whole(stored):
    job, plan = load_plan(path := stored / "rows-run/plan.json")
    assert_holds({**asdict(plan), "job": job.model_dump(mode="json")}, read(path))
    assert plan.samples == (4,)


def test_layer_times_open_whole_and_a_plan_rests_on_them(stored):
    path = stored / "layer_times.json"
    assert_holds(LayerTimes.from_file(path).model_dump(mode="json"), read(path))
    (job := stored / "timed.json").write_text(json.dumps({**read(stored / "rows.json"), "layer_times": path.name}))
    plan = json.loads(uniorch("plan", job, "--json", "--cluster", stored / "cluster.json").stdout)
    assert plan["replicas"][0]["stages"][0]["source"] == "profiled"


def test_a_runs_status_is_read_and_corrected_without_loss(stored):
    output = OutputFolder(stored / "rows-run")
    released = read(output.status)
    output.mark(released["job_id"], "failed")
    assert_holds(output.read_status(), {**released, "state": "failed"})


def test_the_job_database_is_migrated_with_every_job_event_and_node(stored):
    printed = read(stored / "printed.json")
    with closing(JobStore(path := stored / "state/jobs.sqlite")) as store:
        for job in printed["queue"]["jobs"]:
            assert_holds(asdict(store.status(job["id"])), {key: job[key] for key in job.keys() - {"plan", "reason"}})
        assert_holds(asdict(store.status(printed["submit"]["id"])), printed["submit"])
        events = [asdict(event_from_message(event)) for _, event in store.log.events(printed["submit"]["id"], 0, 1000)]
        assert_holds(events, [_but_kind(event) for event in printed["logs"]["events"]])
        assert [(node.name, drained) for node, drained in store.nodes()] == [("local", "repairs")]
        (waiting,) = Jobs(store).entries.values()
        assert_holds(waiting.work.model_dump(mode="json"), printed["plan"]["job"])
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (len(MIGRATIONS),)


def _but_kind(event):
    return {key: value for key, value in event.items() if key != "kind"}


def test_a_head_takes_over_a_released_state_folder_and_runs_the_job_that_waited(stored):
    printed, log = read(stored / "printed.json"), (stored / "state/audit.jsonl").read_text()
    _move_requests(stored / "state/jobs.sqlite", stored)
    (stored / "state/fabric.json").unlink()  # Its nodes are not here.
    (stored / "state").chmod(0o700)
    shutil.copy(stored / "cluster.json", stored / "cluster-local.json")
    with running(stored, "all") as fleet:
        client = fleet.client()
        assert fleet.client(printed["token"]).jobs() == []  # Ann's team has none.
        (waiting,) = client.queue()
        wait_for(lambda: client.nodes()[0].state == "drained")
        client.undrain("local")
        assert client.wait(waiting.id).state == "succeeded"
        old = [event.loss for event in client.logs(printed["submit"]["id"]) if isinstance(event, StepReport)]
        (used,) = client.usage(until=printed["submit"]["ended_at"])
        assert client.prune(dry_run=True).jobs == 0
    assert len(old) == LAST_STEP
    ran_seconds = printed["submit"]["ended_at"] - printed["submit"]["submitted_at"]
    assert (used.chip, 3600 * (used.device_hours + used.waiting_hours)) == ("cpu", pytest.approx(ran_seconds, rel=0.5))
    assert [row["loss"] for row in read_metrics(stored / "out/waiting")] == pytest.approx(old, rel=ROUNDING)
    appended = (stored / "state/audit.jsonl").read_text()
    assert appended.startswith(log)
    before, after = ([json.loads(line) for line in text.splitlines()] for text in (log, appended[len(log) :]))
    drains = [next(line for line in lines if line["method"] == "DrainNode") for lines in (before, after)]
    assert keys_of({**drains[0], "request": {}}) <= keys_of(drains[1])


def _move_requests(path, folder):
    """Points the stored jobs at the copy of their files."""
    with closing(sqlite3.connect(path)) as database, database:
        number, *blobs = database.execute("SELECT number, request, status FROM jobs WHERE NOT ended").fetchone()
        request, status = SubmitJobRequest.FromString(blobs[0]), JobStatus.FromString(blobs[1])
        for message, field in ((request, "output"), (status, "output"), (request.job, "model"), (request.job, "data")):
            setattr(message, field, getattr(message, field).replace(str(WORKPLACE), str(folder)))
        blobs = request.SerializeToString(), status.SerializeToString()
        database.execute("UPDATE jobs SET request = ?, status = ? WHERE number = ?", (*blobs, number))


def test_tokens_open_whole_and_admit_their_holder(stored):
    tokens = Tokens(stored / "state")
    assert_holds({"tokens": list(map(asdict, tokens.records()))}, read(stored / "state/tokens.json"))
    caller = tokens.caller(read(stored / "printed.json")["token"])
    assert (caller.user, caller.team, caller.role) == ("ann", "vision", "member")


def test_each_team_keeps_its_network(stored):
    layout = fabric_store.load(path := stored / "state/fabric.json")
    released = read(stored / "printed.json")["fabric status"]["networks"]
    assert len(released) == 2
    assert_holds([asdict(layout.networks[each["team"]]) for each in released], released)
    fabric_store.save(again := stored / "again.json", layout)
    assert_holds(read(again), read(path))


def test_the_gateways_config_installs_the_same_filters(stored):
    chain = gateway_chain.Chain(Plugins.installed(), stored / "state")
    assert chain.names == ["rate_limit", "size_limit", "rate_limit", "audit", "admission"]
    limit, rules = (each.options for each in chain.steps("SubmitJob", "vision").check[-2:])
    assert (limit.per, limit.calls_per_second, limit.burst) == ("team", 2, 100)
    assert [rule.message for rule in rules.rules] == ["vision gets at most 8 H100"]
