"""The limits, the audit log and routing."""

import asyncio
import json

import grpc

from tests.gateway.rig import Rig, StandIn, next_line, refusal, rig_in, serve_stand_in, until
from uniorch.builtin.filters.audit import REFUSALS_AT_ONCE
from uniorch.rpc.channels import bearer, open_channel
from uniorch.rpc.state import StateFolder


async def test_the_rate_limit_holds_for_each_user_or_team_and_refills(tmp_path):
    config = """filters:
    - rate_limit: {methods: GetJob, calls_per_second: 0.001, burst: 2}
    - rate_limit: {methods: ListJobs, calls_per_second: 0.001, per: team}
    - rate_limit: {methods: ListNodes, calls_per_second: 100, burst: 1}
    """
    async with rig_in(tmp_path, config) as rig:
        ann, bob = rig.caller("ann"), rig.caller("bob")
        await asyncio.gather(ann("GetJob"), ann("GetJob"), bob("GetJob"), ann("ListJobs"))
        assert "0.001 calls a second" in await refusal(rig.caller("ann")("GetJob"), "RESOURCE_EXHAUSTED")
        assert "a team may" in await refusal(bob("ListJobs"), "RESOURCE_EXHAUSTED")
        for _ in range(3):
            await ann("ListNodes")
            await asyncio.sleep(0.02)


async def test_a_closed_stream_frees_its_place_among_the_open_calls(tmp_path):
    async with rig_in(tmp_path, "filters: [{rate_limit: {open_calls: 2}}]") as rig:
        ann = rig.caller()
        streams = [ann("WatchJob") for _ in range(2)]
        await until(lambda: rig.hhem.waiting == 2)
        assert "2 calls open" in await refusal(ann("GetJob"), "RESOURCE_EXHAUSTED")
        streams[0].cancel()
        await until(lambda: rig.hhem.waiting == 1)
        assert await next_line(ann("WatchJob")) == "started"


async def test_oversized_requests_never_reach_the_service(tmp_path):
    async with rig_in(tmp_path) as rig:
        ann = rig.caller()
        assert "at most 4,096" in await refusal(ann("GetJob", job_id="x" * (5 << 20)), "RESOURCE_EXHAUSTED")
        await refusal(ann("GetJob", job_id="x" * (64 << 20)), "RESOURCE_EXHAUSTED")
        await refusal(rig.caller(token="wrong")("GetJob", job_id="x" * (5 << 20)), "UNAUTHENTICATED")
        assert rig.hhem.seconds_left is None
        assert (await ann("GetJob", job_id="x" * (3 << 20))).user == "ann"


async def test_no_config_can_refuse_or_divert_an_agent(tmp_path):
    config = """filters:
    - rate_limit: {calls_per_second: 0.001, open_calls: 1}
    - size_limit: {request_kib: 1}
    - route: {to: "127.0.0.1:%s"}
    """
    (state := StateFolder(tmp_path)).create()
    async with (
        serve_stand_in(state, StandIn("second")) as address,
        rig_in(tmp_path, config % address.rpartition(":")[2]) as rig,
    ):
        agent = rig.caller("dgx", "", "agent")
        answers = await asyncio.gather(*(agent("RegisterNode", node={"name": "n" * 2000}) for _ in range(5)))
        assert {each.head_host for each in answers} == {"first"}
        assert [each["method"] for each in rig.audit()] == ["RegisterNode"]


async def test_a_users_flood_does_not_crowd_out_an_agent(tmp_path):
    async with rig_in(tmp_path, "filters: [{rate_limit: {calls_per_second: 0.001}}]") as rig:
        ann, own_connection = rig.caller(), [("grpc.use_local_subchannel_pool", 1)]
        async with open_channel(grpc.aio, rig.state.address("gateway"), options=own_connection) as channel:
            agent = Rig(rig.state, rig.hhem, channel).caller("dgx", "", "agent")
            await asyncio.gather(ann("GetJob"), agent("RegisterNode"))
            flood = [ann("GetJob", timeout=None) for _ in range(3500)]
            await asyncio.gather(*(agent("RegisterNode", timeout=None) for _ in range(20)))
            assert {(await each.code()).name for each in flood if each.done()} <= {"RESOURCE_EXHAUSTED"}
            assert not flood[-1].done()


async def test_the_first_route_that_matches_holds(tmp_path):
    (state := StateFolder(tmp_path)).create()
    async with serve_stand_in(state, StandIn("second")) as second, serve_stand_in(state, StandIn("third")) as third:
        routes = [{"to": second, "teams": ["speech"]}, {"to": third, "teams": ["speech", "text"], "methods": "GetJob"}]
        async with rig_in(tmp_path, json.dumps({"filters": [{"route": each} for each in routes]})) as rig:
            answers = [await rig.caller("ann", team)("GetJob") for team in ("vision", "speech", "text")]
    assert [(each.name, each.user) for each in answers] == [("first", "ann"), ("second", "ann"), ("third", "ann")]


async def test_the_audit_log_has_changes_and_refusals_but_no_secret(tmp_path):
    async with rig_in(tmp_path) as rig:
        token, name = rig.token(), 'a\n{"user": "forged"}\x1b[2J'
        ann = rig.caller(token=token)
        await ann("GetJob")
        await ann("SubmitJob", script={"name": name, "command": ["login", "hunter2"], "environment": ["A=hunter2"]})
        await ann("CancelJob", job_id="7", force=True)
        await refusal(ann("DrainNode"), "PERMISSION_DENIED")
        await refusal(rig.caller(token="hunter2")("CancelJob"), "UNAUTHENTICATED")
        await refusal(rig.channel.unary_unary("/made/up")(b"", metadata=bearer("x")), "UNAUTHENTICATED")
        records = rig.audit()
    assert [[each.get(key) for key in ("user", "method", "code", "request", "refused_by")] for each in records] == [
        ["ann", "SubmitJob", "OK", {"script": name}, None],
        ["ann", "CancelJob", "OK", {"job_id": "7", "force": "True"}, None],
        ["ann", "DrainNode", "PERMISSION_DENIED", None, "authentication"],
        [None, "CancelJob", "UNAUTHENTICATED", None, "authentication"],
        [None, "other", "UNAUTHENTICATED", None, "authentication"],
    ]
    assert all(each["peer"].startswith("127.0.0.1:") for each in records)
    text = (path := tmp_path / "audit.jsonl").read_text()
    assert token not in text and "hunter2" not in text and "\x1b" not in text
    assert path.stat().st_mode & 0o077 == 0


async def test_refusals_cannot_flood_the_audit_log(tmp_path):
    async with rig_in(tmp_path) as rig:
        stranger = rig.caller(token="wrong")
        await asyncio.gather(*(stranger("GetJob") for _ in range(2 * REFUSALS_AT_ONCE)), return_exceptions=True)
        await asyncio.sleep(1)
        await refusal(stranger("GetJob"), "UNAUTHENTICATED")
        records = rig.audit()
    assert len(records) < 1.5 * REFUSALS_AT_ONCE
    assert sum(1 + each.get("skipped_refusals", 0) for each in records) == 2 * REFUSALS_AT_ONCE + 1


async def test_the_audit_log_rotates(tmp_path):
    async with rig_in(tmp_path, "filters: [{audit: {rotate_mib: 0.001, keep_files: 2}}]") as rig:
        ann = rig.caller()
        for number in range(30):
            await ann("CancelJob", job_id=str(number))
    files = sorted(tmp_path.glob("audit.jsonl*"), reverse=True)
    kept = [int(json.loads(line)["request"]["job_id"]) for each in files for line in each.read_text().splitlines()]
    assert files[0].name == "audit.jsonl.2" and 5 < len(kept) < 30 and kept == list(range(30 - len(kept), 30))
