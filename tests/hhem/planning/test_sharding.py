"""Which sharding the planner takes, who owns what, and the remedies of its refusals."""

import random
import re
from dataclasses import replace

import pytest

from benchmarks.fleets import cost_model, llama, node
from uniorch.core.errors import InputError
from uniorch.core.job import Job, Lengths
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.execution.replan import repriced
from uniorch.hhem.planning.planner import plan_job
from uniorch.hhem.planning.resize import recut

SEVEN_B = llama(32, 4096)


def planned(nodes, config=SEVEN_B, chips=(), **job):
    settings = {"global_batch_size": 32, "sequence_length": 2048, **job}
    return plan_job(cost_model(config, nodes, chips, **settings), compare=False)


def assert_fits(plan):
    memory = {device.id: device.memory_bytes for device in plan.devices}
    stages = [stage for replica in plan.replicas for stage in replica.stages]
    assert all(0 < stage.memory_bytes <= memory[device] for stage in stages for device in stage.devices)


def test_auto_takes_full_only_for_a_gain_and_the_other_values_are_obeyed():
    tight, roomy, layout = [node("n", "a100-40gb", 8)], [node("n", "h200", 8)], {"dp": 8, "microbatch_size": 1}
    assert planned(tight, layout=layout).sharding == "full"
    with pytest.raises(InputError, match="it would fit with 'sharding: auto'"):
        planned(tight, layout=layout, sharding="optimizer")
    assert planned(roomy, layout=layout).sharding == planned(roomy, llama(8, 2048)).sharding == "optimizer"
    for grid in (None, {"dp": 1}, {"dp": 2, "pp": 2, "tp": 2}, {"pp": 4, "interleave": 2}):
        assert planned(roomy, llama(8, 2048), layout=grid, sharding="full").sharding == "full"


def test_auto_takes_full_where_it_spares_recomputation():
    job = {"layout": {"dp": 8, "microbatch_size": 4}, "recovery": "checkpoint"}
    auto, replicated = (planned([node("n", "a100-80gb", 8)], sharding=each, **job) for each in ("auto", "optimizer"))
    assert [plan.replicas[0].stages[0].recompute for plan in (auto, replicated)] == [False, True]
    assert auto.sharding == "full" and auto.step_seconds < 0.9 * replicated.step_seconds


def test_samples_go_by_speed_and_shares_by_free_memory():
    cards = [{"chip": "h100", "memory_gb": 16}, {"chip": "a100-80gb"}]
    unknown = llama(24, 3072) | {"model_type": "unheard-of", "hidden_act": "silu"}
    plan = planned([{"name": "n", "devices": cards}], unknown)
    fast, slow = plan.replicas
    assert plan.sharding == "full" and fast.samples > 1.5 * slow.samples > 0
    assert slow.stages[0].optimizer_share > 5 * fast.stages[0].optimizer_share
    assert_fits(plan)


def test_a_device_without_a_sample_stays_if_its_memory_is_needed():
    plan = planned([node("n", "a100-40gb", 4)], SEVEN_B | {"model_type": "unheard-of"}, global_batch_size=1)
    assert plan.sharding == "full" and sum(plan.samples) == 1 and len(plan.devices) > 1
    assert_fits(plan)


def test_a_running_plan_keeps_its_sharding_when_it_is_priced_or_cut_again():
    lengths = Lengths(mean_tokens=2048, mean_squared_tokens=2048**2, mean_targets=2048, most_tokens=2048)
    config, nodes = SEVEN_B | {"model_type": "unheard-of"}, [node("n", "a100-40gb", 8)]
    cost = cost_model(config, nodes, lengths=lengths, global_batch_size=32, sequence_length=2048)
    plan = plan_job(cost)
    assert (cost.sharding, plan.sharding, recut(cost, plan).sharding) == ("optimizer", "full", "full")
    assert repriced(plan, cost).step_seconds == pytest.approx(plan.step_seconds)


def test_a_factory_cannot_be_sharded_fully():
    job = Job.from_dict({"factory": "tasks:make", "global_batch_size": 4, "sharding": "full"})
    nodes = cost_model(SEVEN_B, [node("n", "cpu", 2)], global_batch_size=4).nodes
    with pytest.raises(InputError, match=r"sharding: a factory .*use optimizer"):
        plan_job(CostModel(job, None, nodes))


@pytest.mark.parametrize(("bits", "bytes_per_weight"), [(None, 2), (8, 1), (4, 0.5625)])
def test_a_frozen_base_takes_the_bytes_of_its_type(bits, bytes_per_weight):
    def weight_bytes(layers):
        lora = {"rank": 1, "base_bits": bits}
        cost = cost_model(llama(layers, 4096), [node("n", "h200", 1)], global_batch_size=1, lora=lora)
        return cost.memory(plan_job(cost).replicas[0], 0, 1).weight_bytes

    assert weight_bytes(3) - weight_bytes(2) == pytest.approx(13 * 4096**2 * bytes_per_weight, rel=0.01)


def test_a_chip_that_cannot_hold_a_quantized_base_is_left_out_or_refused():
    chips = [{"id": "plain", "tflops": 900, "memory_gb": 80, "memory_gb_per_second": 3000, "precisions": ["bf16"]}]
    nodes, job = [node("a", "plain", 1), node("b", "a100-40gb", 1)], {"chips": chips, "lora": {"base_bits": 4}}
    assert [(each.device, each.reason) for each in planned(nodes, **job).left_out] == [
        ("a/0", "plain cannot hold a quantized base")
    ]
    for some, layout in ((nodes[:1], None), (nodes, {"dp": 2})):
        with pytest.raises(InputError, match=r"lora\.base_bits: a/0 .*cannot hold a quantized base"):
            planned(some, layout=layout, **job)


def remedied(refusal, nodes, job):
    """The nodes and the job that a user would write for each remedy."""
    for remedy in str(refusal).partition("it would fit with ")[2].split(", or with "):
        changed, fleet = dict(job), nodes
        for words in remedy.split(" and "):
            if words == "no layout":
                del changed["layout"]
            elif found := re.fullmatch(r"'base_bits: (\d)' under lora|'lora: \{(?:base_bits: (\d))?\}'", words):
                changed["lora"] = {**job.get("lora", {}), "base_bits": int(found[1] or found[2] or 0) or None}
            elif found := re.fullmatch(r"'(\w+): (\w+)'", words):
                changed[found[1]] = int(found[2]) if found[2].isdigit() else found[2]
            elif found := re.fullmatch(r"(\d) times as many such nodes", words):
                fleet = [{**each, "count": int(found[1])} for each in nodes]
            else:
                more = int(re.fullmatch(r"([\d,]+) GiB more memory on each device", words)[1].replace(",", ""))
                larger = ([{**d, "memory_gb": d["memory_gb"] + more} for d in each["devices"]] for each in nodes)
                fleet = [{**each, "devices": devices} for each, devices in zip(nodes, larger, strict=True)]
        yield fleet, changed


def tight_case(seed):
    draw = random.Random(seed)
    chips = draw.sample(["rtx-4090", "a100-40gb", "ascend-910b3", "v100-32gb"], draw.randint(1, 2))
    nodes = [node(chip, chip, 1, gbps=25, memory_gb=draw.choice([8, 12, 24])) for chip in chips]
    config = llama(draw.choice([4, 12, 24]), draw.choice([4096, 6144]), tie_word_embeddings=draw.random() < 0.5)
    if draw.random() < 0.3:
        config |= {"model_type": "unheard-of", "hidden_act": "silu", "num_experts": 4, "num_experts_per_tok": 2}
    choices = {
        "lora": [{"rank": 16}, {"rank": 16}],
        "sharding": ["optimizer", "full"],
        "recompute": ["none"],
        "microbatch_size": [4],
        "layout": [{"dp": len(nodes)}],
    }
    job = {key: draw.choice(values) for key, values in choices.items() if draw.random() < 0.35}
    return nodes, config, {**job, "global_batch_size": 4, "sequence_length": draw.choice([2048, 32768])}


@pytest.mark.parametrize("seed", range(16))
def test_a_plan_fits_and_so_does_each_remedy_of_a_refusal(seed):
    nodes, config, job = tight_case(seed)
    try:
        assert_fits(planned(nodes, config, **job))
    except InputError as refusal:
        for fleet, changed in remedied(refusal, nodes, job):
            assert_fits(planned(fleet, config, **changed))


def test_a_remedy_that_cannot_help_is_not_offered():
    with pytest.raises(InputError) as refusal:
        planned([node("n", "rtx-4090", 2)], llama(60, 6144), lora={"rank": 16})
    remedies = str(refusal.value).partition("it would fit with ")[2]
    assert remedies.startswith("'base_bits: 8' under lora, or with 2 times") and "sequence_length" not in remedies


def plan_sparse(cuts, **changes):
    """For eight dense layers and four that are twelve times as heavy, on three devices."""
    config = llama(12, 2048) | {"num_experts": 16, "num_experts_per_tok": 2, "first_k_dense_replace": 8}
    job = {"global_batch_size": 16, "sequence_length": 512, "sharding": "optimizer", **changes}
    cost = cost_model(config, [node("n", "a100-40gb", 1, 3, 10, memory_gb=30)], **job)
    outline = replace(cost.shape.outline, splits=replace(cost.shape.splits, cuts=tuple(cuts)))
    return plan_job(CostModel(cost.job, replace(cost.shape, outline=outline), cost.nodes)), cost.shape.parts


def test_a_stage_is_counted_with_its_own_layers():
    plan, parts = plan_sparse(range(1, 12))
    [replica] = plan.replicas
    for position, stage in enumerate(replica.stages):
        layers = [layer for at, span in replica.chunks() if at == position for layer in span]
        assert 18 * sum(parts[layer].parameters for layer in layers) < stage.memory_bytes <= 30 << 30


def test_stages_begin_only_where_the_model_allows():
    for changes in ({}, {"lora": {}, "layout": {"pp": 3}}):
        [replica] = plan_sparse((2, 3, 8, 10), **changes)[0].replicas
        assert {span.start for _, span in replica.chunks()} <= {0, 2, 3, 8, 10}
    stages = [{"layers": 4, "devices": [f"n-{index}/0"]} for index in range(3)]
    with pytest.raises(InputError, match="can be cut after 2 to 3, 9 layers"):
        plan_sparse((2, 3, 9), layout=[{"samples": 16, "stages": stages}])
