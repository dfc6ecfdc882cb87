"""The plans that the planner makes, and the layouts that it refuses."""

import itertools
import math
from dataclasses import replace

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from benchmarks.fleets import brute_force_seconds, cost_model, llama, node, random_small_case
from tests.support.jobs import replica
from uniorch.core.cluster import Profile
from uniorch.core.errors import InputError
from uniorch.core.job import Job, Lengths
from uniorch.hhem.cost.batch_split import split_samples
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.planning.planner import plan_job


def planned(nodes, config=None, **job):
    return plan_job(
        cost_model(config or llama(8, 2048), nodes, **{"global_batch_size": 64, "sequence_length": 2048, **job})
    )


@given(
    st.lists(st.tuples(st.floats(0.1, 5), st.floats(0, 20), st.integers(1, 3)), min_size=1, max_size=3),
    st.integers(1, 40),
)
def test_the_split_is_optimal(rows, total):
    def seconds(row, count):
        return count and rows[row][1] + count * rows[row][0]

    def slowest(totals):
        return max(seconds(row, math.ceil(samples / rows[row][2])) for row, samples in enumerate(totals))

    found = split_samples(total, [copies for *_, copies in rows], seconds)
    others = itertools.product(range(total + 1), repeat=len(rows) - 1)
    assert sum(found) == total
    assert slowest(found) == min(slowest([*each, total - sum(each)]) for each in others if sum(each) <= total)


def assert_runnable(cost, plan):
    """The plan, given back as a layout, passes the checks that guard the trainer and costs the same."""
    used = [device for each in plan.replicas for device in each.devices]
    assert sorted(used + [each.device for each in plan.left_out]) == sorted(cost.devices)
    assert sorted(used) == sorted(plan.ranks)
    assert min(plan.samples) > 0
    for stage in (stage for each in plan.replicas for stage in each.stages):
        assert all(0 < stage.memory_bytes <= cost.devices[device].memory_bytes for device in stage.devices)
    layout = [
        {
            "samples": each.samples,
            "microbatch_size": each.microbatch_size,
            "interleave": each.interleave,
            "stages": [{"layers": stage.layers, "devices": stage.devices} for stage in each.stages],
        }
        for each in plan.replicas
    ]
    job = Job.from_dict({**cost.job.model_dump(exclude={"source"}), "layout": layout})
    again = plan_job(CostModel(job, cost.shape, cost.nodes), compare=False)
    assert again.step_seconds == pytest.approx(plan.step_seconds, rel=0.03)
    for alternative in filter(None, (plan.best_single_type, plan.even_split)):
        assert plan.step_seconds <= alternative.step_seconds * (1 + 1e-9)


# About one case in a hundred is further off. The seeds are fixed, since those of Hypothesis vary with the source.
@pytest.mark.parametrize("seed", [*range(30), 209, 142308])
def test_a_small_plan_is_runnable_and_within_two_percent_of_brute_force(seed):
    cost = random_small_case(seed)
    try:
        plan = plan_job(cost)
    except InputError:
        assert brute_force_seconds(cost) == math.inf
    else:
        assert_runnable(cost, plan)
        assert plan.step_seconds <= 1.02 * brute_force_seconds(cost, plan.step_seconds)


CHIPS = ["a100-40gb", "v100-32gb", "h100", "l40s", "ascend-910b3", "dcu-k100-ai", "mi300x"]


@settings(max_examples=15, phases=[Phase.generate])
@given(
    st.dictionaries(
        st.sampled_from(CHIPS), st.tuples(st.sampled_from([1, 3, 8]), st.integers(1, 5)), min_size=1, max_size=3
    ),
    st.sampled_from([(2, 512), (12, 1024), (32, 4096)]),
    st.sampled_from([1, 7, 256]),
)
def test_any_fleet_gets_a_runnable_plan_no_slower_than_any_one_type_alone(fleet, size, batch):
    nodes = [node(chip, chip, devices, count, 200) for chip, (devices, count) in fleet.items()]

    def seconds_on(some):
        cost = cost_model(llama(*size), some, global_batch_size=batch, sequence_length=1024, recovery="checkpoint")
        try:
            plan = plan_job(cost)
        except InputError as error:
            assert "GiB short" in str(error) or "MiB short" in str(error)
            return math.inf
        assert_runnable(cost, plan)
        return plan.step_seconds

    assert seconds_on(nodes) <= min(seconds_on([each]) for each in nodes) * (1 + 1e-9)


def test_samples_follow_speed():
    plan = planned([{"name": "n", "devices": [{"chip": "h100"}, {"chip": "a100-80gb"}]}])
    assert [len(each.devices) for each in plan.replicas] == [1, 1]
    assert 2 < plan.samples[0] / plan.samples[1] < 3
    assert plan.adaptive


def test_slow_links_and_vendor_borders_fall_between_stages():
    nodes = [node("a", "a100-80gb", 8, 1, 25), node("b", "ascend-910b3", 8, 1, 25)]
    plan = planned(nodes, llama(40, 5120), global_batch_size=512, recovery="checkpoint")
    assert len(plan.devices) == 16
    for holders in zip(*(each.stages for each in plan.replicas), strict=True):
        assert len({device.split("/")[0] for stage in holders for device in stage.devices}) == 1
    assert plan.best_single_type.step_seconds > 1.3 * plan.step_seconds


def test_a_device_that_would_slow_the_job_is_left_out_with_its_reason():
    plan = planned([node("fast", "h100", 2), node("far", "v100-16gb", 1, 1, 0.1), node("host", "cpu", 1)])
    assert sorted(plan.ranks) == ["fast/0", "fast/1"]
    assert {each.device for each in plan.left_out} == {"far/0", "host/0"}
    assert all("slow the job" in each.reason or "smallest share" in each.reason for each in plan.left_out)


def test_devices_that_share_memory_are_used_as_far_as_it_goes():
    cost = cost_model(
        llama(2, 256, 1000), [node("n", "cpu", 32, memory_gb=4)], global_batch_size=256, sequence_length=128
    )
    [own] = cost.nodes
    pooled = replace(own, devices=tuple(replace(device, memory_pool="host") for device in own.devices))
    plan = plan_job(CostModel(cost.job, cost.shape, [pooled]))
    needed = sum(stage.memory_bytes * len(stage.devices) for each in plan.replicas for stage in each.stages)
    assert 3 << 30 < needed <= 4 << 30
    assert "not enough memory" in plan.left_out[0].reason


@pytest.mark.parametrize(("own_gib", "pool_gib"), [(8, 64), (64, 32)])
def test_a_device_keeps_within_its_part_of_a_shared_memory_and_all_within_the_whole(own_gib, pool_gib):
    cost = cost_model(llama(16, 2048, 1000), [node("n", "mi300x", 4)], global_batch_size=64, sequence_length=2048)
    [own] = cost.nodes
    limits = {"memory_pool": "host", "memory_bytes": own_gib << 30, "pool_bytes": pool_gib << 30}
    pooled = replace(own, devices=tuple(replace(device, **limits) for device in own.devices))
    plan = plan_job(CostModel(cost.job, cost.shape, [pooled]))
    needs = [stage.memory_bytes for each in plan.replicas for stage in each.stages for _ in stage.devices]
    assert max(needs) <= own_gib << 30 and 8 << 30 < sum(needs) <= pool_gib << 30


def test_a_model_that_no_plugin_knows_is_never_cut():
    plan = planned([node("n", "h100", 8)], llama(8, 2048) | {"model_type": "unheard-of"}, global_batch_size=4)
    assert [len(each.devices) for each in plan.replicas] == [1] * 4


def test_a_chip_from_the_cluster_file_can_be_planned_for():
    chips = [{"id": "New-Chip", "tflops": 50, "memory_gb": 64, "memory_gb_per_second": 900, "precisions": ["FP16"]}]
    plan = plan_job(cost_model(llama(8, 2048), [node("n", "new-chip", 1)], chips, global_batch_size=4))
    assert (plan.devices[0].chip, plan.replicas[0].stages[0].precision) == ("new-chip", "fp16")
    with pytest.raises(
        InputError, match=r"node 'n': chip: 'a100-80' is not in the catalogue; did you mean 'a100-80gb'"
    ):
        planned([node("n", "a100-80", 1)])


def test_t9_the_plan_shows_each_devices_precision():
    nodes = [node("new", "a100-80gb", 1), node("old", "v100-32gb", 1), node("host", "cpu", 1, memory_gb=64)]
    plan = planned(nodes, layout={"dp": 3})
    assert [each.stages[0].precision for each in plan.replicas] == ["bf16", "fp16", "fp32"]
    assert "bf16 is not native on v100-32gb" in {each.reason for each in planned(nodes[:2], precision="bf16").left_out}


GROUPED = llama(7, 1536, num_key_value_heads=6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"layout": [replica(64, (4, 0), (2, 1))]},
            r"layout\[0\]: its stages' layers add up to 6, but the model has 7",
        ),
        ({"layout": [replica(60, (7, 0))]}, "samples add up to 60, but global_batch_size is 64"),
        ({"layout": [replica(32, (7, 0)), replica(32, (7, 0))]}, r"layout\[1\].*local/0 is used twice"),
        ({"layout": {"tp": 4}}, "6 key/value heads.*the valid degrees are 1, 2, 3, 6"),
        ({"layout": [replica(64, (7, 0, 4))]}, "must stay inside an island"),
        ({"layout": {"pp": 8}}, "use at most 7"),
        ({"layout": {"pp": 2, "interleave": 4}}, "interleave: .*use at most 3"),
        ({"layout": [replica(64, (7, 3))], "precision": "bf16"}, "bf16 is not native on v100-32gb; use auto, or fp16"),
        ({"layout": {"pp": 2}, "config": GROUPED | {"model_type": "unheard-of"}}, "give each replica one stage"),
        ({"config": {"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 2}}, "1024 positions; use at most"),
        ({"config": GROUPED | {"hidden_size": "wide"}}, "hidden_size should be a whole number"),
        ({"config": GROUPED | {"quantization_config": {"bits": 4}}}, "quantized"),
        ({"config": llama(80, 16384)}, "model: the model does not fit in memory: .* short"),
    ],
)
def test_t5_t8_what_cannot_run_is_refused_with_what_would(change, message):
    devices = [{"chip": "a100-80gb", "count": 3}, {"chip": "v100-32gb"}, {"chip": "ascend-910b3", "count": 4}]
    with pytest.raises(InputError, match=message):
        planned([{"name": "local", "devices": devices}], **{"config": GROUPED, **change})


CHAT_LENGTHS = Lengths(mean_tokens=180, mean_squared_tokens=60_000, mean_targets=90, most_tokens=1024)


def test_short_rows_are_planned_as_what_they_are_whatever_the_sequence_length():
    nodes = [node("n", "a100-80gb", 2)]
    full = planned(nodes, sequence_length=1024)
    short, roomy = (planned(nodes, sequence_length=length, lengths=CHAT_LENGTHS) for length in (1024, 8192))
    assert short.step_seconds < full.step_seconds / 4
    assert roomy.step_seconds == pytest.approx(short.step_seconds, rel=0.01)
    assert short.tokens_per_second == pytest.approx(64 * 180 / short.step_seconds)
    assert all(each.microbatch_tokens == 180 * each.microbatch_size for each in short.replicas)


@pytest.mark.parametrize("slow", [0.2, 0.27, 0.3, 0.31, 0.5, 0.7])
def test_ragged_rows_level_two_replicas_so_that_no_pipeline_is_taken_for_the_rounding(slow):
    config = llama(8, 256, 8192, num_attention_heads=4, intermediate_size=688, tie_word_embeddings=True)
    cost = cost_model(config, [node("n", "cpu", 2)], lengths=CHAT_LENGTHS, global_batch_size=16, sequence_length=1024)

    def plan_on(*speeds):
        devices = tuple(
            replace(device, profile=Profile(85e9 * speed, 60e9 * speed, "measured", 3.6e-6 / speed))
            for device, speed in zip(cost.nodes[0].devices, speeds, strict=False)
        )
        return plan_job(CostModel(cost.job, cost.shape, [replace(cost.nodes[0], devices=devices)]))

    both, alone = plan_on(1, slow), plan_on(1)
    assert [len(replica.devices) for replica in both.replicas] == [1, 1]
    assert both.breakdown.compute_seconds == pytest.approx(alone.breakdown.compute_seconds / (1 + slow), rel=0.015)
    assert both.even_split.step_seconds > 0.45 * alone.step_seconds / slow


def test_a_typical_sample_costs_one_and_attention_its_square():
    cost = planned([node("n", "a100-80gb", 1)], lengths=CHAT_LENGTHS).sample_cost
    assert 180 * cost.per_token + 60_000 * cost.per_squared_token + 90 * cost.per_target == pytest.approx(1)
    assert cost.of(1000, 500) > 10 * cost.of(100, 50) > 10 * cost.of(100, 5)


@pytest.mark.parametrize(
    ("speedup", "precision", "told"), [(3, "auto", True), (0, "auto", False), (0.1, "auto", False), (3, "fp32", False)]
)
def test_the_gain_of_bf16_is_told_only_where_a_cpu_has_one(speedup, precision, told):
    cost = cost_model(
        llama(4, 1024), [node("n", "cpu", 1)], global_batch_size=8, sequence_length=256, precision=precision
    )
    [device] = cost.nodes[0].devices
    profile = replace(device.profile, bf16_flops_per_second=speedup * device.profile.flops_per_second)
    plan = plan_job(
        CostModel(cost.job, cost.shape, [replace(cost.nodes[0], devices=(replace(device, profile=profile),))])
    )
    assert plan.replicas[0].stages[0].precision == "fp32"
    assert (plan.in_bf16 is not None) == told
    assert not told or 1.5 < plan.step_seconds / plan.in_bf16.step_seconds < 3
