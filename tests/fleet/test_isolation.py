"""One job can harm only itself: its files, its sizes and its output, while another team's job comes and goes."""

import fcntl
import os
import signal
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc
import psutil
import pytest

from benchmarks.fleets import llama
from tests.fleet.gated import gated
from tests.needs import need_root
from tests.support.commands import alive, descendants, uniorch, wait_for
from tests.support.fleet import HEAD, running
from tests.support.jobs import read_metrics, write_json
from uniorch.rpc.channels import bearer, open_channel
from uniorch.rpc.convert import job_to_message
from uniorch.sdk import Client, InputError, Job, LogLine, PermissionDeniedError
from uniorch.v1 import hhem_pb2, hhem_pb2_grpc

FILE_SECONDS = 4
SECRET = "the-password-is-swordfish"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    options = ["--file-timeout", f"{FILE_SECONDS}s", "--log-limit", "1MiB"]
    with running(tmp_path_factory.mktemp("fleet"), *HEAD, options=options) as started:
        started.join(a=2)
        started.tokens = {team: started.token(f"of-{team}", team) for team in ("red", "blue", "guests")}
        yield started


@pytest.fixture
def red(fleet):
    yield fleet.client(fleet.tokens["red"])
    owner = fleet.client()
    for job in owner.queue():
        owner.cancel(job.id, force=True)
    wait_for(lambda: not owner.queue())
    (fleet.state.path / "teams.yaml").unlink(missing_ok=True)


@pytest.fixture
def blue(fleet):
    return fleet.client(fleet.tokens["blue"])


def comes_and_goes(client):
    """Returns all that the team was told meanwhile."""
    job = client.run(["true"], folder=None)
    told = str(list(client.watch(job.id)))
    assert client.status(job.id).state == "succeeded"
    return told


def language_job(folder, name="model", **config):
    (folder / name).mkdir()
    write_json(folder / name / "config.json", {**llama(2, 128, 256), **config})
    (folder / "rows.jsonl").write_text('{"input_ids": [1, 2, 3]}\n')
    return {"model": str(folder / name), "data": str(folder / "rows.jsonl"), "global_batch_size": 1}


@contextmanager
def never_answering(path):
    """While this process holds a lease on a file, whoever opens it waits, as for a file server that has gone."""
    before = signal.signal(signal.SIGIO, signal.SIG_IGN)
    with path.open("r+") as file:
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        yield
    signal.signal(signal.SIGIO, before)


def waiting_readers(fleet):
    """The head's processes that sleep in a call of openat, whose number is 257 on x86 and 56 on ARM."""
    found = []
    for process in alive(descendants(fleet.processes["hhem"])):
        with suppress(OSError):
            if Path(f"/proc/{process.pid}/syscall").read_text().split()[0] in ("257", "56"):
                found.append(process)
    return found


@contextmanager
def raw_calls(fleet, team):
    """As a caller that makes no offer of its files."""
    with open_channel(grpc, fleet.address) as channel:
        stub, metadata = hhem_pb2_grpc.HhemServiceStub(channel), bearer(fleet.tokens[team])
        yield lambda job: stub.PlanJob.future(hhem_pb2.PlanJobRequest(job=job_to_message(job)), metadata=metadata)


def test_waiting_jobs_whose_files_break_or_never_answer_hold_up_only_themselves(fleet, red, blue, tmp_path):
    owner = fleet.client()
    owner.drain("a")
    broken, hung = (red.submit(language_job(tmp_path, name), tmp_path / f"{name}-out") for name in ("broken", "hung"))
    (tmp_path / "broken").rename(tmp_path / "moved")
    (tmp_path / "broken").symlink_to(tmp_path / "broken")
    with never_answering(tmp_path / "hung/config.json"):
        fleet.restart("hhem")
        owner.undrain("a")
        assert str(tmp_path) not in comes_and_goes(blue)
        assert str(tmp_path / "broken") in red.status(broken.id).reason
        wait_for(lambda: f"took over {FILE_SECONDS} s" in red.status(hung.id).reason)
        wait_for(lambda: not waiting_readers(fleet))
    assert red.cancel(hung.id).state == "cancelled"
    assert not owner.problems()


def test_a_job_whose_model_has_gone_by_its_turn_fails_alone(fleet, red, blue, tmp_path):
    (owner := fleet.client()).drain("a")
    job = red.submit(language_job(tmp_path), tmp_path / "out")
    (tmp_path / "model/config.json").write_text("[" * 100_000)
    owner.undrain("a")
    assert str(tmp_path) not in comes_and_goes(blue)
    final = red.wait(job.id)
    assert (final.state, final.bad_input) == ("failed", True)
    assert "config.json: is nested too deeply" in final.error


def test_a_deeply_nested_status_holds_no_device(red, blue, tmp_path, gate):
    job = red.submit(gated(gate, scheduling={"devices": 1}), output := tmp_path / "out")
    wait_for(lambda: read_metrics(output))
    psutil.Process(red.status(job.id).workers[0].pid).suspend()
    (output / "status.json").write_text('{"a":' * 100_000)
    red.cancel(job.id, force=True)
    comes_and_goes(blue)
    assert red.wait(job.id).state == "cancelled"
    assert not red.nodes()[0].holders


def test_work_for_a_caller_stops_when_it_leaves(fleet, red, blue, tmp_path):
    job = Job.from_dict(language_job(tmp_path))
    with never_answering(tmp_path / "model/config.json"), raw_calls(fleet, "red") as plan:
        calls = [plan(job.model_copy(update={"sequence_length": length})) for length in range(8, 40)]
        readers = wait_for(lambda: len(found := waiting_readers(fleet)) == 8 and found)
        began_at = time.monotonic()
        for call in calls:
            call.cancel()
        wait_for(lambda: not alive(readers))
        assert time.monotonic() - began_at < FILE_SECONDS / 2
        calls = [plan(job)]
        comes_and_goes(blue)
        assert "which is the head's limit" in calls[0].exception().details()


@pytest.mark.parametrize(
    "key", ["num_attention_heads", "num_hidden_layers", "hidden_size", "num_local_experts", "vocab_size"]
)
def test_a_size_beyond_its_limit_is_refused(red, tmp_path, key):
    job = language_job(tmp_path, **{key: 2**30})
    for call in (red.plan, lambda job: red.submit(job, tmp_path / "out")):
        with pytest.raises(InputError, match=f"{key} is 1073741824, which exceeds the limit of"):
            call(job)


def test_an_output_is_closed_to_other_teams_while_its_job_waits(fleet, red, blue, tmp_path):
    (owner := fleet.client()).drain("a")
    job = language_job(tmp_path)
    red.submit(job, tmp_path / "runs/red")
    red.submit(job, tmp_path)  # It holds other files, so this gives red no claim on them.
    (tmp_path / "link").symlink_to(tmp_path / "runs/red")
    for output in ("runs/red/inside", "link/inside", "runs"):
        with pytest.raises(PermissionDeniedError, match=r"output: .* of another team"):
            blue.submit(job, tmp_path / output)
    with pytest.raises(PermissionDeniedError, match="another team"):
        blue.run(["true"], folder=None, output=tmp_path / "runs/red/inside")
    blue.cancel(blue.submit(job, tmp_path / "runs/blue").id)
    for each in red.queue():
        red.cancel(each.id)
    owner.undrain("a")
    comes_and_goes(blue)


def test_nothing_is_quoted_from_a_file_that_the_caller_has_not_shown_it_can_read(fleet, red, tmp_path):
    (secret := tmp_path / "secret.yaml").write_text(f"format_version: {SECRET}\n")
    os.mkfifo(pipe := tmp_path / "pipe")
    job = Job.from_dict(language_job(tmp_path))
    hidden = Job.from_dict(language_job(tmp_path, "hidden", hidden_size=SECRET))
    with raw_calls(fleet, "red") as plan:
        for each in (job.model_copy(update={"layer_times": str(secret)}), hidden):
            refusal = plan(each).exception()
            assert (refusal.code().name, SECRET in refusal.details()) == ("INVALID_ARGUMENT", False)
        assert "is a pipe" in plan(job.model_copy(update={"layer_times": str(pipe)})).exception().details()
    with pytest.raises(InputError, match=SECRET):
        red.plan(job.model_copy(update={"layer_times": str(secret)}))


def test_the_head_reads_with_the_rights_of_the_teams_user(fleet, red, tmp_path):
    need_root()
    (fleet.state.path / "teams.yaml").write_text("teams: [{name: guests, unix_user: nobody}]")
    job = Job.from_dict(language_job(tmp_path))
    (tmp_path / "model").chmod(0o700)
    with raw_calls(fleet, "guests") as plan:
        assert "Permission denied" in plan(job).exception().details()
    with raw_calls(fleet, "red") as plan:
        assert plan(job).result().replicas


def test_a_log_keeps_its_start_and_its_end_however_long_its_lines(fleet, red, blue):
    script = "print('the start'); print('x' * 20_000_000); [print(n) for n in range(30_000)]; exit('the error')"
    job = red.run([sys.executable, "-c", script], folder=None)
    comes_and_goes(blue)
    assert red.wait(job.id).state == "failed"
    lines = [event.text for event in red.logs(job.id) if isinstance(event, LogLine)]
    assert sum(map(len, lines)) < 1 << 20
    (gap,) = (index for index, line in enumerate(lines) if "are left out here" in line)
    assert lines[1] == "the start"
    assert lines[gap + 1 :] == [*map(str, range(int(lines[gap + 1]), 30_000)), "the error"]
    assert (fleet.state.path / "jobs.sqlite").stat().st_size < 3 << 20


def nested(levels):
    value = {}
    for _ in range(levels):
        value = {"a": value}
    return value


def test_the_sdk_answers_any_argument_with_an_input_error(fleet, red, tmp_path):
    job, out, factory = language_job(tmp_path), tmp_path / "out", gated(tmp_path / "gate")
    (tmp_path / "deep.yaml").write_text("model: " + "[" * 50_000)
    (tmp_path / "long.json").write_text('{"steps": ' + "9" * 10_000 + "}")
    jobs = [
        *(None, 5, [], b"job", "a\0b", "x" * 10_000, tmp_path / "deep.yaml", tmp_path / "long.json"),
        *({**job, "steps": value} for value in (10**5000, -1, "many", [], nested(5000), float("nan"))),
        *({**job, key: value} for key in ("model", "data", "name") for value in ("\ud800", {1: 2}, nested(5000))),
        *({**factory, "factory_args": value} for value in (nested(50), nested(5000), {"n": 10**400}, {"n": 2**53 + 1})),
        *({**job, key: "a\0b"} for key in ("model", "data", "layer_times")),
        *({**job, key: str(tmp_path / "missing.jsonl")} for key in ("data", "eval_data", "chat_template")),
        {**job, "data": "/no/such/folder/*.jsonl"},
        {**job, "layout": [{"samples": 0, "stages": [{"devices": ["a/0"] * 300_000}]}]},
        Job.from_dict(job).model_copy(update={"steps": "many"}),
        language_job(tmp_path, "unknown", model_type="no-such-model"),
    ]
    calls = [lambda each=each: red.submit(each, out) for each in jobs]
    for wrong in (5, "\ud800", nested(3), 10**5000):
        calls += [
            lambda wrong=wrong, method=method: list(method(wrong) or ())
            for method in (red.status, red.cancel, red.logs, red.wait, red.drain, red.release)
        ]
        calls += [lambda wrong=wrong, key=key: red.submit(job, out, **{key: wrong}) for key in ("team", "request_id")]
        calls += [lambda wrong=wrong: red.submit(job, wrong), lambda wrong=wrong: red.run(wrong, folder=None)]
        calls += [lambda wrong=wrong: red.run(["true"], folder=None, scheduling=wrong)]
    calls += [
        lambda: red.submit(job, "a\0b"),
        lambda: red.submit(job, None),
        lambda: red.run(["a\0b"], folder=None),
        lambda: red.run(["true"], folder="a\0b"),
        lambda: red.run(["true"], folder=None, environment=["A=1"]),
        lambda: red.run(["true"], folder=tmp_path, exclude=5),
        lambda: red.fetch(5),
        lambda: red.plan(job, described=5),
        lambda: red.usage(since="yesterday"),
        lambda: red.usage(since=float("nan")),
        lambda: Client(5),
    ]
    for number, call in enumerate(calls):
        with pytest.raises(InputError):
            pytest.fail(f"call {number} gave {call()}")
    assert not red.queue()
    bad = write_json(tmp_path / "job.json", {**job, "data": "missing.jsonl"})
    assert (
        "data: there is no file"
        in uniorch("submit", bad, "--output", out, "--state", fleet.state.path, expect=2).stderr
    )
