"""Mirrors, and the plans for fewer and for more devices."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from benchmarks.fleets import cost_model, llama, node, random_small_case
from uniorch.cli.output.terminal import make_console
from uniorch.cli.plan.text import show_plan
from uniorch.core.data_plane.mirrors import twin_of
from uniorch.core.errors import InputError
from uniorch.core.job import Job
from uniorch.core.plan import Plan
from uniorch.hhem.cost.builder import narrowed
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.planning.planner import plan_job
from uniorch.hhem.planning.resize import plan_for_more, plan_for_survivors
from uniorch.rpc.convert import from_message, to_message
from uniorch.v1 import plan_pb2


def costed(nodes, config=None, **job):
    return cost_model(config or llama(8, 2048), nodes, **{"global_batch_size": 48, "sequence_length": 1024, **job})


def planned(nodes, config=None, **job):
    return plan_job(costed(nodes, config, **job), compare=False)


def fatal_pairs(plan, domain=lambda device: device.id):
    """The pairs whose loss leaves no copy of some state."""
    ends = ((plan.devices[rank], plan.devices[holder]) for rank, holder in enumerate(plan.mirrors))
    return {frozenset(map(domain, pair)) for pair in ends}


def assert_sound(cost, plan):
    used = [device for each in plan.replicas for device in each.devices]
    assert sorted(used) == sorted(plan.ranks)
    assert sum(plan.samples) == cost.job.global_batch_size
    for each in plan.replicas:
        assert sum(stage.layers for stage in each.stages) == cost.layers and each.microbatch_size > 0
        for stage in each.stages:
            assert stage.layers >= each.interleave > 0 and len(stage.devices) in cost.shape.tensor_degrees
            assert all(0 < stage.memory_bytes <= cost.devices[name].memory_bytes for name in stage.devices)
    assert len(plan.mirrors) == (len(used) if plan.recovery == "peers" else 0)
    assert all(len(pair) == 2 for pair in fatal_pairs(plan))
    if len({device.node for device in plan.devices}) > 1 and "lack of memory" not in plan.recovery_choice.reason:
        assert all(len(pair) == 2 for pair in fatal_pairs(plan, lambda device: device.node))


def random_job(seed):
    draw = random.Random(seed)
    nodes = [
        node(
            f"n{at}", draw.choice(["a100-40gb", "l40s"]), draw.choice([1, 2]), 1, draw.choice([10, 400]), memory_gb=size
        )
        for at, size in enumerate(draw.choices([8, 12, 40], k=draw.randint(1, 4)))
    ]
    count = sum(each["devices"][0]["count"] for each in nodes)
    grids = [{"dp": dp, "pp": count // dp} for dp in range(1, count + 1) if count % dp == 0]
    job = {"layout": draw.choice(grids), "sharding": draw.choice(["auto", "auto", "optimizer", "full"])}
    return draw, costed(nodes, llama(8, draw.choice([1024, 2048])), **job)


@pytest.mark.parametrize("seed", range(60))
def test_a_plan_stays_sound_while_its_devices_die_one_by_one(seed):
    draw, cost = random_job(seed)
    try:
        plan = plan_job(cost, compare=False, remedies=False)
    except InputError:
        return
    if draw.random() < 0.5:
        plan, job = replace(plan, adaptive=True), cost.job.model_copy(update={"layout": None})
        cost = CostModel(job, cost.shape, cost.nodes)
    while plan:
        assert_sound(cost, plan)
        lost = draw.choice(list(plan.ranks))
        before, plan = plan, plan_for_survivors(cost.with_sharding(plan.sharding), plan, [lost])
        if plan:
            assert plan.ranks.keys() <= before.ranks.keys() - {lost} and plan.adaptive == before.adaptive
            assert before.ranks.keys() - {lost} <= plan.ranks.keys() | {each.device for each in plan.left_out}
        elif len(before.devices) > 1:
            job = cost.job.model_copy(update={"layout": None})
            with pytest.raises(InputError):
                plan_job(CostModel(job, cost.shape, narrowed(cost.nodes, before.ranks.keys() - {lost})), remedies=False)


@pytest.mark.parametrize("layout", [{"dp": 8}, {"dp": 2, "pp": 2, "tp": 2}, {"pp": 8}])
@pytest.mark.parametrize("sharding", ["optimizer", "full"])
def test_devices_and_nodes_mirror_each_other_in_pairs(layout, sharding):
    cost = costed([node("n", "a100-80gb", 2, 4, 800)], layout=layout, sharding=sharding)
    plan = plan_job(cost, compare=False)
    assert_sound(cost, plan)
    assert plan.recovery == "peers" and len(plan.devices) == 8
    assert len(fatal_pairs(plan)) == 4
    assert len(fatal_pairs(plan, lambda device: device.node)) == 2


@pytest.mark.parametrize("seed", range(12))
def test_a_search_gives_sound_mirrors_and_their_true_price(seed):
    cost = random_small_case(seed, most_devices=3, recovery="auto")
    try:
        plan = plan_job(cost, remedies=False)
    except InputError:
        return
    assert_sound(cost, plan)
    if plan.mirrors:
        assert plan.recovery_choice.checkpoint_step_seconds < plan.step_seconds
        plain = plan_job(random_small_case(seed, most_devices=3))
        assert plan.recovery_choice.checkpoint_step_seconds == pytest.approx(plain.step_seconds, rel=0.02)


def test_the_price_is_that_of_the_state_and_of_its_gradients():
    nodes, job = [node("n", "a100-80gb", 1, 2, 1)], {"layout": {"pp": 2, "microbatch_size": 1}}
    plan, plain = planned(nodes, **job), planned(nodes, recovery="checkpoint", **job)
    half, choice = plan.model.parameters / 2, plan.recovery_choice
    assert (plain.recovery, plain.mirrors, plain.breakdown.mirror_seconds) == ("checkpoint", (), 0)
    assert choice.memory_bytes == pytest.approx(16 * half, rel=0.01)
    for with_mirror, without in zip(plan.replicas[0].stages, plain.replicas[0].stages, strict=True):
        assert with_mirror.memory_bytes - without.memory_bytes == pytest.approx(16 * half, rel=0.01)
    assert plan.step_seconds - plain.step_seconds == pytest.approx(4 * half / (0.8e9 / 8), rel=0.01)
    assert choice.checkpoint_step_seconds == plain.step_seconds
    assert from_message(to_message(plan, plan_pb2.Plan), Plan) == plan
    with (console := make_console()).capture() as text:
        show_plan(console, plan)
    assert "Recovery: peers" in text.get() and "With 'recovery: checkpoint' this job would be" in text.get()


def test_two_like_replicas_are_twins_and_send_no_more():
    plan = planned([node("n", "cpu", 4)], llama(4, 256, 512), layout={"dp": 2, "pp": 2})
    assert [twin_of(plan, rank) for rank in range(4)] == [1, 0, 3, 2]
    assert plan.recovery_choice.traffic_bytes == 0
    assert plan.recovery_choice.memory_bytes == pytest.approx(8 * plan.model.parameters / 4, rel=0.01)


@pytest.mark.parametrize(("gbps", "most_kept", "fatal"), [(1, 1, 3), (10**5, 2, 2)])
def test_three_devices_form_a_ring_only_where_a_second_mirror_would_take_long(gbps, most_kept, fatal):
    plan = planned([node("n", "a100-80gb", 1, 3, gbps)], layout={"dp": 3}, global_batch_size=768)
    assert (max(Counter(plan.mirrors).values()), len(fatal_pairs(plan))) == (most_kept, fatal)


def test_shares_are_evened_out_where_the_largest_would_take_long_to_send():
    def fast_share(**job):
        plan = planned([node("a", "h100", 1, 1, 10), node("b", "l4", 1, 1, 10)], layout={"dp": 2}, **job)
        fast, slow = (each.stages[0].optimizer_share for each in plan.replicas)
        return fast / (fast + slow)

    assert fast_share(recovery="checkpoint") > 0.8
    assert fast_share() == pytest.approx(0.5)


def test_auto_makes_room_for_mirrors_as_long_as_peers_can_be_had():
    seen = []
    for memory_gb in (7, 5):
        nodes = [node("n", "a100-80gb", 1, 4, 400, memory_gb=memory_gb)]
        cost = costed(nodes)
        plan = plan_job(cost, compare=False)
        assert_sound(cost, plan)
        seen.append(plan.recovery)
    assert seen == ["peers", "checkpoint"]
    assert "no room" in plan.recovery_choice.reason
    with pytest.raises(InputError, match=r"recovery: peers is not possible.*use auto or checkpoint"):
        planned(nodes, recovery="peers")


def test_a_mirror_stays_on_its_node_only_if_no_other_has_room():
    layout = [{"samples": 16, "stages": [{"devices": [name]}]} for name in ("big/0", "big/1", "small/0")]
    nodes = [node("big", "a100-80gb", 2), node("small", "a100-80gb", 1, memory_gb=8)]
    plan = planned(nodes, layout=layout, sharding="optimizer")
    assert plan.recovery == "peers" and "for lack of memory" in plan.recovery_choice.reason
    assert plan.devices[plan.mirrors[2]].node == "big"


def test_one_device_and_forked_jobs_have_no_mirrors():
    one, two = [node("n", "h100", 1)], [node("n", "h100", 1), node("far", "v100-16gb", 1, 1, 0.1)]
    assert planned(one).recovery_choice.reason == planned(two).recovery_choice.reason == "the job runs on one device"
    assert planned(two, recovery="peers").mirrors == (1, 0)
    assert planned([node("n", "h100", 2)], scheduling={"fork": True}).recovery == "checkpoint"
    with pytest.raises(InputError, match="peers needs a second device"):
        planned(one, recovery="peers")
    with pytest.raises(InputError, match=r"forked job.*use auto"):
        Job.from_dict({"model": "a/b", "global_batch_size": 1, "recovery": "peers", "scheduling": {"fork": True}})


def layers_of(plan):
    return {name: span for each in plan.replicas for at, span in each.chunks() for name in each.stages[at].devices}


def test_whole_replicas_keep_their_layers_and_a_layout_comes_back():
    cost = costed([node("n", "a100-80gb", 1, 6, 400)], layout={"dp": 3, "pp": 2})
    plan = plan_job(cost, compare=False)
    lost, orphan = plan.replicas[0].devices
    fewer = plan_for_survivors(cost, plan, [lost])
    assert fewer.samples == (24, 24) and fewer.recovery == "peers"
    assert layers_of(fewer).items() < layers_of(plan).items()
    assert [each.device for each in fewer.left_out] == [orphan]
    assert (
        plan_for_more(CostModel(cost.job, cost.shape, narrowed(cost.nodes, plan.ranks.keys() - {lost})), fewer) is None
    )
    assert plan_for_more(cost, fewer) == plan


@pytest.mark.parametrize(("memory_gb", "recovery"), [(40, "peers"), (10, "checkpoint"), (6.5, None)])
def test_the_only_pipeline_is_cut_anew_with_mirrors_without_them_or_not_at_all(memory_gb, recovery):
    cost = costed([node("n", "a100-80gb", 4, memory_gb=memory_gb)], layout={"pp": 4}, sharding="optimizer")
    fewer = plan_for_survivors(cost, plan_job(cost, compare=False), ["n/1", "n/3"])
    assert (fewer and fewer.recovery) == recovery


def test_on_cpus_the_old_state_must_fit_beside_the_new():
    def survivors(memory_gb):
        cost = costed([node("n", "cpu", 2, memory_gb=memory_gb)], sequence_length=64, layout={"dp": 2})
        return plan_for_survivors(cost, plan_job(cost, compare=False), ["n/0"])

    assert survivors(16).samples == (48,)
    assert survivors(11) is None


def test_a_large_plan_with_measured_speeds_loses_one_replica():
    cost = costed([node("n", "a100-80gb", 8, 33, 1600)], global_batch_size=2048, layout={"dp": 132, "pp": 2})
    plan, draw = plan_job(cost, compare=False), random.Random(0)
    noisy = replace(cost.factors, devices={name: (draw.uniform(0.97, 1.03), 0.0) for name in cost.devices})
    fewer = plan_for_survivors(cost.with_factors(noisy), plan, [plan.devices[5].id])
    assert_sound(cost, fewer)
    assert len(fewer.devices) == 262 and layers_of(fewer).items() < layers_of(plan).items()
    assert len(fatal_pairs(fewer)) < 1.1 * 131


def test_a_newcomer_is_taken_in_only_if_it_helps():
    nodes = [node("n", "h100", 3), node("far", "v100-16gb", 1, 1, 0.1)]
    whole = costed(nodes)

    def on(*devices):
        return CostModel(whole.job, whole.shape, narrowed(whole.nodes, devices))

    plan = plan_job(on("n/0", "n/1"))
    assert plan_for_more(on("n/0", "n/1", "far/0"), plan) is None
    assert list(plan_for_more(whole, plan).ranks) == ["n/0", "n/1", "n/2"]


def test_a_job_that_allows_no_retries_gets_mirrors_only_if_it_asks_for_them():
    nodes, job = [node("n", "a100-80gb", 2)], {"layout": {"dp": 2}, "scheduling": {"retries": 0}}
    assert [planned(nodes, recovery=each, **job).recovery for each in ("auto", "peers")] == ["checkpoint", "peers"]
