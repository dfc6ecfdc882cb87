"""Each device has its own number type, and all share one loss scale."""

import pytest
import torch

from tests.support.jobs import job_settings, replica
from tests.support.ranks import exported_model, train
from tests.support.reference import assert_same_curve, train_plainly
from uniorch.core.errors import UniOrchError


def typed(layout, *precisions):
    stages = [stage for each in layout for stage in each["stages"]]
    for stage, precision in zip(stages, precisions, strict=True):
        stage["precision"] = precision
    return layout


def test_t9_three_types_in_one_job_stay_close_to_fp32(tmp_path):
    layout = typed([replica(5, (2, 0), (2, 1, 2)), replica(3, (4, 3))], "fp16", "bf16", "fp32")
    settings = job_settings(tmp_path, layout=layout)
    assert_same_curve(train(settings, tmp_path / "out"), train_plainly(settings)[1], tolerance=0.02)


def test_master_weights_keep_updates_that_bf16_would_round_away(tmp_path):
    optimizer = {"name": "sgd", "lr": 1e-4}
    settings = job_settings(tmp_path, precision="bf16", optimizer=optimizer, layout={"dp": 2})
    train(settings, tmp_path / "out")
    start = train_plainly({**settings, "steps": 0})[0].model.norm.weight
    ours, plain = exported_model(tmp_path / "out").model.norm.weight, train_plainly(settings)[0].model.norm.weight
    assert 0 < (plain - start).abs().max() < 2**-10
    assert torch.cosine_similarity(ours - start, plain - start, dim=0) > 0.95


def overflow_on_rank_one(rank, passes):
    from uniorch.train.workloads.causal_lm import LanguageModelWorkload

    run, calls = LanguageModelWorkload.run, []

    def overflowing(self, dataset, indices, backward):
        calls.append(None)
        spoilt = rank == 1 and len(calls) in passes
        return run(self, dataset, indices, type(backward)(1e30, backward.begin) if spoilt else backward)

    LanguageModelWorkload.run = overflowing


def overflow_once(rank):
    overflow_on_rank_one(rank, passes=[3])


def overflow_for_ever(rank):
    overflow_on_rank_one(rank, passes=range(3, 1000))


def test_t9_an_overflow_on_one_rank_makes_all_skip_and_loses_no_batch(tmp_path):
    settings = job_settings(tmp_path, layout=typed([replica(5, (4, 0)), replica(3, (4, 1))], "fp32", "fp16"))
    metrics = train(settings, tmp_path / "out", prepare=overflow_once)
    assert [row["loss_scale"] for row in metrics] == [65536, 65536, 16384, 16384, 16384]
    assert_same_curve(metrics, train_plainly(settings)[1], tolerance=0.005)


def test_t9_endless_overflow_fails_the_job(tmp_path):
    settings = job_settings(tmp_path, precision="fp16", layout={"dp": 2})
    with pytest.raises(UniOrchError, match=r"step 3: .*not finite.*bf16 or fp32"):
        train(settings, tmp_path / "out", prepare=overflow_for_ever)
