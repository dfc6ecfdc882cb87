"""Mirrors and handovers on stand-in accelerators, which raise where a stream touches what another has not finished."""

import pytest

from tests.support.jobs import job_settings, replica
from tests.support.reference import assert_same_curve, train_plainly
from tests.train.recovery.members import UNAWARE, Fault, Members
from tests.vendors.fleet import Ranks
from tests.vendors.standins import ascend, device, nvidia
from uniorch.core.chip import chip_backends
from uniorch.core.host.plugin_loader import Plugins
from uniorch.hal.inventory import discover
from uniorch.train.recovery.mirror import Mirrors
from uniorch.train.trainer import Trainer


def counted(index, monkeypatch):
    steps, step, finish = [], Trainer.step, Mirrors.finish_step

    def counting(self, number):
        before = device.counts.copy()
        steps.append({})
        report = step(self, number)
        steps[-1] |= {name: device.counts[name] - before[name] for name in ("syncs", "reads", "bytes_to_host")}
        return report

    def finishing(self):
        steps[-1]["sent_early"] = len(self._sending._works)
        finish(self)

    monkeypatch.setattr(Trainer, "step", counting)
    monkeypatch.setattr(Mirrors, "finish_step", finishing)
    return steps


@pytest.fixture
def members(machine):
    """Three GPUs, and an NPU without a fused optimizer."""
    nvidia.add_gpus(machine, *map(nvidia.gpu, range(3)))
    ascend.add_npus(machine, ascend.npu(0, "910B3"))
    found = discover("local", chip_backends(Plugins.installed())).node.devices
    devices = [each for vendor in ("nvidia", "ascend") for each in found if each.backend == vendor]
    members = Members(4, devices, Ranks.on(machine, devices, attach=True))
    yield members
    members.close()


def test_mirrors_leave_the_host_out_and_survive_a_death(members, machine, tmp_path):
    optimizer = {"name": "adamw", "lr": 3e-3, "weight_decay": 0.1, "max_grad_norm": 0.5}
    settings = job_settings(tmp_path, layers=2, global_batch_size=4, steps=9, optimizer=optimizer)
    members.begin(settings, tmp_path / "run")
    twins = members.attempt([replica(3, (2, 0)), replica(1, (2, 1))], 2, patch=counted)
    assert ("all_reduce", "float32") in machine.library_calls("nccl")
    mixed = members.attempt([replica(2, (2, 0)), replica(2, (1, 1), (1, 2))], 4, patch=counted)
    for outcome in (*twins.values(), *mixed.values()):
        steady = outcome.inspected[-1]
        assert (steady["syncs"], steady["reads"]) == (0, 1)
        assert steady["bytes_to_host"] <= 16
        assert not steady["sent_early"]

    everyone = [replica(1, (2, index)) for index in range(4)]
    members.attempt(everyone, 6, faults={0: Fault("timings"), 3: UNAWARE})
    # No earlier in the step: a stand-in's kernels block the host, and an exception in its backward pass is fatal.
    members.attempt(everyone, 8, sharding="full", faults={2: Fault("totals")})
    last = members.attempt([replica(3, (2, 1)), replica(1, (2, 3))], 9, leavers=[0])
    assert last[1].settled.step == 7
    assert_same_curve(list(members.rows.values()), train_plainly(settings)[1])
