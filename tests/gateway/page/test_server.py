"""The status page's HTTP side: who may read what, and the metrics."""

import asyncio
import logging
import ssl
from contextlib import asynccontextmanager

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.gateway.rig import LOOPBACK, refusal, rig_in
from uniorch.core.errors import InputError, UniOrchError
from uniorch.rpc.certificates import make_head_certificates
from uniorch.rpc.state import StateFolder
from uniorch.v1 import hhem_pb2 as pb
from uniorch.v1.progress_pb2 import StepReport

DATA = ["/api/session", "/api/nodes", "/api/links", "/api/jobs", "/api/job?id=1", "/api/log?id=1", "/metrics"]
DATA += ["/api/whole-log?id=1", "/api/health"]


@asynccontextmanager
async def page_in(folder, config=None):
    async with (
        rig_in(folder, config, page=LOOPBACK) as rig,
        aiohttp.ClientSession(rig.state.address("page"), cookie_jar=aiohttp.CookieJar(unsafe=True)) as http,
    ):
        yield rig, http


def bearing(token):
    return {"Authorization": f"Bearer {token}"}


async def statuses(http, **options):
    return {(await http.get(path, **options)).status for path in DATA}


async def test_every_address_with_data_needs_a_persons_token(tmp_path):
    async with page_in(tmp_path) as (rig, http):
        token = rig.token("ann", "vision", "viewer")
        assert await statuses(http) == await statuses(http, headers=bearing("wrong")) == {401}
        assert await statuses(http, params={"token": token}) == {401}
        assert await statuses(http, headers=bearing(rig.token("dgx", "", "agent"))) == {403}
        assert await statuses(http, headers=bearing(token)) == {200}
        assert (await (await http.get("/api/job?id=1", headers=bearing(token))).json())["user"] == "ann"
        assert {each["refused_by"] for each in rig.audit()} == {"authentication"}


async def test_a_session_hides_the_token_and_ends_with_it(tmp_path):
    async with page_in(tmp_path) as (rig, http):
        token = rig.token()
        cookie = (await http.post("/api/session", headers=bearing(token))).headers["Set-Cookie"]
        assert token not in cookie and "HttpOnly" in cookie and "SameSite=Strict" in cookie
        assert await statuses(http) == {200}
        await refusal(rig.caller(token=next(iter(http.cookie_jar)).value)("GetJob"), "UNAUTHENTICATED")
        await http.delete("/api/session")
        assert await statuses(http, headers={"Cookie": cookie.partition(";")[0]}) == {401}
        await http.post("/api/session", headers=bearing(token))
        rig.tokens.revoke("ann")
        assert await statuses(http) == {401}


async def test_the_page_passes_the_filters_and_refuses_bad_requests_quietly(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    config = "filters: [{rate_limit: {methods: ListLinks, calls_per_second: 0.001}}]"
    async with page_in(tmp_path, config) as (rig, http):
        http.headers.update(bearing(token := rig.token()))
        assert [(await http.get("/api/links")).status for _ in range(2)] == [200, 429]
        assert (await http.get("/api/log?id=1&after=-1")).status == 400
        assert (await http.get("/..%2Fserver.py")).status == 404
        assert (await http.put("/api/jobs")).status == 405
        assert (await http.post("/api/session", data=b"x" * 100_000)).status == 413
        assert (await http.get("/", headers=bearing(token + "x" * 20_000))).status == 400
        assert "default-src 'none'" in (await http.get("/")).headers["Content-Security-Policy"]
    assert token not in caplog.text


async def test_off_loopback_the_page_needs_tls(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="needs TLS"):
        async with rig_in(tmp_path, page="0.0.0.0:0"):
            pass
    make_head_certificates(state := StateFolder(tmp_path), ["127.0.0.1"])
    monkeypatch.setattr("uniorch.gateway.page.server.required_identity", lambda *_: state.identity())
    trust = ssl.create_default_context(cafile=state.tls / "ca.pem")
    async with page_in(tmp_path) as (rig, http):
        response = await http.post("/api/session", headers=bearing(rig.token()), ssl=trust)
        assert response.url.scheme == "https" and "Secure" in response.headers["Set-Cookie"]


async def test_a_port_that_is_taken_is_explained(tmp_path):
    async with await asyncio.start_server(print, "127.0.0.1", 0) as other:
        with pytest.raises(UniOrchError, match="already in use; choose another with --page"):
            async with rig_in(tmp_path, page=f"127.0.0.1:{other.sockets[0].getsockname()[1]}"):
                pass


async def test_the_metrics_count_calls_and_describe_the_fleet(tmp_path):
    async def scrape():
        text = await (await http.get("/metrics", headers=bearing(rig.token()))).text()
        samples = (each for family in text_string_to_metric_families(text) for each in family.samples)
        return {(each.name.removeprefix("uniorch_"), *sorted(each.labels.values())): each.value for each in samples}

    async with page_in(tmp_path) as (rig, http):
        chip = 'h"100\n'
        devices = [{"id": f"n/{i}", "chip": chip, "backend": "nvidia", "load": i / 4} for i in range(4)]
        devices[3]["problem"] = "fell off the bus"
        rig.hhem.nodes = [pb.NodeStatus(state="STATE_READY", devices=devices, holders=[{"device": "n/0"}])]
        rig.hhem.jobs = [pb.JobStatus(id="j", team="vision", state="STATE_RUNNING", step=5, devices=["n/0"])]
        rig.hhem.jobs[0].workers.add(rank=0, device="n/0")
        timing = {"mfu": 0.4, "mfu_source": "datasheet", "peak_memory_bytes": 1 << 33}
        rig.hhem.steps = [StepReport(step=5, loss=2.5, ranks=[timing])]
        ann = rig.caller()
        await asyncio.gather(*(ann("GetJob") for _ in range(3)), ann("DrainNode"), return_exceptions=True)
        expected = {
            ("gateway_calls_total", "GetJob", "OK"): 3,
            ("gateway_calls_total", "DrainNode", "PERMISSION_DENIED"): 1,
            ("gateway_call_seconds_bucket", "+Inf", "GetJob"): 3,
            ("gateway_open_calls", "GetJob"): 0,
            ("gateway_refusals_total", "authentication"): 1,
            ("devices", "NVIDIA", "free", chip): 2,
            ("devices", "NVIDIA", chip, "held"): 1,
            ("devices", "NVIDIA", chip, "unhealthy"): 1,
            ("device_load", chip, "n/2"): 0.5,
            ("jobs", "running", "vision"): 1,
            ("job_loss", "j", "vision"): 2.5,
            ("job_mfu", "datasheet", "j", "n/0", "vision"): 0.4,
            ("job_peak_memory_bytes", "j", "n/0", "vision"): 1 << 33,
            ("hhem_up",): 1,
        }
        assert expected.items() <= (await scrape()).items()
        (tmp_path / "hhem.address").unlink()
        assert (await scrape())["hhem_up",] == 0
