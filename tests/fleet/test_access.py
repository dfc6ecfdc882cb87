"""Every call, against every kind of wrong token, at the gateway and at each service's own port."""

import json
import stat
from importlib import import_module

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass

from tests.needs import need_root
from tests.support.commands import started, uniorch, wait_for
from tests.support.fleet import HEAD, running
from tests.support.jobs import write_json
from tests.support.tasks import task_settings
from uniorch.core.caller import Caller
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.rpc.access import on_behalf_of
from uniorch.rpc.channels import bearer, open_channel
from uniorch.rpc.tokens import Tokens
from uniorch.sdk import AuthenticationError, PermissionDeniedError
from uniorch.v1 import hhem_pb2

Code = grpc.StatusCode
METHODS = {
    f"/{service.full_name}/{method.name}": method
    for name in ("hhem", "hal", "tccl", "fabric", "files")
    for service in import_module(f"uniorch.v1.{name}_pb2").DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
PLUMBING = ["/grpc.health.v1.Health/Check", "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"]
READS = {"ListNodes", "ListLinks", "ListQuotas", "GetJob", "ListJobs", "SampleSteps", "WatchJob"}
READS |= {"GetHealth", "GetUsage"}
WRITES = {"PlanJob", "PutUpload", "SubmitJob", "CancelJob"}
WRITES |= {"OfferFiles", "PutFile", "ListKeptRun", "ReadKeptRun", "DropKeptRun"}
ALLOWED = {
    "viewer": READS,
    "member": READS | WRITES,
    "admin": READS | WRITES | {"DrainNode", "ReleaseDevice", "Prune", "ApplyFabric", "GetFabric", "DeleteFabric"},
    "agent": {"RegisterNode", "ReportHeartbeats", "GetJobFiles", "ReadFile", "ListRun", "WriteRun", "ChangeRun"},
}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with running(tmp_path_factory.mktemp("fleet"), *HEAD, "hal") as fleet:
        owner = fleet.client()
        owner.drain("local")
        fleet.tokens = {role: fleet.token(role, "blue", role) for role in ALLOWED}
        fleet.red = fleet.client(fleet.token("red", "red"))
        yield fleet


def codes(address, metadata, paths, request=lambda path: b""):
    found = {}
    with open_channel(grpc, address) as channel:
        for path in paths:
            call = channel.unary_stream(path)(request(path), metadata=metadata, timeout=20)
            found[path] = call.code() if isinstance(next(call_results(call), None), grpc.RpcError) else Code.OK
            call.cancel()
    return found


def call_results(call):
    try:
        yield from call
    except grpc.RpcError as error:
        yield error


@pytest.mark.parametrize("port", ["gateway", "hhem", "tccl", "hal-local"])
def test_no_call_passes_without_a_valid_token(fleet, port):
    revoked = fleet.token("gone", role="admin")
    assert set(codes(fleet.address, bearer(revoked), PLUMBING[:1]).values()) == {Code.OK}
    Tokens(fleet.state.path).revoke("gone")
    posing = [on_behalf_of(Caller("owner", "default", "service"))]
    for metadata in (
        (),
        posing,
        bearer("not-a-token-at-all"),
        bearer(revoked),
        [("authorization", fleet.state.token())],
    ):
        assert set(codes(fleet.state.address(port), metadata, [*METHODS, *PLUMBING]).values()) == {Code.UNAUTHENTICATED}


@pytest.mark.parametrize("port", ["hhem", "tccl", "hal-local"])
def test_a_services_own_port_takes_no_users_or_agents_token(fleet, port):
    for token in fleet.tokens.values():
        assert set(codes(fleet.state.address(port), bearer(token), METHODS).values()) == {Code.PERMISSION_DENIED}


@pytest.mark.parametrize("role", ALLOWED)
def test_the_gateway_lets_each_role_make_its_own_calls_and_no_other(fleet, role):
    metadata = [*bearer(fleet.tokens[role]), on_behalf_of(Caller("owner", "default", "service"))]
    found = codes(fleet.address, metadata, METHODS)
    passed = {METHODS[path].name for path, code in found.items() if code != Code.PERMISSION_DENIED}
    assert passed == ALLOWED[role]
    assert found["/uniorch.v1.HalService/PutUpload"] == Code.PERMISSION_DENIED
    assert not {Code.UNAUTHENTICATED, Code.UNKNOWN, Code.UNIMPLEMENTED} & set(found.values())


def test_another_teams_job_does_not_exist_for_any_call(fleet):
    job = fleet.red.run(["true"], folder=None, request_id="shared")
    about_a_job = [
        path for path, each in METHODS.items() if "Hhem" in path and "job_id" in each.input_type.fields_by_name
    ]
    assert len(about_a_job) == 4

    def request(path):
        return GetMessageClass(METHODS[path].input_type)(job_id=job.id).SerializeToString()

    assert set(codes(fleet.address, bearer(fleet.tokens["member"]), about_a_job, request).values()) == {Code.NOT_FOUND}
    forwarded = [*bearer(fleet.state.token()), on_behalf_of(Caller("member", "blue", "member"))]
    assert set(codes(fleet.state.address("hhem"), forwarded, about_a_job, request).values()) == {Code.NOT_FOUND}
    blue = fleet.client(fleet.tokens["member"])
    assert blue.run(["true"], folder=None, request_id="shared").id != job.id
    assert {each.team for each in blue.jobs()} == {"blue"}
    assert fleet.red.status(job.id).state == fleet.client(fleet.tokens["admin"]).status(job.id).state == "queued"
    with pytest.raises(PermissionDeniedError, match="only an admin"):
        blue.run(["true"], folder=None, team="red")


def test_another_teams_files_cannot_be_named(fleet, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/secret.py").write_text("print(1)")
    job, blue = fleet.red.run(["true"], folder=tmp_path / "code"), fleet.client(fleet.tokens["member"])
    (upload,) = (fleet.state.path / "uploads/red").iterdir()
    script = {"command": ["cat", "secret.py"], "upload": upload.name.partition(".")[0]}
    request = hhem_pb2.SubmitJobRequest(script=script).SerializeToString()
    path = "/uniorch.v1.HhemService/SubmitJob"
    assert (
        codes(fleet.address, bearer(fleet.tokens["member"]), [path], lambda _: request)[path] == Code.INVALID_ARGUMENT
    )

    (theirs := OutputFolder(tmp_path / "theirs")).model_files.mkdir(parents=True)
    theirs.write_status({"job_id": job.id, "state": "running"})
    (tmp_path / "link").symlink_to(theirs.model_files)
    with pytest.raises(PermissionDeniedError, match=r"output: .* another team"):
        blue.submit(task_settings(), theirs.path, resume=True)
    with pytest.raises(PermissionDeniedError, match=r"model: .* another team"):
        blue.plan({"model": str(tmp_path / "link"), "global_batch_size": 1})

    (rows := theirs.path / "rows.jsonl").write_text('{"text": "theirs"}')
    (tmp_path / "own").mkdir()
    (tmp_path / "own/link.jsonl").symlink_to(rows)
    own = {"model": str(tmp_path / "code"), "data": str(tmp_path / "a.txt"), "global_batch_size": 1}
    for field, value in [
        ("data", {"path": str(rows), "weight": 2}),
        ("data", [own["data"], str(rows)]),
        ("data", str(tmp_path / "*/rows.jsonl")),
        ("data", str(tmp_path / "own")),
        ("eval_data", [own["data"], {"path": str(theirs.path)}]),
        ("chat_template", str(theirs.model_files)),
    ]:
        with pytest.raises(PermissionDeniedError, match=rf"^{field}: .* another team"):
            blue.submit(own | {field: value}, tmp_path / "out")


def test_a_revoked_token_ends_a_stream_that_is_open(fleet):
    job, watcher, raised = fleet.red.run(["true"], folder=None), fleet.client(fleet.token("leaver", "red")), []
    events = watcher.watch(job.id)
    next(events)
    Tokens(fleet.state.path).revoke("leaver")
    fleet.red.cancel(job.id)
    with pytest.raises(AuthenticationError, match="revoked"):
        raised.extend(events)
    assert not [event for event in raised if event.ended]


def test_tokens_are_created_listed_and_revoked_and_only_their_hashes_kept(fleet, tmp_path):
    state = ["--state", fleet.state.path]
    uniorch("token", "create", "grace", "--team", "Vision", "--to", tmp_path / "grace", *state)
    assert stat.S_IMODE((tmp_path / "grace").stat().st_mode) == 0o600
    assert "File exists" in uniorch("token", "create", "grace", "--to", tmp_path / "grace", *state, expect=2).stderr
    listed = json.loads(uniorch("token", "list", "--json", *state).stdout)["tokens"]
    assert [(each["team"], each["role"]) for each in listed if each["user"] == "grace"] == [("vision", "member")]
    token = (tmp_path / "grace").read_bytes().strip()
    assert not [path for path in fleet.state.path.rglob("*") if path.is_file() and token in path.read_bytes()]
    connection = ["--address", fleet.address, "--token-file", tmp_path / "grace"]
    uniorch("queue", *connection)
    uniorch("token", "revoke", "grace", *state)
    assert "revoked" in uniorch("queue", *connection, expect=1).stderr


def test_a_second_agent_cannot_take_the_name_of_a_node_that_is_up(fleet, tmp_path):
    environment = {"UNIORCH_TOKEN": fleet.tokens["agent"]}
    flags = ["--head", fleet.address, "--node", "local", "--listen", "127.0.0.1:0", "--state", tmp_path]
    with started("serve", "hal", *flags, env=environment) as impostor:
        wait_for(lambda: "another agent is node 'local'" in impostor.stdout.readline())


@pytest.mark.parametrize("service", ["all", "hhem"])
def test_a_listener_off_loopback_needs_a_certificate(tmp_path, service):
    result = uniorch("serve", service, "--listen", "0.0.0.0:0", "--state", tmp_path, expect=2)
    assert "needs TLS; run 'uniorch certs" in result.stderr


def test_a_teams_jobs_run_as_its_unix_user(tmp_path):
    need_root()
    (passwd := tmp_path / "passwd").write_text(
        f"root:x:0:0::/root:/bin/sh\nguest:x:4242:4242::{tmp_path}/home:/bin/sh\n"
    )
    # The agent gets its own list of users. Its jobs may read this Python even if that lies in root's home.
    reading = "setpriv --securebits +no_setuid_fixup --inh-caps +dac_read_search --ambient-caps +dac_read_search"
    inside = ["unshare", "--mount", "sh", "-c", f'mount --bind "$0" /etc/passwd && exec {reading} "$@"', passwd]
    teams = [{"name": "guests", "unix_user": "guest"}, {"name": "ghosts", "unix_user": "ghost"}]
    with running(tmp_path, *HEAD, options=["--teams", write_json(tmp_path / "teams.json", {"teams": teams})]) as fleet:
        fleet.join(inside, a=1)
        client = fleet.client()
        assert "no Unix user 'ghost'" in client.wait(client.run(["id"], folder=None, team="ghosts").id).error
        command = ["sh", "-c", 'id -u > result; ! touch "$0"', passwd]
        final = client.wait(client.run(command, folder=None, team="guests").id)
        assert final.state == "succeeded", list(client.logs(final.id))
    assert (tmp_path / "home/.local/state/uniorch/work/a" / final.id / "result").read_text() == "4242\n"
