"""The gateway of ``uniorch serve all``, as a browser, grpcurl and the SDK meet it."""

import asyncio
import json
import os
import shutil
import subprocess
import sys

import pytest
from selenium.webdriver.common.keys import Keys

from tests.gateway import large_fleet
from tests.gateway.browser import chromium
from tests.gateway.large_fleet import MARKUP
from tests.gateway.rig import LOOPBACK, rig_in
from tests.needs import need
from tests.support.commands import uniorch, wait_for
from tests.support.fleet import running
from tests.support.tasks import task_settings
from uniorch.core.errors import PermissionDeniedError
from uniorch.rpc.tokens import Tokens

CONFIG = """
filters:
  - admission:
      rules:
        - {when: team == "speech", require: team_devices("cpu") <= 1, message: speech gets one core}
"""
SLEEP = [sys.executable, "-c", "import sys, time; print(*sys.argv[1:], flush=True); time.sleep(600)"]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    (config := (folder := tmp_path_factory.mktemp("fleet")) / "filters.yaml").write_text(CONFIG)
    with running(folder, "all", options=["--page", LOOPBACK, "--filters", config]) as started:
        yield started


@pytest.fixture(scope="module")
def one_browser():
    with chromium() as started:
        yield started


@pytest.fixture
def browser(one_browser):
    one_browser.resize(1400, 900)
    yield one_browser
    errors = one_browser.errors()
    one_browser.delete_all_cookies()
    one_browser.get("about:blank")
    one_browser.errors()
    assert not errors


@pytest.fixture
def owner(fleet):
    yield (client := fleet.client())
    for job in reversed(client.queue()):
        client.cancel(job.id, force=True)
    wait_for(lambda: not client.queue())


def test_grpcurl_lists_and_calls_the_api(fleet):
    need(shutil.which("grpcurl"), "needs grpcurl")

    def grpcurl(token, *arguments, data=()):
        header = ["-expand-headers", "-H", "authorization: Bearer ${UNIORCH_TOKEN}"]
        command = ["grpcurl", "-plaintext", *header, *(data and ["-d", json.dumps(data)]), fleet.address, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "UNIORCH_TOKEN": token})
        return result.stdout + result.stderr

    token, service = fleet.token("gus", "tools"), "uniorch.v1.HhemService"
    assert "Unauthenticated" in grpcurl("wrong", "list")
    assert {service, "uniorch.v1.FabricService"} <= set(grpcurl(token, "list").split())
    assert f"{service}.WatchJob" in grpcurl(token, "list", service).split()
    job = json.loads(grpcurl(token, f"{service}/SubmitJob", data={"script": {"command": ["echo", "from grpcurl"]}}))
    watched = grpcurl(token, f"{service}/WatchJob", data={"job_id": job["id"]})
    assert '"text": "from grpcurl' in watched and "STATE_SUCCEEDED" in watched
    assert "NotFound" in grpcurl(token, f"{service}/GetJob", data={"job_id": "none"})


def test_a_rule_counts_the_teams_own_unfinished_jobs_and_a_retry_once(fleet, owner):
    owner.run(SLEEP, folder=None, scheduling={"devices": 2})
    bob = fleet.client(fleet.token("bob", "speech"))
    first = bob.run(SLEEP, folder=None, request_id="once")
    assert bob.run(SLEEP, folder=None, request_id="once").id == first.id
    with pytest.raises(PermissionDeniedError, match="speech gets one core"):
        bob.run(SLEEP, folder=None)
    bob.cancel(first.id, force=True)
    bob.wait(first.id)
    assert bob.run(SLEEP, folder=None).team == "speech"


def test_a_bad_file_stops_the_gateway_from_starting(tmp_path):
    (tmp_path / "gateway.yaml").write_text("filters:\n  - no_such_filter\n")
    result = uniorch("serve", "gateway", "--listen", LOOPBACK, "--state", tmp_path, expect=2)
    assert "gateway.yaml:2" in result.stderr


def test_the_page_shows_a_teams_own_jobs_and_markup_stays_text(fleet, owner, browser):
    token = fleet.token("ann", "vision")
    ann = fleet.client(token)
    job = ann.run([*SLEEP, MARKUP], folder=None, name=MARKUP, scheduling={"devices": 2})
    wait_for(lambda: ann.status(job.id).devices)
    waiting = ann.run(SLEEP, folder=None, name="next in line")
    hidden = owner.run(SLEEP, folder=None, name="of another team")

    url = fleet.state.address("page")
    browser.sign_in(url, "wrong")
    browser.shows("#problems", "wrong or revoked")
    browser.press(token, Keys.ENTER)
    for place in ("#jobs a", "#job h2", "#job pre[aria-label=Command]", "#job .log"):
        browser.shows(place, MARKUP)
    browser.shows("#jobs .reason", wait_for(lambda: ann.status(waiting.id).reason).replace(job.id, MARKUP))
    browser.shows("#job .stage", "local/0 local/1")
    browser.shows("#devices h3", "CPU 2 of 2 devices held")
    assert browser.title == "UniOrch" and not browser.texts("main img, main script")
    assert "of another team" not in browser.page_source and token not in browser.page_source
    loaded = browser.execute_script("return performance.getEntriesByType('resource').map(each => each.name)")
    assert loaded and all(each.startswith(url) and token not in each for each in loaded)

    browser.one("#job-filter").send_keys("next in", Keys.TAB, Keys.ENTER)
    browser.shows("#job h2", "next in line")
    browser.get(f"{url}#{hidden.id}")
    browser.shows("#job", "no job")
    browser.get(f"{url}#{job.id}")
    browser.shows("#job h2", MARKUP)
    assert all("status of 404" in each for each in browser.errors())
    Tokens(fleet.state.path).revoke("ann")
    browser.one("#sign-in:not([hidden])")
    assert MARKUP not in browser.texts("body")[0]


def test_the_page_draws_a_real_jobs_curves(fleet, owner, browser, tmp_path):
    job = owner.submit({**task_settings(), "scheduling": {"devices": 1}}, tmp_path / "run")
    assert owner.wait(job.id).state == "succeeded"
    steps = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    browser.sign_in(f"{fleet.state.address('page')}#{job.id}", fleet.token("vera", role="viewer"))
    browser.shows(".key.loss", f"training {steps[-1]['loss']:.3g}")
    browser.shows("#job .replica", "8 samples")
    heights = [float(each.split(",")[1]) for each in browser.one(".loss polyline").get_attribute("points").split()]
    losses = [each["loss"] for each in steps]
    assert len(heights) == 5 and heights.index(min(heights)) == losses.index(max(losses))
    assert browser.texts(".measured polyline") and browser.texts(".predicted polyline")


async def test_the_page_stays_small_and_usable_with_a_large_fleet(browser, tmp_path):
    def visit(url, token):
        browser.sign_in(url, token)
        browser.shows("#summary", "of 4,096")
        browser.shows("#links", "2,048 measured links")
        browser.shows("#job .replicas", "Replica 4")
        browser.shows("#job .recoveries", f"after step 7: {MARKUP}. The job went on; that cost 0.4 s")
        browser.shows("#problems", "its disk is nearly full")
        assert [each.split(" 5")[0] for each in browser.texts(".vendor h3")] == [
            "AMD",
            "Huawei Ascend",
            "Hygon",
            "NVIDIA",
        ]
        assert MARKUP in " ".join(browser.texts("#devices .reason.bad")) and not browser.texts("main img, main script")
        assert "node-300" in browser.texts("#links td")[0] and len(browser.texts("*")) < 2000
        assert "NaN" not in browser.page_source

        browser.one("[data-more=Queue]").send_keys(Keys.ENTER)
        browser.shows("#jobs", "2,774 left")
        browser.one("#node-filter").send_keys("node-511", Keys.TAB, Keys.ENTER)
        browser.shows("#devices td", "node-511/7")
        assert browser.switch_to.active_element.text == "node-511"
        browser.resize(360, 700)
        assert not browser.overflows()
        browser.get("about:blank")

    async with rig_in(tmp_path, page=LOOPBACK) as rig:
        large_fleet.fill(rig.hhem)
        await asyncio.to_thread(visit, rig.state.address("page"), rig.token())
