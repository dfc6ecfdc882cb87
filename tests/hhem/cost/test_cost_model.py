"""The static cost model, and the runtime factors on top of it."""

import json
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.fleets import PLUGINS, cost_model, llama, node
from tests.support.jobs import CONFIGS, make_model
from uniorch.core.errors import InputError
from uniorch.core.family import model_families
from uniorch.core.formats.layer_times import LayerTiming
from uniorch.core.job import Job, Lengths
from uniorch.core.plan import Replica, Stage
from uniorch.hhem.cost import operators
from uniorch.hhem.cost.factors import FactorFile, Factors, chip_key
from uniorch.hhem.cost.memory import layer_activation_bytes, microbatches_in_flight
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.cost.model_shape import shape_from_config
from uniorch.hhem.cost.schedule import StageTime, pipeline_seconds
from uniorch.hhem.cost.timeline import play
from uniorch.hhem.planning.planner import plan_job
from uniorch.tccl.topology import LinkSpeed

JOB = Job.from_dict({"model": "org/model", "global_batch_size": 4})


def real_model(folder, kind):
    wide = {"n_embd": 128} if kind == "gpt2" else {"hidden_size": 192}
    wide |= {"intermediate_size": 512} if "intermediate_size" in CONFIGS[kind] else {}
    make_model(folder, kind, weights=False, **wide)
    shape = shape_from_config(JOB, json.loads((folder / "config.json").read_text()), model_families(PLUGINS))
    return shape, AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).train()


@pytest.mark.parametrize("kind", CONFIGS)
def test_parameters_are_counted_from_the_config(tmp_path, kind):
    shape, model = real_model(tmp_path, kind)
    assert shape.parameters == pytest.approx(model.num_parameters(), rel=0.015)


@pytest.mark.parametrize("kind", ["llama", "glm", "gpt2", "bloom"])
def test_flops_and_saved_activations_are_those_of_the_real_model(tmp_path, kind):
    shape, model = real_model(tmp_path, kind)
    tokens, weights, kept = torch.zeros(2, 32, dtype=torch.long), {p.data_ptr() for p in model.parameters()}, {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model.base_model(tokens, use_cache=False)
    saved = sum(size for address, size in kept.items() if address not in weights)
    assert 2 * shape.layers * layer_activation_bytes(shape, 32, 4, 1) == pytest.approx(saved, rel=0.15)

    with FlopCounterMode(display=False) as counter:
        model(tokens, use_cache=False)
    counted = sum(flops for op, flops in counter.get_flop_counts()["Global"].items() if op.__name__ in ("mm", "addmm"))
    lengths = Lengths(mean_tokens=32, mean_squared_tokens=32**2, mean_targets=32, most_tokens=32)
    work = operators.MicrobatchSpec(shape, lengths, 2, 1, 4, frozen=False)
    every = [*operators.layer_operators(work)] * shape.layers + [*operators.head_operators(work)]
    assert sum(each.flops for each in every if each.kind == "matmul") == counted


def played(times, count, interleave):
    stages = tuple(Stage(interleave, ("d",), forward_seconds=t.forward, backward_seconds=t.backward) for t in times)
    return play(Replica(count, stages, 1, interleave))


@given(st.lists(st.floats(0.5, 1.5), min_size=2, max_size=6), st.integers(1, 6), st.integers(1, 3))
def test_the_closed_form_is_close_to_the_schedule_played_out(speeds, rounds, interleave):
    times, count = [StageTime(speed, 2 * speed) for speed in speeds], rounds * len(speeds)
    spans = played(times, count, interleave)
    assert len(spans) == 2 * count * len(speeds) * interleave
    end = max(span.end_seconds for span in spans)
    assert pipeline_seconds(times, count, interleave)[0] == pytest.approx(
        end, rel=0.08 if interleave == 1 else min(0.25, 0.4 / rounds)
    )


@given(st.integers(2, 6), st.integers(1, 4), st.integers(1, 3))
def test_equal_stages_have_the_textbook_bubble_and_activations(depth, rounds, interleave):
    times, count = [StageTime(1, 2)] * depth, rounds * depth
    assert pipeline_seconds(times, count, interleave)[0] == pytest.approx(3 * (count + (depth - 1) / interleave))
    for position in range(depth):
        held = peak = 0
        for span in played(times, count, interleave):
            if span.stage == position:
                held += -1 if span.backward else 1
                peak = max(peak, held)
        assert peak / interleave == pytest.approx(microbatches_in_flight(position, depth, count, interleave))


def planned(nodes=None, config=None, **settings):
    job = {"global_batch_size": 32, "sequence_length": 2048, **settings}
    return plan_job(cost_model(config or llama(8, 4096), nodes or [node("n", "a100-80gb", 4)], **job), compare=False)


def test_t12_memory_is_per_device_with_embeddings_logits_and_optimizer():
    config, layout = llama(8, 4096, vocabulary=150_000), {"pp": 4, "microbatch_size": 1}

    def stage_bytes(**settings):
        plan = planned(config=config, layout=layout, recovery="checkpoint", **settings)
        return [stage.memory_bytes for stage in plan.replicas[0].stages]

    first, second, third, last = stage_bytes()
    table = 150_000 * 4096
    assert first - second > 18 * table
    assert second > third
    assert last - third > 18 * table + 2048 * 150_000 * 8
    assert second - stage_bytes(optimizer={"name": "sgd"})[1] == pytest.approx(8 * 2 * 13 * 4096**2, rel=0.01)
    assert stage_bytes(recompute="full")[0] < first
    assert stage_bytes(lora={})[1] < second / 1.5


def test_t12_a_refusal_names_the_device_and_the_shortfall():
    nodes = [node("n", "a100-80gb", 4, memory_gb=22)]
    with pytest.raises(
        InputError, match=r"n/3 needs [\d.]+ GiB of 22.0 GiB, which is [\d.]+ GiB short .*optimizer.*logit"
    ):
        planned(nodes, llama(8, 4096, vocabulary=150_000), layout={"pp": 4})


def test_optimizer_state_goes_where_there_is_room():
    nodes = [{"name": "n", "devices": [{"chip": "h100", "memory_gb": 22}, {"chip": "a100-80gb"}]}]
    fast_but_small, roomy = (replica.stages[0] for replica in planned(nodes, layout={"dp": 2}).replicas)
    assert fast_but_small.memory_bytes <= 22 << 30
    assert fast_but_small.optimizer_share < roomy.optimizer_share


def test_each_cost_shows_where_it_belongs():
    assert planned(layout={"tp": 4}).breakdown.tensor_parallel_seconds > 0
    assert planned(layout={"tp": 4}).breakdown.bubble_seconds == 0
    deep, woven = (planned(layout={"pp": 4, "interleave": v, "microbatch_size": 1}).breakdown for v in (1, 2))
    assert 0 < woven.bubble_seconds < deep.bubble_seconds
    plain, again = (planned(layout={"dp": 4}, recompute=how).breakdown.compute_seconds for how in ("none", "full"))
    assert 1.2 < again / plain < 1.34
    fast, slow = (planned([node("n", "a100-80gb", 1, 4, gbps)], layout={"dp": 4}) for gbps in (100, 10))
    assert slow.breakdown.gradient_seconds > 9 * fast.breakdown.gradient_seconds
    assert slow.step_seconds == pytest.approx(slow.breakdown.total_seconds)


def test_a_measured_link_replaces_the_assumed_one():
    cost = cost_model(llama(8, 4096), [node("n", "a100-80gb", 1, 2)], global_batch_size=8, layout={"dp": 2})
    assumed = plan_job(cost, compare=False)
    measured = plan_job(
        CostModel(cost.job, cost.shape, cost.nodes, [LinkSpeed("n-0", "n-1", 1e-4, 1e8)]), compare=False
    )
    assert (assumed.network_source, measured.network_source) == ("assumed", "measured")
    assert measured.breakdown.gradient_seconds == pytest.approx(6 * cost.shape.parameters / 2 / 1e8, rel=0.02)


def test_measured_layers_replace_estimates_where_they_exist():
    nodes = [node("a", "a100-80gb", 1), node("b", "h100", 1)]
    cost = cost_model(llama(8, 1024), nodes, global_batch_size=2, layout={"dp": 2})
    common = {"chip": "A100-80GB", "precision": "bf16", "sequence_length": 512}
    timings = [LayerTiming(**common, microbatch_size=n, layer_seconds=(s, 2 * s)) for n, s in ((1, 1.0), (3, 2.0))]
    cost = CostModel(cost.job, cost.shape, cost.nodes, timings=timings)
    assert [cost.part_times(("a/0",), "bf16", size).layer for size in (1, 2, 6)] == [(1, 2), (1.5, 3), (4, 8)]
    assert [replica.stages[0].source for replica in plan_job(cost).replicas] == ["profiled", "datasheet"]


def test_factors_multiply_their_own_costs_and_survive_a_restart(tmp_path):
    cost = cost_model(llama(8, 1024), [node("n", "h100", 2)], global_batch_size=2)
    learnt = Factors({chip_key(cost.devices["n/0"], "bf16"): (2, 2, 2)}, {"n/1": (4, 100)}, {"n|n": 2})
    for lasting in (True, False):
        FactorFile(tmp_path / f"{lasting}.json", lasting_nodes=lasting).learn(learnt)
    assert FactorFile(tmp_path / "False.json", lasting_nodes=False).factors == replace(learnt, devices={}, links={})
    restored = FactorFile(tmp_path / "True.json", lasting_nodes=True).factors
    static, effective = cost.sample_seconds(("n/0",), "bf16", 1), cost.with_factors(restored)
    assert [effective.sample_seconds((d,), "bf16", 1) / static for d in ("n/0", "n/1")] == pytest.approx([2, 8])
    assert effective.hop(("n/0",), ("n/1",)).seconds_per_byte == 2 * cost.hop(("n/0",), ("n/1",)).seconds_per_byte
    assert math.isclose(restored.faded(100 + 3600).of_device("n/1"), 2)


def test_a_damaged_factor_file_is_learnt_again(tmp_path, caplog):
    (tmp_path / "factors.json").write_text('{"format_version": 1, "links": {"a|b": -1}}')
    assert FactorFile(tmp_path / "factors.json", lasting_nodes=True).factors == Factors()
    assert "learnt again" in caplog.text
