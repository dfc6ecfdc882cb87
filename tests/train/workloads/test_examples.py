"""The examples of models that are not language models."""

import runpy
from pathlib import Path

import pytest
import torch

from tests.support.ranks import train
from tests.support.reference import assert_same_curve, train_plainly
from uniorch.core.job import Job

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.parametrize("example", ["documents/layoutlmv3.yaml", "detection/yolos.yaml"])
def test_an_example_split_unevenly_matches_one_process(tmp_path, example):
    job = Job.from_file(EXAMPLES / example)
    layout = [{"samples": count, "stages": [{"devices": [f"local/{index}"]}]} for index, count in enumerate([5, 2, 1])]
    optimizer = {"name": "sgd", "lr": 0.02}
    settings = {"factory": job.factory, "global_batch_size": 8, "steps": 5, "shuffle": False, "optimizer": optimizer}
    path, _, function = job.factory.rpartition(":")
    factory = runpy.run_path(path)[function]
    torch.manual_seed(job.seed)
    task = factory()

    def loss_of_step(step):
        total, count = task.loss(task.model, task.collate(task.dataset[8 * step : 8 * step + 8]))
        return total / count

    expected = train_plainly(settings, task.model, loss_of_step)[1]
    assert_same_curve(train({**settings, "layout": layout}, tmp_path / "out"), expected)
