"""Priorities, quotas, elasticity and every policy, with real jobs."""

import copy

import pytest
import torch

from tests.fleet.gated import finish, gated
from tests.support.commands import wait_for
from tests.support.fleet import HEAD, running
from tests.support.jobs import job_settings, read_metrics, write_json
from tests.support.reference import train_plainly
from tests.support.tasks import mean_loss, regression, task_settings
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.host.plugin_loader import Plugins
from uniorch.core.scheduling import policies
from uniorch.sdk import InputError, JobStatus, Saved
from uniorch.train.checkpoint.dcp import SavedTensors


def until(path):
    return ["sh", "-c", 'while [ ! -e "$0" ]; do sleep 0.1; done', path]


def test_a_borrower_saves_and_shrinks_for_the_owner_of_the_share_and_then_grows_back(tmp_path, gate):
    teams = [{"name": "NLP", "quota": {"cpu": 1}}, {"name": "vision", "quota": {"CPU": {"share": 1, "limit": 1}}}]
    with running(tmp_path, "all", options=["--teams", write_json(tmp_path / "t.json", {"teams": teams})]) as fleet:
        nlp, vision = (fleet.client(fleet.token("someone", team)) for team in ("nlp", "vision"))
        with pytest.raises(InputError, match="may hold at most 1 cpu"):
            vision.run(["true"], folder=None, scheduling={"devices": 2})
        settings = gated(gate, checkpoint_every=0)
        job = nlp.submit(settings, tmp_path / "out")
        wait_for(lambda: nlp.status(job.id).step)
        assert [(each.team, each.used) for each in nlp.quotas()] == [("nlp", 2), ("vision", 0)]

        claim, beyond = (vision.run(until(tmp_path / "done"), folder=None) for _ in "12")
        wait_for(lambda: vision.status(claim.id).state == nlp.status(job.id).state == "running")
        shrunk = nlp.status(job.id)
        assert (len(shrunk.devices), shrunk.preemptions) == (1, 1)
        wait_for(lambda: "quota of team" in vision.why(beyond.id))

        vision.cancel(beyond.id)
        (tmp_path / "done").touch()
        wait_for(lambda: len(nlp.status(job.id).workers) == 2)
        final = finish(nlp, job, gate, settings)
        assert not final.failures
        steps = [
            event.step
            for event in nlp.logs(job.id)
            if not isinstance(event, JobStatus | Saved) and hasattr(event, "loss")
        ]
        assert steps == list(range(1, 301))  # It saved each time, so no step ran twice.


def test_a_higher_priority_preempts_only_what_allows_it_and_a_script_gets_to_save(tmp_path):
    saver = [
        "sh",
        "-c",
        'trap "touch saved; exit" TERM; [ -e saved ] || { touch "$0"; sleep 100 & wait; }',
        tmp_path / "up",
    ]
    with running(tmp_path, "all") as fleet:
        client = fleet.client()
        steady = client.run(until(tmp_path / "done"), folder=None)
        meek = client.run(saver, folder=None, scheduling={"preemptible": True})
        wait_for(lambda: (tmp_path / "up").exists() and client.status(meek.id).state == "running")
        wide = client.run(["true"], folder=None, scheduling={"priority": 5, "devices": 2})
        wait_for(lambda: client.status(wide.id).reason)
        assert client.status(meek.id).state == "running"  # Its device alone would be of no use.
        client.cancel(wide.id)
        assert client.wait(client.run(["true"], folder=None, scheduling={"priority": 5}).id).state == "succeeded"
        final = client.wait(meek.id)
        assert (final.state, final.attempt, final.preemptions, final.failures) == ("succeeded", 2, 1, ())
        assert client.status(steady.id).attempt == 1


@pytest.mark.parametrize("policy", sorted(policies(Plugins.installed()).keys() - {"hhem", "hadar-e"}))
def test_every_policy_drives_real_jobs(tmp_path, policy):
    with running(tmp_path, "all", options=["--policy", policy]) as fleet:
        client = fleet.client()
        jobs = [client.run(["true"], folder=None) for _ in "12"]
        assert [client.wait(job.id).state for job in jobs] == ["succeeded"] * 2


def test_hadar_e_forks_a_job_that_allows_it_and_averages_the_copies(tmp_path):
    settings = {**task_settings(), "steps": 12, "scheduling": {"fork": True}}
    with running(tmp_path, *HEAD, options=["--policy", "hadar-e"]) as fleet:
        fleet.join(a=1, b=1)
        client, output = fleet.client(), OutputFolder(tmp_path / "out")
        final = client.wait(client.submit(settings, output.path).id)
    assert (final.state, final.saved_step) == ("succeeded", 12), final.error
    rows = read_metrics(output.path)
    assert [row["step"] for row in rows] == list(range(1, 13))
    stretches = [[row["step"] - 1 for row in rows if row.get("copy") == index] for index in (None, 0, 1)]
    assert all(stretches)

    def trained(task, steps):
        train_plainly({**settings, "steps": len(steps)}, task.model, lambda index: mean_loss(task, steps[index]))
        return task

    torch.manual_seed(0)
    start, forked = trained(regression(), stretches[0]), len(stretches[1] + stretches[2])
    expected = sum(trained(copy.deepcopy(start), own).model.head.weight * len(own) / forked for own in stretches[1:])
    torch.testing.assert_close(SavedTensors(output.checkpoint(12)).tensor("weight/head.weight"), expected)
    assert not output.copies.exists()


def test_an_allocation_that_cannot_be_planned_is_rolled_back(tmp_path):
    with running(tmp_path, *HEAD) as fleet:
        fleet.join(a=1, b=1, pair=2)
        client = fleet.client()
        client.drain("pair")
        job = client.submit(job_settings(tmp_path, layout={"tp": 2}), tmp_path / "out")
        wait_for(lambda: "cannot be planned on the devices that are up" in client.why(job.id))
        assert {device for event in client.logs(job.id) for device in event.devices} == {"a/0", "b/0"}
        assert client.status(job.id).attempt == 0
        client.undrain("pair")
        assert wait_for(lambda: client.status(job.id).plan).ranks.keys() == {"pair/0", "pair/1"}
