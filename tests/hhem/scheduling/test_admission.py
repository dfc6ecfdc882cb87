"""Admission to a fleet of described chips."""

import re

import pytest

from benchmarks.fleets import PLUGINS, llama, node
from tests.support.jobs import write_json
from uniorch.core.cluster import ClusterFile
from uniorch.core.errors import InputError
from uniorch.core.family import model_families
from uniorch.core.formats.hub import read_config
from uniorch.core.job import Job
from uniorch.core.resources import Script
from uniorch.core.status import JobStatus
from uniorch.hhem.cost.builder import CostModelBuilder, JobFacts
from uniorch.hhem.cost.factors import FactorFile
from uniorch.hhem.cost.model_shape import shape_of
from uniorch.hhem.errands import Errands
from uniorch.hhem.scheduling.admission import Admission
from uniorch.hhem.state.entry import Entry
from uniorch.hhem.state.fleet import Fleet
from uniorch.hhem.state.store import JobStore, Record
from uniorch.hhem.state.teams import Teams
from uniorch.rpc.channels import AgentAccess


@pytest.fixture
def admission(tmp_path):
    cost_models = CostModelBuilder(PLUGINS, FactorFile(tmp_path / "factors.json", lasting_nodes=True))
    fleet = Fleet(None, JobStore(tmp_path / "jobs.sqlite"))
    nodes = [node("a", "a100-80gb", 4, gbps=400), node("v", "v100-32gb", 8, gbps=400), node("c", "cpu", 2)]
    for each in cost_models.catalogue().described(ClusterFile.model_validate({"nodes": nodes}).nodes, ""):
        fleet.register(each, AgentAccess("127.0.0.1:1", "token"), "127.0.0.1")
    return Admission(fleet, cost_models, Errands())


def job(folder, steps=1000, layers=8, **scheduling):
    write_json(folder / "config.json", llama(layers, 4096))
    settings = {"model": str(folder), "global_batch_size": 32, "sequence_length": 2048, "steps": steps}
    return Job.from_dict({**settings, "scheduling": scheduling})


def facts_of(work):
    return JobFacts(shape_of(work, read_config(work), model_families(PLUGINS))) if isinstance(work, Job) else JobFacts()


def admit(admission, work, limits, steps):
    return admission.admit("nlp", work, facts_of(work), limits, steps)


async def test_each_remedy_that_a_refused_time_budget_names_is_admitted(admission, tmp_path):
    asked = {"devices": 2, "chips": "V100", "time_budget": "20m"}
    with pytest.raises(InputError, match="time_budget: 1,000 steps are predicted to take") as refusal:
        await admit(admission, job(tmp_path, **asked), {}, 1000)
    remedies = r"time_budget of ([\d:]+), or with steps: (\d+), or with no bound on devices"
    budget, steps = re.search(remedies, str(refusal.value)).groups()
    await admit(admission, job(tmp_path, **{**asked, "time_budget": budget}), {}, 1000)
    await admit(admission, job(tmp_path, int(steps), **asked), {}, int(steps))
    await admit(admission, job(tmp_path, time_budget="20m"), {}, 1000)
    with pytest.raises(InputError, match="time_budget"):
        await admit(admission, job(tmp_path, int(steps) + 1, **asked), {}, int(steps) + 1)


async def test_a_large_model_needs_more_of_a_smaller_chip_and_is_refused_within_a_tight_quota(admission, tmp_path):
    large = job(tmp_path, layers=32, chips=["a100", "v100"])
    await admit(admission, large, {}, 1000)
    needs = await admission.needs("nlp", large, facts_of(large))
    assert 1 < needs.least["a100-80gb"] < needs.least["v100-32gb"] <= 8
    assert needs.rates["a100-80gb"] > 2 * needs.rates["v100-32gb"]
    with pytest.raises(InputError, match="does not fit in memory"):
        await admit(admission, large, {"a100-80gb": 1, "v100-32gb": 0}, 1000)


async def test_a_script_stays_on_one_type_of_accelerator_unless_it_asks(admission):
    async def needs(**scheduling):
        script = Script(command=["true"], scheduling=scheduling)
        await admit(admission, script, {}, 0)
        return admission.known_needs(Entry(script, False, Record(JobStatus("a", "", "queued"))))

    assert (await needs()).rates.keys() == {"a100-80gb", "v100-32gb"}
    assert (await needs(chips=["cpu"])).rates.keys() == {"cpu"}
    assert (await needs(devices=12, mixed=True)).mixed
    with pytest.raises(InputError, match="ask for at most 8, or allow mixed"):
        await needs(devices=12)


def test_a_teams_file_that_turns_bad_leaves_the_old_quotas_in_force(tmp_path, caplog):
    (path := tmp_path / "teams.yaml").write_text("teams:\n  - name: nlp\n    quota: {h100: {share: 2, limit: 4}}\n")
    teams = Teams(path, required=True)
    path.write_text("teams:\n  - name: nlp\n    quota: {h100: {share: 8, limit: 4}}\n")
    teams.refresh()
    assert teams.limits("nlp") == {"h100": 4}
    assert "teams.yaml:3: teams[0].quota.h100: the share of 8 is above" in caplog.text
    with pytest.raises(InputError, match="share of 8"):
        Teams(path, required=True)
