"""Every mix of data, pipeline and tensor parallelism computes what one device would."""

import os

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.jobs import job_settings, make_small, ragged_rows, read_metrics, replica
from tests.support.ranks import exported_model, run_ranks, train
from tests.support.reference import assert_same_curve, assert_same_weights, padded, train_plainly
from uniorch.builtin.gloo import GlooAdapter

LAYERS = 7
LAYOUTS = {
    "one device": [replica(8, (7, 0))],
    "t5 seven layers as 4/2/1": [replica(8, (4, 0), (2, 1), (1, 2))],
    "stages against the order of the ranks": [replica(8, (2, 2), (4, 0), (1, 1), microbatch_size=3)],
    "fewer micro-batches than stages": [replica(8, (2, 0), (2, 1), (3, 2), microbatch_size=4)],
    "tp 2": [replica(8, (7, 0, 1), microbatch_size=3)],
    "tp 4 beside tp 2": [replica(5, (7, 0, 1, 2, 3)), replica(3, (7, 4, 5))],
    "2x2x2": {"dp": 2, "pp": 2, "tp": 2},
    "three stages beside one": [replica(5, (3, 0), (3, 1), (1, 2)), replica(3, (7, 3))],
    "tp 2 feeding tp 1": [replica(8, (5, 0, 1), (2, 2), microbatch_size=2)],
    "tp 1 feeding tp 2": [replica(8, (2, 0), (5, 2, 1))],
    "a layer tp 2 in one replica and whole in another": [replica(6, (4, 0, 1), (3, 2)), replica(2, (7, 3))],
    "different cuts": [replica(3, (1, 0), (6, 1)), replica(5, (5, 2), (2, 3), microbatch_size=2)],
    "an idle pipeline": [replica(0, (1, 0), (6, 1)), replica(8, (7, 2))],
    "interleaved, with a micro-batch added to fill a round": [
        replica(5, (4, 0), (3, 1), interleave=2, microbatch_size=1),
        replica(3, (7, 2)),
    ],
    "interleaved": [replica(8, (4, 0), (3, 1), interleave=2, microbatch_size=2)],
    "interleaved with tp and uneven rounds": [replica(7, (3, 0, 1), (4, 2), interleave=3), replica(1, (7, 3))],
}
ALL_THREE = [replica(5, (1, 0, 1), (3, 2)), replica(3, (2, 3), (2, 4, 5))]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    settings = job_settings(tmp_path_factory.mktemp("plain"), layers=LAYERS)
    model, history = train_plainly(settings)
    assert model.config.tie_word_embeddings
    assert model.config.num_key_value_heads < model.config.num_attention_heads
    assert all(row["grad_norm"] > settings["optimizer"]["max_grad_norm"] for row in history)
    return settings, model, history


@pytest.mark.parametrize("name", LAYOUTS)
def test_t7_layout_matches_one_process(tmp_path, plain, name):
    settings, model, expected = plain
    assert_same_curve(train({**settings, "layout": LAYOUTS[name]}, tmp_path / "out"), expected)
    assert_same_weights(exported_model(tmp_path / "out"), model)


def test_recomputation_changes_nothing(tmp_path, plain):
    settings, _, expected = plain
    layout = LAYOUTS["a layer tp 2 in one replica and whole in another"]
    assert_same_curve(train({**settings, "layout": layout, "recompute": "full"}, tmp_path / "out"), expected)


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3", "glm", "glm4", "gpt2", "bloom"])
def test_t8_each_family_matches_with_all_three_kinds_of_parallelism(tmp_path, kind):
    settings = job_settings(tmp_path, kind, layout=ALL_THREE)
    model, expected = train_plainly(settings)
    assert_same_curve(train(settings, tmp_path / "out"), expected)
    assert_same_weights(exported_model(tmp_path / "out"), model)


def keep_parts(_rank):
    """In a worker: afterwards, reports the weights that its model holds."""
    from uniorch.train.workloads import kept_stages

    parts, build = [], kept_stages.build_stages
    kept_stages.build_stages = lambda *arguments: parts.extend(build(*arguments)) or parts
    return lambda: {name: each.detach().numpy() for part in parts for name, each in part.model.named_parameters()}


def test_t5_t6_ranks_hold_only_their_layers_and_tied_copies_stay_equal(tmp_path, plain):
    settings = {**plain[0], "steps": 20, "optimizer": {"lr": 1e-2}, "layout": LAYOUTS["t5 seven layers as 4/2/1"]}
    first, middle, last = run_ranks(settings, tmp_path / "out", prepare=keep_parts)
    layers = [
        sorted({int(name.split(".")[2]) for name in held if ".layers." in name}) for held in (first, middle, last)
    ]
    assert layers == [[0, 1, 2, 3], [4, 5], [6]]
    assert all(".layers." in name for name in middle)
    assert (first["model.embed_tokens.weight"] == last["lm_head.weight"]).all()
    model = exported_model(tmp_path / "out")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model.lm_head.weight, torch.from_numpy(last["lm_head.weight"]))


def count_optimizer_state(_rank):
    from uniorch.train import trainer

    made, create = [], trainer.ZeroOptimizer
    trainer.ZeroOptimizer = lambda *arguments: made.append(create(*arguments)) or made[-1]
    return lambda: sum(values.numel() for kind, _, values in made[0].tensors() if kind == "exp_avg")


def test_optimizer_state_is_held_once_and_divided_by_speed(tmp_path, plain):
    settings, model, _ = plain
    layout = [replica(6, (7, 0)), replica(2, (7, 2))]  # local/2 has a third of local/0's speed.
    changed = {**settings, "steps": 1, "optimizer": {"name": "adamw"}, "layout": layout}
    fast, slow = run_ranks(changed, tmp_path / "out", prepare=count_optimizer_state)
    assert fast + slow == model.num_parameters()
    assert fast / slow == pytest.approx(3, rel=0.25)


def log_overlap(_rank):
    """In a worker: afterwards, reports how many buckets had left when each step's backward pass ended."""
    from uniorch.train.parallel.data_parallel import DistributedParameters

    seen, finish = [], DistributedParameters.finish_reduction
    DistributedParameters.finish_reduction = lambda self: (
        seen.append((self._started, len(self.buckets))) or finish(self)
    )
    return lambda: seen


def test_gradient_buckets_leave_during_the_backward_pass(tmp_path, plain):
    layout = [replica(5, (7, 0), microbatch_size=2), replica(3, (7, 1))]
    for steps in run_ranks({**plain[0], "steps": 2, "layout": layout}, tmp_path / "out", prepare=log_overlap):
        assert len(steps) == 2
        assert all(started == buckets > 3 for started, buckets in steps)


def with_gloo(_rank):
    """In a worker: afterwards, reports how many messages it gave to the library."""
    from uniorch.tccl.algorithms.native.pair import Pair

    os.environ["UNIORCH_TCCL_LIBRARY"] = "gloo"
    sent, send = [], Pair.send
    Pair.send = lambda *arguments: sent.append(1) or send(*arguments)
    return lambda: len(sent)


@pytest.mark.parametrize("name", ["three stages beside one", "interleaved with tp and uneven rounds"])
def test_a_pipeline_whose_messages_go_through_the_island_s_library_matches_one_process(tmp_path, plain, name):
    sends = run_ranks({**plain[0], "layout": LAYOUTS[name]}, tmp_path / "out", prepare=with_gloo)
    assert sends[0] and sends[2]
    assert_same_curve(read_metrics(tmp_path / "out"), plain[2])


def with_a_blocking_library(rank):
    os.environ["UNIORCH_TCCL_LIBRARY"] = "gloo"
    GlooAdapter.asynchronous = False
    return log_overlap(rank)


def test_a_blocking_library_gets_a_tensor_parallel_stage_s_gradients_after_the_backward_pass(tmp_path, plain):
    settings = {**plain[0], "layout": [replica(5, (7, 0, 1)), replica(3, (7, 2))]}
    *cut, whole = run_ranks(settings, tmp_path / "out", prepare=with_a_blocking_library)
    assert {started for steps in cut for started, _ in steps} == {0}
    assert all(started == buckets for started, buckets in whole)
    assert_same_curve(read_metrics(tmp_path / "out"), plain[2])


def small_job(folder, kind, layout, **config):
    model = make_small(folder / "model", kind, **config)
    return job_settings(folder, model=str(model), steps=3, layout=layout)


def test_the_balancing_loss_spans_the_stages_and_the_run_resumes_uncut(tmp_path):
    """MiniMax's routers also have a bias, a buffer that every layout's checkpoint must hold."""
    layout = [replica(8, (2, 0, 1), (2, 2), interleave=2)]
    settings = small_job(tmp_path, "minimax_m2", layout, output_router_logits=True, router_aux_loss_coef=0.5)
    model, rows = AutoModelForCausalLM.from_pretrained(settings["model"]), ragged_rows(28)

    def loss_of_step(step):
        batch = [padded([row]) for row in rows[8 * step : 8 * step + 8]]
        targets = [int((row["labels"][0, 1:] >= 0).sum()) for row in batch]
        return sum(model(**row).loss * count for row, count in zip(batch, targets, strict=True)) / sum(targets)

    train({**settings, "steps": 2}, tmp_path / "out")
    metrics = train({**settings, "layout": [replica(8, (4, 0))]}, tmp_path / "out", resume=True)
    assert_same_curve(metrics, train_plainly(settings, model, loss_of_step)[1])


def test_embeddings_that_feed_every_layer_train_on_three_stages_beside_one(tmp_path):
    layout = [replica(5, (1, 0), (2, 1), (3, 2)), replica(3, (6, 3))]
    settings = {**small_job(tmp_path, "gemma4_text", layout), "recompute": "full"}
    model, expected = train_plainly(settings)
    assert_same_curve(train(settings, tmp_path / "out"), expected)
    assert_same_weights(exported_model(tmp_path / "out"), model)


def test_a_first_stage_may_have_no_adapter(tmp_path, plain):
    settings = {**plain[0], "steps": 3, "lora": {"rank": 2, "targets": ["layers.5.self_attn.q_proj"]}}
    cut = train({**settings, "layout": [replica(8, (3, 0, 1), (4, 2), microbatch_size=3)]}, tmp_path / "cut")
    assert_same_curve(cut, train({**settings, "layout": LAYOUTS["one device"]}, tmp_path / "whole"))


FAMILY_PLUGIN = """
from uniorch.core.family import ModelFamily
from uniorch.core.hooks import hookimpl

@hookimpl
def uniorch_model_families():
    return [ModelFamily("SmolLM3", ("smollm3",), config_defaults={"tie_word_embeddings": True})]
"""


def test_a_plugin_s_family_is_split(tmp_path, monkeypatch):
    settings = job_settings(tmp_path, "smollm3", layout=ALL_THREE)
    (info := tmp_path / "family-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: family\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[uniorch]\nsmollm3 = family_plugin\n")
    (tmp_path / "family_plugin.py").write_text(FAMILY_PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    assert_same_curve(train(settings, tmp_path / "out"), train_plainly(settings)[1])
