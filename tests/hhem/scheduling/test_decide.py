"""What ``decide`` makes of other people's policies, and the arithmetic that all policies share."""

import re
from pathlib import Path

import pytest

from tests.hhem.scheduling.fleets import A100, V100, ask, elastic, fleet, rigid, script
from uniorch.core.errors import UniOrchError
from uniorch.core.host.plugin_loader import Plugins
from uniorch.core.scheduling import Decision, Policy, Pool, Quota, policies
from uniorch.core.shapes import steps_per_second

FAST, SLOW = Pool("a100-0", "a100"), Pool("v100-0", "v100")


class Scripted(Policy):
    name = "theirs"

    def __init__(self, answer):
        self.answer = answer

    def decide(self, snapshot):
        if isinstance(self.answer, Exception):
            raise self.answer
        return self.answer


def test_the_built_in_policies_are_plugins():
    assert list(policies(Plugins.installed())) == ["hhem", "zhou", "hare", "hlas", "hadar", "hadar-e", "fifo", "gavel"]


def test_the_policy_in_the_manual_works():
    manual, names = (Path(__file__).parents[3] / "docs" / "policies.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], names)
    (policy,) = names["uniorch_policies"]()
    assert ask(policy, fleet(a100=1), rigid("light"), rigid("heavy", weight=2)).allocations == {"heavy": {FAST: 1}}


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        (KeyError("oops"), "KeyError"),
        (None, "not a Decision"),
        (Decision(None), "TypeError"),
        (Decision({"nobody": {FAST: 1}}), "no job 'nobody'"),
        (Decision({"two": {FAST: 1}}), "cannot run on"),
        (Decision({"two": {FAST: 1, SLOW: 1}}), "cannot run on"),
        (Decision({"two": {FAST: 2.0}}), "not a positive count"),
        (Decision({"two": {Pool("nowhere", "a100"): 2}}), "has only 0"),
        (Decision({"two": {FAST: 2}, "any": {FAST: 3}}), "has only 4 a100"),
        (Decision({"any": {SLOW: 2}}), "cannot run on"),
        (Decision({"pinned": {FAST: 1}}), "cannot run on"),
        (Decision({"two": {FAST: 2, SLOW: 2}}, forked=frozenset({"two"})), "not agreed"),
        (Decision({}, review_seconds=float("nan")), "review_seconds"),
    ],
)
def test_a_faulty_policy_is_named(answer, problem):
    jobs = rigid("two", 2, A100 | V100), elastic("any", least={"v100": 3}), rigid("pinned", 1, V100, pinned={SLOW: 1})
    with pytest.raises(UniOrchError, match=f"policy 'theirs' .*{problem}"):
        ask(Scripted(answer), fleet(a100=4, v100=4), *jobs)


def test_a_policy_need_not_know_of_limits_or_of_jobs_that_cannot_be_preempted():
    jobs = script("fixed", 3, held={FAST: 3}), rigid("over", 2), rigid("red", 2, V100, team="red"), rigid("ok", 1, V100)
    answer = Decision({"over": {FAST: 2}, "red": {SLOW: 2}, "ok": {SLOW: 1}})
    decision = ask(Scripted(answer), fleet(a100=4, v100=4), *jobs, quotas={("red", "v100"): Quota(limit=2)})
    assert decision.allocations == {"fixed": {FAST: 3}, "red": {SLOW: 2}, "ok": {SLOW: 1}}
    answer = Decision({"red": {SLOW: 2}, "red2": {SLOW: 2}})
    jobs += (rigid("red2", 2, V100, team="red"),)
    decision = ask(Scripted(answer), fleet(a100=4, v100=4), *jobs, quotas={("red", "v100"): Quota(limit=2)})
    assert set(decision.allocations) == {"fixed", "red"}
    assert "quota of team 'red'" in decision.reasons["red2"]


def test_speeds_between_beyond_and_across_kinds():
    speeds = {"a100": {1: 10.0, 4: 28.0}, "v100": {1: 4.0}}
    job = elastic("j", speeds=speeds)
    assert steps_per_second(job, {FAST: 2}) == 16
    assert steps_per_second(job, {FAST: 8}) == 56
    assert steps_per_second(job, {FAST: 3, SLOW: 1}) == 3 * 7 + 4
    assert steps_per_second(elastic("j", speeds=speeds, balanced=False), {FAST: 3, SLOW: 1}) == 16
    assert steps_per_second(job, {FAST: 1, SLOW: 2}, forked=True) == 18
    spread = {FAST: 1, Pool("a100-1", "a100"): 1}
    assert steps_per_second(elastic("j", speeds=speeds, sync_seconds=0.125), spread) == 8
