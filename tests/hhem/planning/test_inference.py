"""Plans for generating and scoring."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.fleets import cost_model, llama, node
from uniorch.core.errors import InputError
from uniorch.core.job import Lengths
from uniorch.core.job_keys.inference import Inference, reserved_tokens
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.planning.planner import plan_job

CHIPS = ["h100", "a100-40gb", "v100-32gb", "rtx-4090", "ascend-910b3"]
SMALL, LARGE = llama(32, 4096), llama(80, 8192)


def planned(nodes, config, count=1000, tokens=200, pool="", **asked):
    cost = cost_model(config, nodes, global_batch_size=1)
    nodes = [replace(each, devices=tuple(replace(d, memory_pool=pool) for d in each.devices)) for each in cost.nodes]
    lengths = Lengths(
        samples=count, mean_tokens=tokens, mean_squared_tokens=tokens**2, mean_targets=1, most_tokens=4 * tokens
    )
    job = cost.job.model_copy(update={"inference": Inference(**{"task": "generate", **asked})}).with_lengths(lengths)
    return plan_job(CostModel(job, cost.shape, nodes))


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.sampled_from(CHIPS), st.integers(1, 8)), min_size=1, max_size=3),
    st.sampled_from([SMALL, LARGE]),
    st.sampled_from([1, 5, 5000]),
    st.sampled_from(["generate", "eval"]),
)
def test_any_fleet_gets_a_plan_that_fits_or_a_refusal_that_is_due(fleet, config, count, task):
    nodes = [node(f"n{index}", chip, devices) for index, (chip, devices) in enumerate(fleet)]
    memory = {
        device.id: device.memory_bytes
        for each in cost_model(config, nodes, global_batch_size=1).nodes
        for device in each.devices
    }
    weight_bytes = 2 * cost_model(config, nodes, global_batch_size=1).shape.parameters
    try:
        plan = planned(nodes, config, count, task=task)
    except InputError as error:
        assert "add devices" in str(error) and sum(memory.values()) < 1.3 * weight_bytes + len(memory) * (4 << 30)
        return
    used = [device for replica in plan.replicas for device in replica.devices]
    assert sorted([*used, *(each.device for each in plan.left_out)]) == sorted(memory)
    assert sum(plan.samples) == count and all(plan.samples)
    for replica in plan.replicas:
        assert sum(stage.layers for stage in replica.stages) == config["num_hidden_layers"]
        assert sum(stage.memory_bytes * len(stage.devices) for stage in replica.stages) > weight_bytes
        assert all(
            stage.layers and stage.memory_bytes <= memory[each] for stage in replica.stages for each in stage.devices
        )
        assert replica.forward_only.cache_tokens >= (reserved_tokens(800 + 256) if task == "generate" else 0)


def test_a_model_that_could_not_be_trained_on_one_card_gets_a_replica_on_each():
    plan = planned([node("a", "a100-80gb", 2), node("b", "h100", 1)], SMALL, count=100_000, max_new_tokens=16)
    assert [len(replica.devices) for replica in plan.replicas] == [1, 1, 1]


def test_one_answer_comes_at_the_pace_of_the_memory_and_so_from_the_card_with_more_bandwidth():
    plan = planned([node("a", "rtx-4090", 1), node("b", "a100-40gb", 1)], SMALL, count=1)
    [device] = plan.devices
    weight_bytes = 2 * cost_model(SMALL, [node("a", "rtx-4090", 1)], global_batch_size=1).shape.parameters
    assert device.chip == "a100-40gb"
    assert 0.4 < plan.tokens_per_second / (device.profile.memory_bytes_per_second / weight_bytes) < 1.05


def test_longer_answers_leave_room_for_fewer_rows_and_at_last_for_none():
    short, long = (planned([node("a", "rtx-4090", 1)], SMALL, max_new_tokens=tokens) for tokens in (32, 2048))
    assert short.replicas[0].microbatch_size > 3 * long.replicas[0].microbatch_size
    with pytest.raises(InputError, match="lower max_new_tokens"):
        planned([node("a", "rtx-4090", 1)], SMALL, max_new_tokens=500_000)


def test_devices_that_share_a_memory_stay_within_it_together():
    plan = planned([node("n", "cpu", 32, memory_gb=4)], llama(2, 256, 1000), pool="host")
    assert (
        2 << 30
        < sum(stage.memory_bytes * len(stage.devices) for each in plan.replicas for stage in each.stages)
        <= 4 << 30
    )
