"""The status page against real services, as seen on a desktop and on a phone at once."""

import signal
import sys
import time
from contextlib import contextmanager

import pytest
from selenium.webdriver.common.keys import Keys

from tests.gateway.browser import chromium
from tests.gateway.rig import LOOPBACK
from tests.support.commands import uniorch, wait_for
from tests.support.fleet import running
from tests.support.jobs import read_metrics
from tests.support.tasks import task_settings
from uniorch.rpc.tokens import Tokens

SLEEP = ["sleep", "600"]
SIZES = [(1400, 900), (390, 720)]
# What the page promises, and some slack for a machine that runs other tests too.
PROMPTLY = 10 + 5


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with running(tmp_path_factory.mktemp("fleet"), "all", options=["--page", LOOPBACK]) as started:
        started.url, started.ann = started.state.address("page"), started.token("ann")
        yield started


@pytest.fixture(scope="module")
def two_browsers():
    with chromium() as desktop, chromium() as phone:
        for browser, size in zip((desktop, phone), SIZES, strict=True):
            browser.resize(*size)
        yield desktop, phone


@pytest.fixture
def browsers(two_browsers):
    yield two_browsers
    for browser in two_browsers:
        errors = [each for each in browser.errors() if "Failed to load resource" not in each]
        assert not errors and not browser.overflows()
        browser.delete_all_cookies()
        browser.get("about:blank")


@pytest.fixture
def client(fleet):
    yield (client := fleet.client(fleet.ann))
    for job in reversed(client.queue()):
        client.cancel(job.id, force=True)
    wait_for(lambda: not client.queue())


def open_job(browsers, fleet, job, token=None):
    for browser in browsers:
        browser.sign_in(f"{fleet.url}#{job.id}" if job else fleet.url, token or fleet.ann)
    for browser in browsers:
        browser.shows("#details", job.id if job else "ann")


def xs_of(browser, line):
    return [float(each.split(",")[0]) for each in browser.one(f"{line} polyline").get_attribute("points").split()]


@contextmanager
def stopped(fleet):
    fleet.processes["all"].send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        fleet.processes["all"].send_signal(signal.SIGCONT)


def test_a_training_job_shows_its_log_its_evaluations_and_its_devices_and_a_resumed_one_fills_the_chart(
    fleet, client, browsers, tmp_path
):
    settings = {**task_settings(), "steps": 1000, "eval_every": 100, "scheduling": {"devices": 1}}
    job = client.wait(client.submit(settings, output := tmp_path / "run").id)
    printed = uniorch("logs", job.id, "--state", fleet.state.path).stdout.splitlines()
    open_job(browsers, fleet, job)
    for browser in browsers:
        browser.shows("#log .log", "has succeeded")
        assert browser.texts("#log .log div")[-900:] == printed[-900:]
        fetch = "fetch(arguments[0].href).then(each => each.text()).then(arguments[1])"
        assert browser.execute_async_script(fetch, browser.one("#log a")).splitlines() == printed
        assert len(xs_of(browser, ".eval_loss")) == len(browser.texts(".eval_loss circle")) == 10
        newest = float(browser.texts(".key.eval_loss")[0].removeprefix("evaluation "))
        assert newest == pytest.approx(read_metrics(output)[-1]["eval_loss"], rel=0.005)

    settings |= {"steps": 1040, "scheduling": {}, "layout": {"dp": 2}}
    job = client.wait(client.submit(settings, output, resume=True).id)
    for browser in browsers:
        browser.get(f"{fleet.url}#{job.id}")
        browser.shows("#details", "step 1,040 of 1,040")
        xs = xs_of(browser, ".loss")
        assert len(xs) == 40 and xs[-1] - xs[0] > 0.8 * 360
        rows = browser.texts(".shares tbody tr")
        assert [row.split()[0] for row in rows] == ["local/0", "local/1"] and all("50%" in row for row in rows)


def test_an_outage_shows_wherever_the_reader_is_and_updates_follow_it_at_once(fleet, client, browsers):
    job, other = (client.run(SLEEP, folder=None, name=name) for name in ("the first", "the other"))
    wait_for(lambda: client.status(job.id).state == "running")
    open_job(browsers, fleet, job)
    for browser in browsers:
        browser.shows("#jobs", "the other")
        browser.shows("#links", "Links between")
        assert browser.is_on_screen("#job h2")
        browser.execute_script("scrollTo(0, document.body.scrollHeight)")
    with stopped(fleet):
        for browser in browsers:
            browser.shows("#stale", "out of date", PROMPTLY)
            assert browser.is_on_screen("#stale .alert")
            browser.one(f"#jobs a[href='#{other.id}']").send_keys(Keys.ENTER)
            browser.shows("#job h2", "the other")
            assert browser.is_on_screen("#job h2") and job.id not in browser.texts("#job")[0]
        for browser in browsers:
            browser.shows("#problems", "does not answer")
    client.cancel(other.id, force=True)
    for browser in browsers:
        browser.shows("#job .badge", "cancelled", PROMPTLY)
        wait_for(lambda: not browser.texts("#alerts .alert"), PROMPTLY)  # noqa: B023


def test_signing_out_holds_offline_and_a_paused_tab_loses_its_jobs_with_its_token(fleet, client, browsers):
    job, token = client.run(SLEEP, folder=None, name="confidential"), fleet.token("leaver")
    open_job(browsers, fleet, job, token)
    for browser in browsers:
        browser.set_network_conditions(offline=True, latency=0, throughput=0)
        browser.one("#sign-out").send_keys(Keys.ENTER)
        browser.shows("#problems", "not signed out yet")
        assert "confidential" not in browser.page_source
        browser.get("about:blank")
        browser.delete_network_conditions()
        browser.get(fleet.url)
        browser.one("#sign-in:not([hidden])")
        assert not browser.get_cookies()
        browser.get("about:blank")
    open_job(browsers, fleet, job, token)
    for browser in browsers:
        browser.one("#pause").send_keys(Keys.ENTER)
        browser.shows("#stale", "paused")
    Tokens(fleet.state.path).revoke("leaver")
    for browser in browsers:
        browser.one("#sign-in:not([hidden])")
        assert "confidential" not in browser.page_source


def test_jobs_go_by_linked_names_and_a_preempted_one_counts_its_wait_anew(fleet, client, browsers):
    meek = client.run(SLEEP, folder=None, name="meek", scheduling={"devices": 2, "preemptible": True})
    wait_for(lambda: client.status(meek.id).state == "running")
    open_job(browsers, fleet, None)
    for browser in browsers:
        assert browser.current_url == f"{fleet.url}#{meek.id}"
    time.sleep(max(0, meek.submitted_at + 6 - time.time()))
    bold = client.run(["sleep", "601"], folder=None, scheduling={"devices": 2, "priority": 5})
    wait_for(lambda: bold.id in client.status(meek.id).reason and client.status(meek.id).state == "queued")
    queued_at = client.status(meek.id).queued_at
    assert queued_at > bold.submitted_at
    for browser in browsers:
        for place in ("#jobs .reason", "#job .reason", "#log", "#devices .holders"):
            browser.shows(f"{place} a[href='#{bold.id}']", "sleep 601")
        assert bold.id not in browser.texts("main")[0]
        waited = browser.texts("#details p")[0].partition("waiting ")[2].split()[0]
        assert int(waited) <= time.time() - queued_at + 1


def test_the_reader_keeps_their_place_in_a_live_log_and_their_focus_in_a_changing_list(fleet, client, browsers):
    script = "import time\nfor n in range(10**6): print(f'\\x1b[1;32mline\\x1b[0m {n}'); time.sleep(0.003 * (n > 1200))"
    job = client.run([sys.executable, "-c", script], folder=None, name="talker", scheduling={"devices": 2})
    last = client.run(SLEEP, folder=None, name="last in line")
    open_job(browsers, fleet, job)
    top_line = "const log = document.querySelector('.log'); return [log.scrollTop, log.children[100].textContent]"
    places = []
    for browser in browsers:
        wait_for(lambda: len(browser.texts(".log div")) > 900)  # noqa: B023
        assert not any("\x1b" in line or "[0m" in line for line in browser.texts(".log div"))
        browser.execute_script("document.querySelector('.log').scrollTop = 1800")
        places.append(browser.execute_script(top_line))
        browser.execute_script("arguments[0].focus()", browser.one(f"#jobs a[data-key='row {last.id}']"))
    for number in range(7):
        client.run(SLEEP, folder=None, name=f"pushy {number}", scheduling={"priority": 1})
    for browser, place in zip(browsers, places, strict=True):
        browser.shows("#jobs", "pushy 5")
        browser.shows("#log .unseen", "new lines")
        assert browser.execute_script(top_line) == place
        assert browser.switch_to.active_element.text == "last in line"
        browser.execute_script("document.querySelector('.log').scrollTop = 1e9")
        wait_for(lambda: browser.execute_script(top_line)[1] != place[1])  # noqa: B023
