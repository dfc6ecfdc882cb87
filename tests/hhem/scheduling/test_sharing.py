"""Priorities, quotas and turns, which hold under every policy."""

from dataclasses import replace

import pytest

from tests.hhem.scheduling.fleets import (
    A100,
    POLICIES,
    V100,
    ask,
    elastic,
    every_policy,
    fleet,
    play,
    rigid,
    script,
    shapes,
)
from uniorch.core.scheduling import Pool, Quota

HALVES = {("red", "a100"): Quota(5), ("blue", "a100"): Quota(5)}


def stream(count, every_seconds, **fields):
    """One-device jobs that overlap, so that eight devices are never free together."""
    return [rigid(f"small{i}", arrival=i * every_seconds, steps=3.5 * every_seconds, **fields) for i in range(count)]


@pytest.mark.parametrize("policy", [name for name in POLICIES if name != "fifo"])
@pytest.mark.parametrize("preemptible", [True, False])
def test_a_waiting_large_job_delays_no_job_of_another_chip(policy, preemptible):
    running = script("running", held={Pool("a100-0", "a100"): 1})
    large = rigid("large", 8, preemptible=preemptible)
    other = rigid("other", 2, V100, arrival=1, preemptible=preemptible)
    decision = ask(policy, fleet(a100=8, v100=4), running, large, other, now=2)
    assert set(decision.allocations) == {"running", "other"}
    assert "a100" in decision.reasons["large"] or "booked" in decision.reasons["large"]


@every_policy
def test_a_large_job_starts_despite_a_stream_of_small_ones_that_cannot_be_preempted(policy):
    large = rigid("large", 8, arrival=250, preemptible=False)
    runs = play(policy, fleet(a100=8), [large, *stream(30, 100, preemptible=False)], hide_sizes=True)
    assert runs["large"].spans[0].start_seconds == pytest.approx(550)


@pytest.mark.parametrize("hide_sizes", [False, True])
def test_hhem_ends_a_large_job_despite_a_stream_of_short_ones(hide_sizes):
    large = rigid("large", 8, arrival=1000, steps=8 * 7200)
    runs = play("hhem", fleet(a100=8), [large, *stream(300, 600)], hide_sizes=hide_sizes)
    assert runs["large"].finish_seconds < runs["small299"].job.arrival_seconds


@every_policy
def test_of_two_teams_that_each_want_more_than_their_share_one_runs(policy):
    jobs = rigid("r", 6, team="red"), rigid("b", 6, team="blue")
    decision = ask(policy, fleet(a100=10), *jobs, quotas=HALVES)
    assert list(shapes(decision).values()) == [{"a100": 6}]


@every_policy
def test_a_team_reclaims_its_share_from_a_borrower_of_any_priority(policy):
    capacity = fleet(a100=10)
    borrower = elastic("borrower", speeds=A100, team="red", priority=9, steps=100)
    assert shapes(ask(policy, capacity, borrower, quotas=HALVES)) == {"borrower": {"a100": 10}}
    owner = rigid("owner", 5, team="blue", steps=1e6)
    decision = ask(policy, capacity, replace(borrower, held=capacity), owner, quotas=HALVES)
    assert shapes(decision) == {"borrower": {"a100": 5}, "owner": {"a100": 5}}


@every_policy
def test_a_job_within_its_share_is_safe_from_higher_priorities(policy):
    owner = rigid("owner", 4, team="blue", held={Pool("a100-1", "a100"): 4})
    decision = ask(policy, fleet(a100=10), owner, rigid("urgent", 8, team="red", priority=9), quotas=HALVES)
    assert decision.allocations == {"owner": owner.held}


@every_policy
def test_a_limit_holds_up_only_its_team(policy):
    jobs = [rigid(f"r{i}", 2, team="red", arrival=i) for i in range(3)]
    jobs += [rigid("huge", 5, team="red"), rigid("b", 2, team="blue", arrival=5)]
    decision = ask(policy, fleet(a100=10), *jobs, now=5, quotas={("red", "a100"): Quota(limit=4)})
    assert set(decision.allocations) == {"r0", "r1", "b"}
    assert decision.reasons["r2"] == "needs 2 a100, but the quota of team 'red' is limited to 4 a100 (it uses 4)"


@every_policy
def test_a_higher_priority_preempts_only_if_it_then_fits(policy):
    low = rigid("low", 4, held={Pool("a100-0", "a100"): 4})
    fixed = script("fixed", 2, held={Pool("a100-1", "a100"): 2})
    blocked = ask(policy, fleet(a100=8), low, fixed, rigid("urgent", 8, priority=1))
    assert blocked.allocations == {"low": low.held, "fixed": fixed.held}
    assert blocked.reasons == {"urgent": "needs 8 a100; free: 2 a100; ahead of it: low, fixed"}
    assert set(ask(policy, fleet(a100=8), low, fixed, rigid("urgent", 6, priority=1)).allocations) == {
        "fixed",
        "urgent",
    }


@every_policy
def test_a_higher_priority_takes_idle_devices_first(policy):
    low = rigid("low", 3, held={Pool("a100-0", "a100"): 3})
    decision = ask(policy, fleet(a100=8), low, rigid("urgent", 4, priority=1))
    assert decision.allocations == {"low": low.held, "urgent": {Pool("a100-1", "a100"): 4}}


@every_policy
def test_a_job_that_can_never_run_says_so_and_holds_up_nobody(policy):
    decision = ask(policy, fleet(a100=4), script("huge", 9), script("small", arrival=1), now=1)
    assert list(decision.allocations) == ["small"]
    assert decision.reasons == {"huge": "needs 9 a100, but the fleet has 4 a100"}


@every_policy
@pytest.mark.parametrize("make", [rigid, script])
def test_equal_jobs_start_in_order_of_arrival(policy, make):
    jobs = [make(name, arrival=-index) for index, name in enumerate("dcba")]
    assert set(ask(policy, fleet(a100=2), *jobs).allocations) == {"a", "b"}


@every_policy
def test_a_lone_elastic_job_gets_what_it_can_use(policy):
    expected = {"a100": 8} if policy in ("fifo", "gavel", "zhou") else {"a100": 8, "v100": 6}
    assert shapes(ask(policy, fleet(a100=8, v100=6), elastic("lone"))) == {"lone": expected}


@every_policy
def test_a_job_runs_that_fits_on_a_mix_only(policy):
    job = elastic("large", least={"a100": 4, "v100": 8})
    assert shapes(ask(policy, fleet(a100=3, v100=2), job)) == {"large": {"a100": 3, "v100": 2}}


@pytest.mark.parametrize("policy", ["hhem", "hare", "hadar", "fifo", "gavel"])
def test_a_job_moves_only_if_that_repays_its_restart(policy):
    job = rigid("j", speeds=A100 | V100, held={Pool("v100-0", "v100"): 1}, restart_seconds=10)
    capacity = fleet(a100=1, v100=1)
    assert shapes(ask(policy, capacity, replace(job, remaining_steps=6))) == {"j": {"v100": 1}}
    assert shapes(ask(policy, capacity, replace(job, remaining_steps=8))) == {"j": {"a100": 1}}


@every_policy
@pytest.mark.parametrize("preemptible", [True, False])
def test_a_reason_names_no_job_of_another_team(policy, preemptible):
    running = script("red-running", 3, team="red", held={Pool("a100-0", "a100"): 3})
    large = rigid("red-large", 4, team="red", preemptible=preemptible)
    theirs = [rigid(f"blue{n}", n, team="blue", arrival=n, preemptible=preemptible) for n in (1, 2)]
    reasons = ask(policy, fleet(a100=4), running, large, *theirs, now=5).reasons
    assert "blue2" in reasons
    assert not [reason for name, reason in reasons.items() if ("red" if "blue" in name else "blue") in reason]
