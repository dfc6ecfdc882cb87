"""Inside one island a step leaves the host out, and its memory does not grow with the micro-batches.

The stand-in devices count, and raise where a stream touches what another has not finished. They time nothing.
"""

import pytest
import torch

from tests.support.jobs import job_settings, make_model, read_metrics, replica
from tests.support.ranks import exported_model
from tests.support.reference import assert_same_curve, assert_same_weights, train_plainly
from tests.vendors.fleet import Ranks, run_on
from tests.vendors.standins import ascend, device, nvidia
from uniorch.core.chip import chip_backends
from uniorch.core.host.plugin_loader import Plugins
from uniorch.hal.inventory import discover
from uniorch.train import trainer
from uniorch.train.parallel.data_parallel import DistributedParameters

LAYOUTS = {
    "data, in unequal shares": [replica(3, (4, 0), microbatch_size=2), replica(1, (4, 1))],
    "tensor and data, in equal shares": [replica(2, (4, 0, 1)), replica(2, (4, 3, 4))],
    "a pipeline beside another tensor degree": [replica(3, (2, 0), (2, 1, 2), microbatch_size=1), replica(1, (4, 3))],
    "interleaved": [replica(4, (2, 0, 1), (2, 2), interleave=2, microbatch_size=2)],
}
WITH_ADAMW = ("data, in unequal shares", "a pipeline beside another tensor degree")


class Watched(Ranks):
    """Afterwards each rank reports on each of its steps."""

    def __call__(self, rank):
        super().__call__(rank)
        steps, step, finish = [], trainer.Trainer.step, DistributedParameters.finish_reduction

        def counted(self, *arguments):
            before = device.counts.copy()
            arriving = sum(getattr(bucket, "gathering", False) for bucket in self.weights.buckets)
            steps.append({"arriving": arriving, "buckets": len(self.weights.buckets)})
            torch.get_device_module(self._layout.device).reset_peak_memory_stats()
            report = step(self, *arguments)
            steps[-1] |= {name: device.counts[name] - before[name] for name in ("syncs", "reads", "bytes_to_host")}
            steps[-1] |= {"timings": report.ranks, "peak_bytes": device.Allocation.peak_bytes}
            return report

        def finished(self):
            steps[-1]["left_early"] = self._started
            finish(self)

        trainer.Trainer.step, DistributedParameters.finish_reduction = counted, finished
        trainer.is_timed = lambda steps_done: steps_done == 1
        init = trainer.Trainer.__init__
        trainer.Trainer.__init__ = lambda *arguments, **options: init(*arguments, **options | {"watched": True})
        return lambda: steps


def devices_of(machine, vendor):
    nvidia.add_gpus(machine, *map(nvidia.gpu, range(5)))
    ascend.add_npus(machine, *(ascend.npu(number, "910B3") for number in range(5)))
    found = discover("local", chip_backends(Plugins.installed())).node.devices
    return [each for each in found if each.backend == vendor]


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_steady_step_reads_the_device_once_and_never_waits_for_it(machine, tmp_path, name):
    vendor = "ascend" if "unequal" in name else "nvidia"  # The first has no fused optimizer.
    kind = {"name": "adamw", "lr": 3e-3} if name in WITH_ADAMW else {"name": "sgd", "lr": 0.3, "momentum": 0.9}
    optimizer = {**kind, "weight_decay": 0.1, "max_grad_norm": 0.5}
    model = str(make_model(tmp_path / "model", tie_word_embeddings="pipeline" in name))
    settings = job_settings(
        tmp_path, model=model, layout=LAYOUTS[name], global_batch_size=4, steps=3, optimizer=optimizer
    )
    ranks = run_on(machine, devices_of(machine, vendor), settings, tmp_path / "run", Watched)
    for _, *steady in ranks:
        for step in steady:
            assert (step["syncs"], step["reads"]) == (0, 1)
            assert step["bytes_to_host"] <= 16
            assert step["arriving"] == step["buckets"] > 1
            assert step["left_early"] >= step["buckets"] / 2
    timed, last = (step["timings"] for step in ranks[0][1:])
    assert len(last) == len(ranks)
    assert all(sum(each.operator_shares) == pytest.approx(1) for each in timed)
    assert all(0 < each.busy_seconds <= each.pass_seconds and each.update_seconds > 0 for each in last)
    assert all(0 < each.peak_memory_bytes <= steps[-1]["peak_bytes"] for each, steps in zip(last, ranks, strict=True))
    trained, expected = train_plainly(settings)
    assert_same_curve(read_metrics(tmp_path / "run"), expected)
    assert_same_weights(exported_model(tmp_path / "run"), trained, tolerance=1e-4)


@pytest.mark.parametrize("interleave", [1, 2])
def test_a_pipeline_s_memory_does_not_grow_with_the_microbatches(machine, tmp_path, interleave):
    """The first step has 6 micro-batches and the second 14, as rows without a target are not run."""
    row, width = {"input_ids": list(range(1, 17))}, 64
    rows = [row] * 6 + [{**row, "labels": [-100] * 16}] * 8 + [row] * 14
    model = str(make_model(tmp_path / "model", hidden_size=width))
    layout = [replica(14, (2, 0), (2, 1), interleave=interleave, microbatch_size=1)]
    settings = job_settings(tmp_path, model=model, rows=rows, layout=layout, global_batch_size=14, steps=2)
    activation_bytes = 16 * width * 4
    for few, many in run_on(machine, devices_of(machine, "nvidia"), settings, tmp_path / "run", Watched):
        assert many["peak_bytes"] - few["peak_bytes"] < 2 * activation_bytes  # The tokens do lie on the device.


def test_mixed_tensor_degrees_keep_no_copy_of_the_gradients(machine, tmp_path):
    model = str(make_model(tmp_path / "model", layers=2, hidden_size=128, intermediate_size=512))
    peaks, gradient_bytes = [], 4 * 2 * 3 * 128 * 512  # Of the MLPs.
    for beside in ((1,), (1, 2)):
        layout = [replica(1, (2, 0)), replica(1, (2, *beside))]
        settings = job_settings(tmp_path, model=model, layout=layout, global_batch_size=2, steps=2, precision="bf16")
        ranks = run_on(machine, devices_of(machine, "nvidia"), settings, tmp_path / f"run{len(beside)}", Watched)
        peaks.append(ranks[0][-1]["peak_bytes"])
    assert peaks[1] - peaks[0] < gradient_bytes / 4  # Its share of the masters is not quite the same.


def test_a_fully_sharded_step_reads_the_device_once_and_never_waits_for_it(machine, tmp_path):
    layout = [replica(3, (4, 0, 1), microbatch_size=2), replica(1, (4, 2))]
    settings = job_settings(tmp_path, layout=layout, global_batch_size=4, steps=2, sharding="full")
    for _, steady in run_on(machine, devices_of(machine, "nvidia"), settings, tmp_path / "run", Watched):
        assert (steady["syncs"], steady["reads"]) == (0, 1)
        assert steady["bytes_to_host"] <= 16
    assert_same_curve(read_metrics(tmp_path / "run"), train_plainly(settings)[1])
