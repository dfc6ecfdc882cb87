"""Admission rules, and the ways in which a job might get around "at most 8 H100"."""

import asyncio
import json

import pytest

from tests.gateway.rig import refusal, rig_in

TRAINING = {"model": "org/model", "data": "/data.txt", "global_batch_size": 8}


def rules(*each):
    return json.dumps({"filters": [{"admission": {"rules": each}}]})


AT_MOST_8 = rules({"when": "team == 'vision'", "require": "team_devices('H100') <= 8", "message": "8 H100 at most"})


def script(**scheduling):
    return {"script": {"name": "probe", "command": ["python", "a.py"], "scheduling": scheduling}}


def training(**fields):
    return {"job": {**TRAINING, **fields}}


def laid_out(count, **scheduling):
    replicas = [{"samples": 1, "stages": [{"devices": [f"dgx/{index}"]}]} for index in range(count)]
    return training(replica_layout=replicas, global_batch_size=count, scheduling=scheduling)


async def admitted(call):
    try:
        return bool(await call)
    except Exception as error:
        assert error.code().name == "PERMISSION_DENIED", error
        return False


async def test_a_job_counts_as_the_most_that_it_could_ever_take(tmp_path):
    cases = [
        (script(), True),
        (script(devices=8), True),
        (script(devices=9), False),
        (script(devices=9, chips=["a100-80gb"]), True),
        (script(devices=9, chips=["a100-80gb", " H100 "]), False),
        (script(devices=9, chips=["h100-pcie"]), False),
        (script(devices=9, chips=["h1000"]), True),
        (script(min_devices=1), False),
        (script(min_devices=1, devices=9), False),
        (training(), False),
        (training(scheduling={"chips": ["cpu"]}), True),
        (training(scheduling={"devices": 8, "min_devices": 2}), True),
        (training(even_layout={"dp": 2, "pp": 2, "tp": 2}), True),
        (training(even_layout={"dp": 3, "pp": 3}), False),
        (laid_out(8), True),
        (laid_out(9), False),
        (laid_out(9, chips=["a100"]), True),
    ]
    async with rig_in(tmp_path, AT_MOST_8) as rig:
        ann = rig.caller()
        for fields, expected in cases:
            rig.hhem.jobs.clear()
            assert await admitted(ann("SubmitJob", **fields)) == expected, fields
        message = await refusal(ann("SubmitJob", **training()), "PERMISSION_DENIED")
        assert "8 H100 at most" in message and "any number of devices of any chip" in message


async def test_the_rule_follows_the_jobs_team(tmp_path):
    async with rig_in(tmp_path, AT_MOST_8) as rig:
        big = script(devices=9)
        assert not await admitted(rig.caller("root", "ops", "admin")("SubmitJob", team=" Vision", **big))
        assert not await admitted(rig.caller("ann", "vision")("SubmitJob", team="speech", **big))
        assert await admitted(rig.caller("bob", "speech")("SubmitJob", **big))


async def test_jobs_that_arrive_together_count_each_other(tmp_path):
    async with rig_in(tmp_path, AT_MOST_8) as rig:
        users = [rig.caller(f"user{number}") for number in range(10)]
        results = await asyncio.gather(*(admitted(each("SubmitJob", **script(devices=3))) for each in users))
        assert sum(results) == len(rig.hhem.jobs) == 2


@pytest.mark.parametrize(
    ("rule", "fields", "other"),
    [
        ("job.priority <= 0 || role == 'admin'", script(), script(priority=1)),
        ("job.budget_seconds <= 7200", script(time_budget="2h"), script()),
        ("job.preemptible", training(), script()),
        ("job.is_script || job.model.startsWith('org/')", training(), training(model="other/model")),
        ("'a.py' in job.command && job.name.matches('^pro')", script(), training()),
        ("job_devices('a100') == 0 && 'cpu' in job.chips", script(chips=["cpu"]), script(chips=["cpu", "a100-40gb"])),
        ("team_jobs() <= 1 && user == 'ann' && now.getFullYear() > 2020", script(), script()),
        ("team_devices() <= 4", script(devices=3), script(devices=2)),
        ("8 / job.priority > 0", script(priority=1), script(priority=0)),
        ("job.command[0] != 'rm'", script(), training()),
    ],
)
async def test_what_a_rule_can_ask_and_that_an_error_refuses(tmp_path, rule, fields, other):
    async with rig_in(tmp_path, rules({"require": rule})) as rig:
        ann = rig.caller()
        assert await admitted(ann("SubmitJob", **fields))
        assert rule in await refusal(ann("SubmitJob", **other), "PERMISSION_DENIED")
