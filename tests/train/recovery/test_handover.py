"""Whatever interrupts an attempt, and whatever plan follows it, the run is that of one undisturbed process."""

import time

import pytest
import torch

from tests.support.jobs import job_settings, replica
from tests.support.overflow import overflow_in_pass
from tests.support.reference import assert_same_curve, train_plainly
from tests.support.tasks import plain_curve, task_settings
from tests.train.recovery.members import UNAWARE, Fault, Members, assert_copies_equal
from uniorch.train.trainer import Trainer
from uniorch.train.workloads.factory import FactoryWorkload

ADAMW = {"name": "adamw", "lr": 3e-3, "weight_decay": 0.1, "max_grad_norm": 0.5, "schedule": "cosine"}
MOMENTUM = {"name": "sgd", "lr": 0.05, "momentum": 0.9, "weight_decay": 0.1, "max_grad_norm": 0.5}


@pytest.fixture(scope="module")
def members():
    members = Members(5)
    yield members
    members.close()


def replicas(*devices, layers=2):
    """Of a batch of 8, in unequal parts."""
    counts = [1] * (len(devices) - 1) + [9 - len(devices)]
    return [replica(count, (layers, device)) for count, device in zip(counts, devices, strict=True)]


def whole(*devices):
    """The same for a factory's model."""
    return replicas(*devices, layers=1)


def settled_step(outcomes):
    [(step, missing)] = {(each.settled.step, each.settled.missing) for each in outcomes.values() if each.settled}
    assert not missing
    return step


def undisturbed(members, settings, folder):
    members.begin(settings, folder)
    [outcome] = members.attempt({"dp": 1}, settings["steps"]).values()
    return list(members.rows.values()), outcome


def test_a_step_commits_on_all_ranks_or_on_none(members, tmp_path):
    """Each attempt takes one step, in which one rank dies. It is back, with nothing, in the next."""
    cases = [
        ({0: Fault("forward")}, False),
        ({1: Fault("sum")}, False),
        ({2: Fault("mirror")}, False),
        ({0: Fault("totals")}, False),
        ({0: Fault("totals", after=True), 1: UNAWARE, 2: UNAWARE}, False),
        ({0: Fault("timings", after=True)}, True),
        ({0: Fault("update", after=True), 2: UNAWARE}, True),
        ({1: Fault("update", after=True, dies=False)}, True),
        ({1: Fault("timings"), 2: UNAWARE}, True),
        ({2: Fault("evaluation")}, True),
    ]
    settings = {**task_settings(), "optimizer": ADAMW, "steps": 7}
    _, oracle = undisturbed(members, settings, tmp_path)
    members.begin(settings, tmp_path)
    members.attempt(whole(0, 1, 2), done := 1)
    for faults, commits in cases:
        assert settled_step(members.attempt(whole(0, 1, 2), done + 1, faults=faults)) == done
        done += commits
    last = members.attempt(whole(0, 1, 2), 7)
    assert settled_step(last) == done
    assert_same_curve(list(members.rows.values()), plain_curve(settings))
    assert_copies_equal(last, oracle.blocks, 2)
    assert last[0].eval_loss == pytest.approx(oracle.eval_loss, rel=1e-5)
    assert last[0].settled.updates["unused.weight"] == 0


def test_the_state_follows_any_change_of_plan(members, tmp_path):
    settings = job_settings(tmp_path, layers=2, optimizer=ADAMW, steps=9)
    _, oracle = undisturbed(members, settings, tmp_path / "alone")
    members.begin(settings, tmp_path / "run")
    piped = [replica(5, (1, 0), (1, 1)), replica(3, (1, 2), (1, 3))]
    members.attempt(piped, 2, mirrors=[3, 2, 1, 0], faults={1: Fault("timings"), 2: UNAWARE})
    mixed = [replica(3, (2, 0, 4)), replica(5, (1, 2), (1, 3))]
    assert settled_step(members.attempt(mixed, 4, mirrors=[1, 0, 0, 0], faults={3: Fault("sum")})) == 2
    full = {"sharding": "full", "shares": [1, 5, 2]}
    assert settled_step(members.attempt(replicas(0, 2, 4), 5, **full, faults={0: Fault("timings"), 4: UNAWARE})) == 3
    assert settled_step(members.attempt(mixed, 7, sharding="full", faults={2: Fault("sum")})) == 5
    assert settled_step(members.attempt(replicas(1, 2), 7, shares=[1, 3], leavers=[0, 3, 4])) == 6
    assert settled_step(members.attempt([replica(8, (1, 1), (1, 2))], 8, faults={1: Fault("timings")})) == 7
    last = members.attempt(replicas(2, 3), 9)
    assert settled_step(last) == 8
    model, curve = train_plainly(settings)
    assert_same_curve(list(members.rows.values()), curve)
    assert_copies_equal(last, oracle.blocks, 2, tolerance=1e-3)
    for piece, (master, *_) in last[3].blocks:
        expected = model.get_parameter(piece.name).detach()[piece.slices]
        torch.testing.assert_close(torch.from_numpy(master), expected, rtol=1e-4, atol=1e-4)


def test_a_second_death_during_the_handover_loses_nothing(members, tmp_path):
    settings = {**task_settings(), "optimizer": MOMENTUM, "steps": 3}
    _, oracle = undisturbed(members, settings, tmp_path)
    members.begin(settings, tmp_path)
    pairs = {"mirrors": [1, 0, 3, 2]}
    for step, second in enumerate((Fault("parking"), Fault("delivery", after=True)), 1):
        members.attempt(whole(0, 1, 2, 3), step, **pairs, faults={0: Fault("timings"), 1: UNAWARE})
        members.attempt(whole(1, 2, 3), step, faults={2: second})
    # Rank 1 and its new mirror have the new state whole, and nothing else is left of what rank 0 owned.
    assert settled_step(members.attempt(whole(1, 3), 2, faults={1: Fault("filling", after=True)})) == 2
    last = members.attempt(whole(3, 4), 3)
    assert settled_step(last) == 2
    assert_copies_equal(last, oracle.blocks, 2)


def test_a_stale_state_is_never_taken_and_a_lost_one_is_named(members, tmp_path):
    settings = {**task_settings(width=64), "optimizer": MOMENTUM}
    members.begin(settings, tmp_path)
    # Member 0 alone commits step 2, and then freezes with its state. The others drop that step.
    members.attempt(whole(0, 1, 2), 2, faults={0: Fault("timings", dies=False), 1: UNAWARE, 2: UNAWARE})
    members.attempt(whole(1, 2), 2, faults={1: Fault("delivery", dies=False)})
    assert settled_step(members.attempt(whole(0, 1, 2), 2)) == 1
    members.attempt(whole(0, 1), 3, leavers=[2])
    members.attempt(whole(1, 2, 3), 4)
    lost = members.attempt(whole(0, 1), 1)
    assert [(each.settled.step, bool(each.settled.missing)) for each in lost.values()] == [(4, True)] * 2
    assert lost[0].reports[0].step == 1
    # These two are of the attempt before the last, and would have all of step 4.
    assert [each.settled for each in members.attempt(whole(2, 3), 1, oldest=6).values()] == [None, None]


def test_the_buffers_are_rank_0_s_of_the_last_committed_step(members, tmp_path):
    settings = {**task_settings(batch_norm=True), "steps": 3}
    layout = [replica(4, (1, 0)), replica(4, (1, 1))]
    members.begin(settings, tmp_path)
    expected = members.attempt(layout, 3)
    members.begin(settings, tmp_path)
    members.attempt(layout, 2, faults={0: Fault("totals")})
    members.attempt(layout, 2, faults={0: Fault("totals", after=True, dies=False), 1: Fault("totals", after=True)})
    members.attempt(layout, 2, faults={0: Fault("timings", dies=False), 1: UNAWARE})
    last = members.attempt(layout, 3)
    buffers = [[each for each in outcomes[1].blocks if "buffer/" in each[0].name] for outcomes in (last, expected)]
    assert len(buffers[0]) == 5
    torch.testing.assert_close(*map(dict, buffers), rtol=0, atol=0)
    assert last[0].eval_loss == expected[0].eval_loss


def overflow_in_the_first_pass(index, monkeypatch):
    overflow_in_pass(1, index, monkeypatch)


def test_adapters_in_fp16_keep_their_loss_scale_and_their_base(members, tmp_path):
    settings = job_settings(tmp_path, layers=2, lora={"rank": 4}, precision="fp16", optimizer=MOMENTUM, steps=5)
    curve, oracle = undisturbed(members, settings, tmp_path / "alone")
    members.begin(settings, tmp_path / "run")
    members.attempt(replicas(0, 1), 2, patch=overflow_in_the_first_pass, faults={0: Fault("timings"), 1: UNAWARE})
    members.attempt(replicas(1, 2, 3), 3, sharding="full", patch=overflow_in_the_first_pass)
    last = members.attempt([replica(8, (2, 1, 2))], 5, leavers=[3])
    assert last[1].scales == [oracle.scales[-1] / 16] * 2
    assert_same_curve(list(members.rows.values()), curve, tolerance=0.005)
    assert_copies_equal(last, oracle.blocks, 2, tolerance=0.02)


def evaluate_slowly(index, monkeypatch):
    run, step, clock = FactoryWorkload.run, Trainer.step, time.perf_counter

    def slow(self, dataset, indices, backward):
        if not backward:
            late = time.perf_counter() + 1000 - clock()
            monkeypatch.setattr(time, "perf_counter", lambda: clock() + late)
        return run(self, dataset, indices, backward)

    def after_evaluating(self, number):
        self.evaluate()
        return step(self, number)

    monkeypatch.setattr(FactoryWorkload, "run", slow)
    monkeypatch.setattr(Trainer, "step", after_evaluating)


def test_an_evaluation_is_no_part_of_a_step_s_time_and_a_mirror_s_update_is(members, tmp_path):
    members.begin(task_settings(), tmp_path)
    report = members.attempt(whole(0, 1), 2, patch=evaluate_slowly)[0].reports[-1]
    assert report.step_seconds < 500
    assert all(each.pass_seconds < 500 and each.update_seconds > 0 for each in report.ranks)
    assert any(each.mirror_seconds > 0 for each in report.ranks)
