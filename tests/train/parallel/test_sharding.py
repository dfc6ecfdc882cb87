"""Full sharding computes what one device would, while no rank holds the model."""

import resource
from functools import partial

import pytest
import torch

from tests.support.jobs import job_settings, make_model, ragged_rows, read_metrics, replica, write_rows
from tests.support.overflow import overflow_in_pass
from tests.support.ranks import exported_model
from tests.support.reference import assert_same_curve, assert_same_weights, padded, train_plainly
from tests.support.workers import Workers
from uniorch.core.errors import UniOrchError

LAYERS = 6
FOUR = [replica(5, (6, 0), microbatch_size=2), replica(2, (6, 1)), replica(1, (6, 2)), replica(0, (6, 3))]
FOUR_SHARES = (1, 2, 3, 6)
PIPELINES = [replica(7, (4, 0), (2, 1), microbatch_size=2), replica(1, (4, 2), (2, 3))]
OTHER_CUTS = [replica(5, (1, 0), (3, 1), (2, 2), microbatch_size=2), replica(3, (6, 3))]
MIXED_DEGREES = [replica(5, (6, 0, 1), microbatch_size=3), replica(3, (6, 2), microbatch_size=1)]
LAYOUTS = {
    "pipelines of unequal length": PIPELINES,
    "interleaved, beside an idle one": [
        replica(8, (4, 0), (2, 1), interleave=2, microbatch_size=2),
        replica(0, (4, 2), (2, 3), interleave=2),
    ],
    "tp 2 feeding tp 1, beside another cut": [replica(6, (4, 0, 1), (2, 2), microbatch_size=2), replica(2, (6, 3))],
}


@pytest.fixture(scope="module")
def workers():
    yield (started := Workers())
    started.close()


def train(workers, settings, output, **options):
    workers.run(settings, output, **options)
    return read_metrics(output)


def sharded(folder, kind="llama", **changes):
    return job_settings(folder, kind, LAYERS, **{"sharding": "full", "steps": 3, **changes})


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder, held_out = tmp_path_factory.mktemp("plain"), ragged_rows(11, seed=1)
    settings = sharded(folder, eval_data=str(write_rows(folder / "held-out.jsonl", held_out)), eval_every=2)
    model, history = train_plainly(settings)
    assert model.config.tie_word_embeddings
    return settings, model, history, model(**padded(held_out)).loss.item()


def watch_weights(_rank, monkeypatch):
    """Afterwards, reports the weights that the rank owns, and for how many whole layers it has memory."""
    from uniorch.train.parallel.sharded.parameters import ShardedParameters

    reach, seen = ShardedParameters.reach, {"layers": 0}

    def watched(self, visit):
        reach(self, visit)
        places = {weight.values.data_ptr() for name, weight in self._weights.items() if "input_layernorm" in name}
        seen["layers"] = len(places)
        seen["owned"] = sum(piece.elements for part in self.buckets for piece in part.own_pieces)

    monkeypatch.setattr(ShardedParameters, "reach", watched)
    return lambda: seen


def test_four_unequal_shares_match_one_process(workers, tmp_path, plain):
    """Samples go one way and shares the other. The ranks need 3, 1, 1 and no micro-batches."""
    settings, model, expected, eval_loss = plain
    seen = workers.run({**settings, "layout": FOUR}, tmp_path / "out", shares=FOUR_SHARES, prepare=watch_weights)
    assert_same_curve(metrics := read_metrics(tmp_path / "out"), expected)
    assert metrics[-1]["eval_loss"] == pytest.approx(eval_loss, rel=1e-4)
    assert_same_weights(exported_model(tmp_path / "out"), model)
    assert sum(each["owned"] for each in seen) == model.num_parameters()
    assert [12 * each["owned"] / model.num_parameters() for each in seen] == pytest.approx(FOUR_SHARES, rel=0.02)
    assert max(each["layers"] for each in seen) == 3


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_matches_one_process(workers, tmp_path, plain, name):
    settings, model, expected, eval_loss = plain
    changed = {**settings, "layout": LAYOUTS[name], "recompute": "full" if "beside" in name else "none"}
    assert_same_curve(metrics := train(workers, changed, tmp_path / "out", shares=(1, 2)), expected)
    assert metrics[-1]["eval_loss"] == pytest.approx(eval_loss, rel=1e-4)
    assert_same_weights(exported_model(tmp_path / "out"), model)


def test_a_model_from_a_config_moves_between_layouts_and_kinds_of_sharding(workers, tmp_path):
    model = make_model(tmp_path / "config-only", "mixtral", LAYERS, weights=False, tie_word_embeddings=False)
    settings = sharded(tmp_path, model=str(model), optimizer={"name": "adamw", "lr": 3e-3, "weight_decay": 0.1})
    one = {**settings, "sharding": "optimizer", "layout": [replica(8, (6, 0))]}
    expected = train(workers, {**one, "steps": 4}, tmp_path / "straight")
    for turn, each in enumerate([{**settings, "layout": FOUR}, one, {**settings, "layout": OTHER_CUTS}]):
        metrics = train(workers, {**each, "steps": turn + 1 + (turn == 2)}, tmp_path / "moved", resume=turn > 0)
    assert_same_curve(metrics, expected)


@pytest.mark.parametrize(("bits", "layout"), [(None, OTHER_CUTS), (4, MIXED_DEGREES)])
def test_lora_shards_its_frozen_base_too(workers, tmp_path, bits, layout):
    model = make_model(tmp_path / "wide", layers=LAYERS, hidden_size=128, head_dim=16, intermediate_size=128)
    settings = sharded(tmp_path, model=str(model), lora={"rank": 4, "base_bits": bits}, steps=2)
    one = {**settings, "sharding": "optimizer", "layout": [replica(8, (6, 0))]}
    seen = workers.run({**settings, "layout": layout}, tmp_path / "out", prepare=watch_weights)
    assert_same_curve(read_metrics(tmp_path / "out"), train(workers, one, tmp_path / "straight"))
    assert max(each["layers"] for each in seen) == 3


def leave_out_a_block(_rank, monkeypatch):
    """As an expert is, a layer's MLP is used only for some rows."""
    from transformers.models.llama.modeling_llama import LlamaMLP

    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda mlp, rows: forward(mlp, rows) if rows.shape[1] > 13 else 0 * rows)


def test_weights_without_a_gradient_in_a_pass_or_a_step(workers, tmp_path, monkeypatch):
    lengths = [16, 5, 5, 14, 5, 5, 5, 5] + [5] * 8 + [15] + [6] * 7
    rows = [{"input_ids": list(range(index, index + length))} for index, length in enumerate(lengths)]
    layout = [replica(5, (6, 0), microbatch_size=1), replica(3, (6, 1), microbatch_size=1)]
    settings = sharded(tmp_path, rows=rows, layout=layout, optimizer={"name": "sgd", "lr": 0.3, "weight_decay": 0.1})
    metrics = train(workers, settings, tmp_path / "out", prepare=leave_out_a_block)
    leave_out_a_block(0, monkeypatch)
    model = train_plainly({**settings, "steps": 0})[0]

    def loss_of_step(step):
        batch = [padded([row]) for row in rows[8 * step : 8 * step + 8]]
        targets = [each["labels"].shape[1] - 1 for each in batch]
        return sum(model(**each).loss * count for each, count in zip(batch, targets, strict=True)) / sum(targets)

    assert_same_curve(metrics, train_plainly(settings, model, loss_of_step)[1])
    assert_same_weights(exported_model(tmp_path / "out"), model)


def overflow_once(rank, monkeypatch):
    calls = overflow_in_pass(2, rank, monkeypatch)
    return lambda: len(calls)


def test_three_types_share_their_weights_and_repeat_a_step_that_overflowed(workers, tmp_path, plain):
    layout = [replica(3, (6, 0)), replica(3, (6, 1)), replica(2, (6, 2))]
    for each, precision in zip(layout, ("bf16", "fp16", "fp32"), strict=True):
        each["stages"][0]["precision"] = precision
    settings = {**plain[0], "layout": layout, "eval_data": None, "eval_every": 0}
    assert min(workers.run(settings, tmp_path / "out", prepare=overflow_once)) > settings["steps"]
    assert_same_curve(read_metrics(tmp_path / "out"), plain[2], tolerance=0.02)


def move_the_samples(_rank, monkeypatch):
    from uniorch.core.worker_protocol import Directive
    from uniorch.train.agent_link import AgentLink

    splits = iter([(0, 0, 1, 7), (2, 2, 2, 2)])
    monkeypatch.setattr(
        AgentLink, "directive", property(lambda _: Directive(next(splits, ()), 1.0), lambda *_: None), False
    )


def test_the_samples_may_move_in_any_step(workers, tmp_path, plain):
    metrics = train(workers, {**plain[0], "layout": FOUR}, tmp_path / "out", prepare=move_the_samples)
    assert [row["samples"] for row in metrics] == [[5, 2, 1, 0], [0, 0, 1, 7], [2, 2, 2, 2]]
    assert_same_curve(metrics, plain[2])


def trace_without_generating_code(_rank, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))


def test_compiled_and_recomputed_layers_match(workers, tmp_path, plain):
    settings = {
        **plain[0],
        "layout": {"dp": 2},
        "compile": True,
        "recompute": "full",
        "eval_data": None,
        "eval_every": 0,
    }
    assert_same_curve(train(workers, settings, tmp_path / "out", prepare=trace_without_generating_code), plain[2])


LIMIT_BYTES = 960 << 20


def limit_memory(_rank, _monkeypatch):
    """All of the worker's private memory counts, that of Python and torch too."""
    resource.setrlimit(resource.RLIMIT_DATA, (LIMIT_BYTES, LIMIT_BYTES))


def test_a_model_whose_weights_and_gradients_exceed_each_worker_s_memory_limit(tmp_path):
    wide = {"hidden_size": 640, "head_dim": 80, "num_key_value_heads": 8, "intermediate_size": 1920}
    model = make_model(tmp_path / "large", layers=24, weights=False, **wide)
    assert LIMIT_BYTES < 8 * 24 * (4 * 640 * 640 + 3 * 640 * 1920)
    rows = [{"input_ids": [1, 2, 3, 4]}] * 4
    settings = job_settings(tmp_path, model=str(model), rows=rows, layout={"dp": 4}, global_batch_size=4, steps=2)
    settings["optimizer"] = {"name": "sgd", "lr": 0.01}
    limited = Workers()
    try:
        first, second = train(
            limited, {**settings, "sharding": "full"}, tmp_path / "full", shares=(1, 1, 1, 1), prepare=limit_memory
        )
        assert second["loss"] < first["loss"]
        with pytest.raises(UniOrchError, match="out of memory"):
            limited.run({**settings, "sharding": "optimizer"}, tmp_path / "optimizer", prepare=limit_memory)
    finally:
        limited.close()
