"""The filters' file: what it may look like, what is said of mistakes, and reloading it under load."""

import asyncio
import logging
import re
from pathlib import Path

import pytest

from tests.gateway.rig import next_line, refusal, rig_in, until
from uniorch.core.errors import InputError
from uniorch.core.host.plugin_loader import Plugins
from uniorch.gateway.chain import Chain

DEFAULTS = ["audit", "rate_limit", "size_limit"]


def chain_of(folder, text, encoding="utf-8"):
    (path := folder / "filters.yaml").write_bytes(text.encode(encoding))
    return Chain(Plugins.installed(), folder, path)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("filters:", DEFAULTS),
        ("filters: [{route: {to: 'head:1'}}]", [*DEFAULTS, "route"]),
        ("filters: [size_limit, audit]", ["rate_limit", "size_limit", "audit"]),
        ("filters: [{audit: {enabled: false}}]", DEFAULTS[1:]),
        ("filters: [{rate_limit: {teams: vision}}]", [*DEFAULTS, "rate_limit"]),
        (
            "\ufeffFilters:\r\n\r\n- Size-Limit:\r\n    Methods: getjob, ListJobs\r\n- AUDIT:\r\n",
            [*DEFAULTS[1:], "size_limit", "audit"],
        ),
    ],
)
def test_the_default_filters_come_first_unless_the_file_replaces_them(tmp_path, text, names):
    assert chain_of(tmp_path, text).names == names


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("- rate_limt", r":2: filters\[0\].rate_limt: unknown key; did you mean 'rate_limit'"),
        ("- rate_limit:\n    calls_per_secnd: 5", r":3: .*did you mean 'calls_per_second'"),
        ("- rate_limit:\n  burst: 5", r":2: .*indent its options further"),
        ("- size_limit: {request_kib: 0}", r":2: .*request_kib: should be greater"),
        ("- size_limit: {methods: [SubmitJobs]}", r"no method 'SubmitJobs'; did you mean 'SubmitJob'"),
        ("- route: {to: head}", r"to: 'head' is not an address"),
        ("- audit: {path: no/such/folder/log}", r"filter 'audit' cannot start: .*no/such/folder"),
        ("- admission:\n    rules:\n    - require: job.devices <=", r":4: .*require: .*column 15"),
        ("- admission:\n    rules:\n    - require: job.devises <= 8", r":4: .*undeclared reference to 'job.devises'"),
        ("- admission:\n    rules:\n    - require: team == 8", r":4: .*no matching overload"),
        ("- admission:\n    rules:\n    - require: job.devices", r":4: .*should be true or false"),
        ("format_version: 2", r":2: format_version: is 2.*upgrade"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, lines, message):
    with pytest.raises(InputError, match=message):
        chain_of(tmp_path, f"filters:\n{lines}\n")


def test_a_file_that_was_named_must_exist(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        Chain(Plugins.installed(), tmp_path, tmp_path / "missing.yaml")


def test_the_manuals_examples_load(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/gateway.md").read_text()
    examples = re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL)
    assert examples
    for example in examples:
        assert chain_of(tmp_path, example).names != DEFAULTS


async def test_a_reload_drops_no_call_and_a_bad_file_changes_nothing(tmp_path, caplog):
    caplog.set_level(logging.INFO, "uniorch")
    config = "filters: [{rate_limit: {calls_per_second: 1000000}}, {size_limit: {request_kib: %s}}]"
    async with rig_in(tmp_path, config % 100) as rig:
        ann, big = rig.caller(), "x" * 5000
        stream = ann("WatchJob", job_id=big)
        assert await next_line(stream) == "started"
        answered = []

        async def keep_calling():
            while True:
                answered.append(await ann("GetJob"))

        load = [asyncio.ensure_future(keep_calling()) for _ in range(4)]
        rig.configure(config % 1)
        await until(lambda: "reloaded" in caplog.text)
        await refusal(ann("GetJob", job_id=big), "RESOURCE_EXHAUSTED")
        rig.configure(config % "many")
        await until(lambda: "gateway.yaml:1: filters[1].size_limit.request_kib" in caplog.text)
        await refusal(ann("GetJob", job_id=big), "RESOURCE_EXHAUSTED")
        (tmp_path / "gateway.yaml").unlink()
        await until(lambda: "no such file" in caplog.text)
        await refusal(ann("GetJob", job_id=big), "RESOURCE_EXHAUSTED")

        assert len(answered) > 4 and not any(task.done() for task in load)
        for task in load:
            task.cancel()
        rig.hhem.lines.put_nowait("still here")
        assert await next_line(stream) == "still here"


async def test_a_reload_keeps_what_an_unchanged_filter_has_counted(tmp_path, caplog):
    caplog.set_level(logging.INFO, "uniorch")
    limit = "filters:\n- rate_limit: {calls_per_second: 0.001}\n"
    async with rig_in(tmp_path, limit) as rig:
        await (ann := rig.caller())("GetJob")
        rig.configure(limit + "- size_limit\n")
        await until(lambda: "reloaded" in caplog.text)
        await refusal(ann("GetJob"), "RESOURCE_EXHAUSTED")
