"""Uneven data parallelism computes what one device would."""

from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.jobs import job_settings, make_model, ragged_rows, replica
from tests.support.ranks import exported_model, train
from tests.support.reference import assert_same_curve, assert_same_weights, padded, train_plainly
from uniorch.core.errors import InputError, UniOrchError
from uniorch.train.data.order import SampleOrder

FIVE_TWO_ONE = [replica(5, (4, 0), microbatch_size=2), replica(2, (4, 1)), replica(1, (4, 2))]


@pytest.mark.parametrize(
    "optimizer",
    [
        {"name": "sgd", "lr": 0.3, "max_grad_norm": 0.5},
        {"name": "sgd", "lr": 0.05, "max_grad_norm": None, "momentum": 0.9, "weight_decay": 0.1, "schedule": "linear"},
        {"name": "adamw", "lr": 3e-3, "weight_decay": 0.1, "schedule": "cosine", "warmup_steps": 3},
    ],
    ids=["clipped", "momentum", "adamw"],
)
def test_t1_ragged_samples_split_unevenly_match_one_process(tmp_path, optimizer):
    settings = job_settings(tmp_path, steps=10, layout=FIVE_TWO_ONE, optimizer=optimizer)
    model, expected = train_plainly(settings)
    assert_same_curve(train(settings, tmp_path / "out"), expected)
    assert_same_weights(exported_model(tmp_path / "out"), model, tolerance=1e-4)


@pytest.mark.parametrize("shuffle", [True, False])
def test_t1_each_sample_is_used_once_per_epoch(shuffle):
    order = SampleOrder(21, 8, seed=3, shuffle=shuffle)
    drawn = [index for step in range(1, 9) for index in order.batch(step)]
    epochs = [drawn[start : start + 21] for start in (0, 21, 42)]
    assert all(Counter(epoch) == Counter(range(21)) for epoch in epochs)
    assert (epochs[0] != epochs[1]) == shuffle
    assert SampleOrder(21, 8, seed=3, shuffle=shuffle).batch(6) == drawn[40:48]


def test_t2_targets_are_counted_after_the_shift(tmp_path):
    rows = [{"input_ids": [5, 6, 7, 8, 9]}, {"input_ids": [9, 3, 4, 1, 2]}]
    layout = [replica(1, (4, 0)), replica(1, (4, 1))]
    settings = job_settings(tmp_path, rows=rows, global_batch_size=2, steps=1, layout=layout)
    [row] = train(settings, tmp_path / "out")
    batch = padded(rows)
    logits = AutoModelForCausalLM.from_pretrained(settings["model"])(batch["input_ids"]).logits
    total = torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:], reduction="sum")
    assert (row["tokens"], row["input_tokens"]) == (8, 10)
    assert row["loss"] == pytest.approx(total.item() / 8, rel=1e-5)


def masked(row):
    return {**row, "labels": [-100] * len(row["input_ids"])}


def test_t3_ranks_without_a_target_or_a_sample_still_match(tmp_path):
    rows = [masked(row) if index >= 5 else row for index, row in enumerate(ragged_rows(8))]
    settings = job_settings(tmp_path, rows=rows, layout=[*FIVE_TWO_ONE, replica(0, (4, 3))])
    assert_same_curve(train(settings, tmp_path / "out"), train_plainly(settings)[1])


def test_t3_a_batch_without_a_target_changes_nothing(tmp_path):
    rows = ragged_rows(8)
    settings = job_settings(tmp_path, rows=[*map(masked, rows), *rows], steps=2, layout=FIVE_TWO_ONE)
    empty, full = train(settings, tmp_path / "out")
    assert (empty["tokens"], empty["loss"], empty["grad_norm"]) == (0, 0, 0)
    assert_same_curve([full], train_plainly(job_settings(tmp_path / "plain", rows=rows, steps=1))[1])


def test_t3_data_without_any_target_is_refused(tmp_path):
    settings = job_settings(tmp_path, rows=[*map(masked, ragged_rows(8)), {"input_ids": [4]}], layout=FIVE_TWO_ONE)
    with pytest.raises(InputError, match=r"data\.jsonl: no row has a target"):
        train(settings, tmp_path / "out")


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_t4_the_seed_alone_decides_initial_weights_and_sample_order(tmp_path, kind):
    model = str(make_model(tmp_path / "config-only", kind, weights=False))
    layouts = [[replica(8, (4, 0))], FIVE_TWO_ONE, [replica(3, (1, 0, 1), (3, 2)), replica(5, (4, 3))]]

    def run(name, **changes):
        return train(job_settings(tmp_path, model=model, shuffle=True, **changes), tmp_path / name)

    alone, *others = (run(f"out{index}", layout=layout, seed=7) for index, layout in enumerate(layouts))
    for metrics in others:
        assert_same_curve(metrics, alone)
        assert [row["tokens"] for row in metrics] == [row["tokens"] for row in alone]
    other_seed = run("other", layout=layouts[0], seed=8)
    assert [row["tokens"] for row in other_seed] != [row["tokens"] for row in alone]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bloom"])
def test_weights_from_a_config_follow_the_models_own_initialisation(tmp_path, kind):
    folder = make_model(tmp_path / "config-only", kind, weights=False)
    frozen = {"name": "sgd", "lr": 0}
    train(job_settings(tmp_path, model=str(folder), steps=1, optimizer=frozen), tmp_path / "out", devices=1)
    ours = exported_model(tmp_path / "out")
    for name, theirs in AutoModelForCausalLM.from_config(ours.config).named_parameters():
        values = ours.get_parameter(name)
        assert values.std().item() == pytest.approx(theirs.std().item(), rel=0.2), name
        assert values.mean().item() == pytest.approx(theirs.mean().item(), abs=0.005), name


@pytest.mark.parametrize("kind", ["gemma2", "mixtral", "gpt_neox"])
def test_a_model_that_no_plugin_knows_trains_unchanged(tmp_path, kind):
    settings = job_settings(tmp_path, kind, layout=FIVE_TWO_ONE, recompute="full")
    model, expected = train_plainly(settings)
    assert_same_curve(train(settings, tmp_path / "out"), expected)
    assert_same_weights(exported_model(tmp_path / "out"), model)


def test_a_run_that_diverges_stops_with_a_remedy(tmp_path):
    settings = job_settings(tmp_path, optimizer={"name": "sgd", "lr": 1e30, "max_grad_norm": 0}, layout=FIVE_TWO_ONE)
    with pytest.raises(UniOrchError, match=r"not finite.*lower optimizer\.lr"):
        train(settings, tmp_path / "out")
