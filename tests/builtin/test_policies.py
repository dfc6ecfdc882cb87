"""What sets each policy apart."""

import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest

from tests.hhem.scheduling.fleets import (
    A100,
    POLICIES,
    V100,
    ask,
    elastic,
    fleet,
    play,
    random_case,
    rigid,
    script,
    shapes,
)
from uniorch.builtin.policies import hadar, knapsack
from uniorch.builtin.policies.hare import spread_tasks
from uniorch.core.ledger import Ledger
from uniorch.core.scheduling import Pool, Snapshot
from uniorch.hhem.decide import decide

BOTH = A100 | V100
FIRST, SECOND = Pool("a100-0", "a100"), Pool("a100-1", "a100")


def test_hhem_gives_the_fast_chip_to_the_job_that_gains_most_from_it():
    indifferent = rigid("indifferent", speeds={"a100": {1: 1.0}, "v100": {1: 0.9}})
    decision = ask("hhem", fleet(a100=1, v100=1), indifferent, rigid("keen", speeds=BOTH))
    assert shapes(decision) == {"keen": {"a100": 1}, "indifferent": {"v100": 1}}


@pytest.mark.parametrize("policy", ["hhem", "hare"])
def test_a_shorter_or_heavier_job_preempts_if_the_gain_beats_the_restarts(policy):
    running = rigid("running", held={FIRST: 1}, restart_seconds=10)

    def winner(**fields):
        (name,) = ask(policy, fleet(a100=1), running, rigid("new", restart_seconds=10, **fields)).allocations
        return name

    assert [winner(steps=990), winner(steps=900), winner(steps=2000, weight=3)] == ["running", "new", "new"]


def test_hhem_takes_a_job_of_unknown_size_to_be_as_long_as_it_has_run():
    old = rigid("old", steps=None, done_steps=50_000, arrival=-50_000, held={FIRST: 1})
    assert list(ask("hhem", fleet(a100=1), old, rigid("known", steps=10_000)).allocations) == ["known"]
    assert list(ask("hhem", fleet(a100=1), old, rigid("known", steps=200_000)).allocations) == ["old"]


def test_hhem_shrinks_an_elastic_job_on_its_own_devices_and_grows_it_again():
    runs = play("hhem", fleet(a100=8, v100=4), [elastic("long", steps=1e5), rigid("short", 4, arrival=100)])
    before, during, after = (span.allocation for span in runs["long"].spans)
    assert before == after == fleet(a100=8, v100=4)
    assert Counter(during) + Counter(runs["short"].spans[0].allocation) == before


def test_a_node_scores_by_what_it_can_supply_and_then_by_how_idle_it_is():
    capacity = {FIRST: 8, SECOND: 8, Pool("tiny", "a100"): 2}
    busy = script("busy", 4, held={FIRST: 4}), script("less", 2, held={SECOND: 2})
    assert ask("hhem", capacity, *busy, rigid("j", 4)).allocations["j"] == {SECOND: 4}
    assert ask("hhem", capacity, *busy, rigid("j", 2)).allocations["j"] == {Pool("tiny", "a100"): 2}


def random_menu(draw, ledger, jobs):
    made = [rigid(f"j{i}", draw.choice([1, 1, 2, 4]), BOTH) for i in range(jobs)]
    return [
        (job, [knapsack.Option(draw.uniform(1, 4) * job.devices, s) for s in ledger.shapes_of(job, job.devices)])
        for job in made
    ]


def value(menu, chosen):
    return sum(option.value for job, options in menu for option in options if chosen.get(job.id) == option.shape)


def best_by_brute_force(ledger, menu, cost=lambda used: 0):
    best = 0
    for options in itertools.product(*([None, *options] for _, options in menu)):
        used = Counter()
        for option in filter(None, options):
            used.update(option.shape)
        if all(count <= ledger.capacity[kind] for kind, count in used.items()):
            best = max(best, sum(option.value for option in options if option) - cost(used))
    return best


@pytest.mark.parametrize("jobs", range(1, 9))
def test_hhem_and_hadar_choose_as_brute_force_does(jobs):
    ledger = Ledger(Snapshot(0, fleet(a100=6, v100=5), ()))
    menu = random_menu(random.Random(jobs), ledger, jobs)
    costs = hadar.prices(ledger, menu)

    def cost(used):
        return sum(costs[kind][count] for kind, count in used.items())

    chosen = {job.id: shape for job, shape in hadar.choose(ledger, menu, costs)}
    payoff = value(menu, chosen) - cost(sum(map(Counter, chosen.values()), Counter()))
    assert payoff == pytest.approx(best_by_brute_force(ledger, menu, cost))
    knapsack.assign(ledger, menu)
    assert value(menu, ledger.shapes) == pytest.approx(best_by_brute_force(ledger, menu))


def test_the_method_for_large_fleets_comes_near_the_optimum(monkeypatch):
    exact, priced = (Ledger(Snapshot(0, fleet(a100=64, v100=64), ())) for _ in range(2))
    menu = random_menu(random.Random(0), exact, 200)
    knapsack.assign(exact, menu)
    monkeypatch.setattr(knapsack, "MAX_EXACT_CELLS", 0)
    knapsack.assign(priced, menu)
    assert min(priced.room.values()) >= 0
    assert value(menu, priced.shapes) > 0.99 * value(menu, exact.shapes)


def test_zhou_books_by_weight_per_device_time_and_never_preempts():
    jobs = rigid("long", steps=9000), rigid("short", steps=600), rigid("late", arrival=700, steps=60)
    runs = play("zhou", fleet(a100=1), jobs)
    assert {name: [span.start_seconds for span in run.spans] for name, run in runs.items()} == {
        "short": [0],
        "long": [600],
        "late": [9600],
    }


def test_zhou_stays_on_one_server_if_the_network_is_slow():
    assert len(ask("zhou", fleet(a100=8), elastic("j", speeds=A100)).allocations["j"]) == 2
    assert list(ask("zhou", fleet(a100=8), elastic("j", speeds=A100, sync_seconds=1)).allocations["j"].values()) == [4]


def test_hare_gives_each_task_to_the_device_that_ends_it_soonest():
    ledger = Ledger(Snapshot(0, fleet(a100=2, v100=4), ()))
    assert spread_tasks(ledger, elastic("j", 4)) == {"a100": 2}
    assert spread_tasks(ledger, elastic("j", 6)) == {"a100": 2, "v100": 2}


class Unreadable:
    """Any arithmetic or comparison with it raises."""


def test_hlas_cannot_read_sizes():
    for seed in range(20):
        case = random_case(seed)
        hidden = replace(case, jobs=tuple(replace(job, remaining_steps=Unreadable()) for job in case.jobs))
        assert POLICIES["hlas"].decide(hidden) == POLICIES["hlas"].decide(case)


def test_hlas_counts_an_hour_on_a_slow_chip_for_less():
    jobs = [rigid(name, speeds=BOTH, steps=20_000) for name in ("first", "second")]
    slow = [script("fixed", steps=1e6, priority=1), *jobs]
    assert play("hlas", fleet(a100=1), jobs)["second"].spans[0].start_seconds == pytest.approx(3600, abs=2)
    assert play("hlas", fleet(a100=1, v100=1), slow)["second"].spans[0].start_seconds == pytest.approx(9000, abs=2)


def test_hadar_runs_a_job_on_two_chip_types():
    job = rigid("j", 4, BOTH, mixed=True, balanced=False)
    assert shapes(ask("hadar", fleet(a100=3, v100=3), job)) == {"j": {"a100": 3, "v100": 1}}


def test_hadar_e_forks_only_jobs_that_agree_and_only_onto_idle_nodes():
    capacity = fleet(per_node=2, a100=4, v100=2)
    job = rigid("forkable", 2, BOTH, forkable=True)
    alone = ask("hadar-e", capacity, job)
    assert (alone.allocations, alone.forked, alone.review_seconds) == ({"forkable": capacity}, {"forkable"}, 360)
    shared = ask("hadar-e", capacity, replace(job, held=capacity), rigid("plain", 2, BOTH))
    assert shapes(shared) == {"forkable": {"a100": 2, "v100": 2}, "plain": {"a100": 2}}
    assert shared.forked == {"forkable"}


def test_fifo_stops_at_the_first_job_that_does_not_fit():
    decision = ask("fifo", fleet(a100=4), rigid("a", 3), rigid("b", 2, arrival=1), rigid("c", arrival=2), now=2)
    assert list(decision.allocations) == ["a"]
    assert decision.reasons["c"] == "behind b, which came first and does not fit yet"


@pytest.mark.parametrize("rounds", [True, False])
def test_gavel_shares_time_by_weight(rounds):
    runs = play(
        "gavel", fleet(a100=1), [rigid("heavy", steps=36_000, weight=3), rigid("light", steps=1e5)], rounds=rounds
    )
    assert runs["heavy"].finish_seconds == pytest.approx(48_000, rel=0.02)


@pytest.mark.parametrize("policy", ["fifo", "gavel"])
def test_under_gavels_rules_a_new_job_waits_for_a_round_and_for_a_new_plan(policy):
    jobs = [rigid(name, arrival=arrival, steps=9000) for name, arrival in (("a", 0), ("b", 100), ("c", 400))]
    runs = play(policy, fleet(a100=3), jobs, rounds=True)
    assert [run.spans[0].start_seconds for run in runs.values()] == [0, 360, 2520]
    assert [run.spans[0].start_seconds for run in play(policy, fleet(a100=3), jobs).values()] == [0, 100, 400]


def test_a_decision_that_time_alone_can_change_asks_for_a_review():
    snapshot = Snapshot(0, fleet(a100=1), (rigid("a", steps=None), rigid("b", steps=None)))
    for name in ("hhem", "hare", "hlas", "hadar", "gavel"):
        assert decide(POLICIES[name], snapshot).review_seconds
