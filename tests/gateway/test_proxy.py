"""What passes through the gateway, and what a plugin's filter can do on the way."""

import asyncio
import gc
import subprocess
import sys

import grpc
import pytest

from tests.gateway.rig import StandIn, next_line, refusal, rig_in, serve_stand_in, until
from tests.needs import need
from uniorch.core.errors import InputError
from uniorch.core.host.plugin_loader import Plugins
from uniorch.gateway.filter import Filter, FilterOptions
from uniorch.rpc.access import CALLER_HEADER
from uniorch.rpc.channels import bearer
from uniorch.v1 import hhem_pb2 as pb


@pytest.fixture
async def rig(tmp_path):
    async with rig_in(tmp_path, "filters: [{audit: {reads: true}}]") as running:
        yield running


async def test_the_service_learns_the_deadline_and_stops_at_it(rig):
    ann = rig.caller()
    await ann("GetJob", timeout=500)
    assert 400 < rig.hhem.seconds_left < 510
    await ann("GetJob", timeout=None)
    assert rig.hhem.seconds_left is None
    await refusal(ann("GetJob", job_id="slow", timeout=0.3), "DEADLINE_EXCEEDED")
    await until(lambda: not rig.hhem.waiting)


@pytest.mark.parametrize(("method", "job_id"), [("GetJob", "slow"), ("WatchJob", "quiet"), ("WatchJob", "flood")])
async def test_cancelling_reaches_the_service_and_the_filters(rig, method, job_id, request):
    request.addfinalizer(gc.enable)
    gc.disable()  # An abandoned stream must not have to wait for the collector.
    call = rig.caller()(method, job_id=job_id, timeout=None)
    await until(lambda: rig.hhem.waiting)
    await asyncio.sleep(0.2 * (job_id == "flood"))
    call.cancel()
    await until(lambda: not rig.hhem.waiting and rig.audit(), seconds=10)
    assert [(each["method"], each["code"]) for each in rig.audit()] == [(method, "CANCELLED")]


async def test_an_error_keeps_its_code_message_and_details(rig):
    ann = rig.caller()
    unary, stream = ann("GetJob", job_id="broken"), ann("WatchJob", job_id="broken")
    assert await next_line(stream) == "started"
    for call, result in ((unary, unary), (stream, stream.read())):
        assert await refusal(result, "OUT_OF_RANGE") == "désolé"
        assert (await call.trailing_metadata()).get_all("grpc-status-details-bin") == [b"\x00\xff"]


async def test_the_service_is_told_the_tokens_user_whatever_the_client_claims(rig):
    metadata = (*bearer(rig.token()), (CALLER_HEADER, '["root", "other", "admin", ""]'))
    response = await rig.channel.unary_unary("/uniorch.v1.HhemService/GetJob")(b"", metadata=metadata)
    assert pb.JobStatus.FromString(response).user == "ann"


async def test_a_client_that_stops_reading_stops_the_service_and_nobody_else(rig):
    ann = rig.caller()
    stalled = ann("WatchJob", job_id="flood")
    sent_bytes = -1
    while not 0 < sent_bytes == rig.hhem.sent_bytes:
        sent_bytes = rig.hhem.sent_bytes
        assert sent_bytes < 64 << 20
        await asyncio.sleep(0.3)
    assert await next_line(rig.caller("bob")("WatchJob", job_id="quiet")) == "started"
    while rig.hhem.sent_bytes == sent_bytes:
        await stalled.read()


async def test_a_service_that_has_moved_is_found_at_once_and_one_that_is_gone_is_named(rig):
    ann = rig.caller()
    assert (await ann("GetJob")).name == "first"
    async with serve_stand_in(rig.state, StandIn("second")) as address:
        (rig.state.path / "hhem.address").write_text(address)
        assert (await ann("GetJob")).name == "second"
    assert "hhem is down" in await refusal(ann("GetJob"), "UNAVAILABLE")
    (rig.state.path / "hhem.address").unlink()
    assert "uniorch serve hhem" in await refusal(ann("GetJob"), "UNAVAILABLE")


class TagOptions(FilterOptions):
    tag: str


class Tag(Filter):
    name = "tag"
    Options = TagOptions

    async def check(self, call):
        request = call.message()
        if request.job_id == "refuse":
            raise InputError("not this one")
        if request.job_id == "crash":
            raise KeyError("a secret of the filter's")
        request.job_id += self.options.tag
        call.request = request.SerializeToString()

    async def respond(self, call, response):
        if call.method == "GetJob":
            message = pb.JobStatus.FromString(response)
            message.name += self.options.tag
        else:
            message = pb.WatchJobResponse.FromString(response)
            if message.events[0].log.text == "stop":
                raise InputError("enough")
            message.events[0].log.text += self.options.tag
        return message.SerializeToString()

    def finish(self, call, outcome):
        raise RuntimeError("this must not reach the caller")


async def test_filters_see_requests_in_order_and_responses_in_reverse(tmp_path):
    config = "filters: [{tag: {tag: A}}, {tag: {tag: B}}, {tag: {tag: C, teams: speech}}]"
    async with rig_in(tmp_path, config, [Tag]) as rig:
        ann = rig.caller()
        status = await ann("GetJob", job_id="job")
        assert (status.id, status.name) == ("jobAB", "firstBA")
        assert (await rig.caller("bob", "speech")("GetJob", job_id="job")).id == "jobABC"
        stream = ann("WatchJob")
        for line in ("one", "stop"):
            rig.hhem.lines.put_nowait(line)
        assert [await next_line(stream) for _ in range(2)] == ["startedBA", "oneBA"]
        assert await refusal(stream.read(), "INVALID_ARGUMENT") == "enough"
        await until(lambda: not rig.hhem.waiting)


async def test_a_filter_that_refuses_or_breaks_lets_nothing_through(tmp_path, caplog):
    async with rig_in(tmp_path, "filters: [{tag: {tag: A}}]", [Tag]) as rig:
        ann = rig.caller()
        assert await refusal(ann("GetJob", job_id="refuse"), "INVALID_ARGUMENT") == "not this one"
        assert await refusal(ann("WatchJob", job_id="refuse").read(), "INVALID_ARGUMENT") == "not this one"
        message = await refusal(ann("GetJob", job_id="crash"), "FAILED_PRECONDITION")
        assert "filter 'tag' failed" in message and "secret" not in message and "secret" in caplog.text
        garbled = rig.channel.unary_unary("/uniorch.v1.HhemService/GetJob")(b"\xff", metadata=bearer(rig.token()))
        assert "is not a uniorch.v1.GetJobRequest" in await refusal(garbled, "INVALID_ARGUMENT")
        assert rig.hhem.seconds_left is None


async def test_the_sample_filter_refuses_and_masks_secrets(tmp_path):
    need("redact" in Plugins.installed().names, "needs 'pip install ./examples/filter'")
    secret = "hf_" + "a" * 30
    async with rig_in(tmp_path, "filters: [redact]") as rig:
        ann = rig.caller()
        await refusal(ann("SubmitJob", script={"command": ["login", secret]}), "INVALID_ARGUMENT")
        stream = ann("WatchJob")
        for line in (f"using {secret} now", ""):
            rig.hhem.lines.put_nowait(line)
        assert [await next_line(stream) for _ in range(2)] == ["started", "using [redacted] now"]
        assert await stream.read() is grpc.aio.EOF


def test_without_a_page_or_rules_their_libraries_stay_unloaded(tmp_path):
    code = f"""
import asyncio, pathlib, sys
from tests.gateway.rig import rig_in
async def main():
    async with rig_in(pathlib.Path({str(tmp_path)!r})) as rig:
        await rig.caller()("GetJob")
asyncio.run(main())
print(*sorted({{"aiohttp", "cel_expr_python", "prometheus_client", "grpc"}} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split() == ["grpc"]
