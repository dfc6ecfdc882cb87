"""Workers that go from attempt to attempt end where an undisturbed run does."""

import errno
import os
import shutil
import time
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

from tests.support.jobs import job_settings, ragged_rows, read_metrics, read_status, replica, write_rows
from tests.support.ranks import exported_model, train
from tests.support.reference import assert_same_curve, assert_same_weights
from tests.support.tasks import plain_curve, task_settings
from tests.train.attempts.crew import Crew, belongings, die
from uniorch.core.errors import InputError
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.worker_protocol import Failure, Joined, Paused, StandbyReady, StepReport, Training
from uniorch.train.attempts.failures import describe
from uniorch.train.attempts.reporter import FirstRankReporter
from uniorch.train.trainer import Trainer

calls = Counter()
traps = {}


def alone(*indices, layers=4):
    """A replica on each of those devices."""
    shares = [len(range(8)[at :: len(indices)]) for at in range(len(indices))]
    return [replica(samples, (layers, index)) for samples, index in zip(shares, indices, strict=True)]


def watch(_index):
    """In a worker: counts the calls of some functions, and springs the trap that is set at one."""
    from uniorch.train.checkpoint import saver
    from uniorch.train.model.source import ModelSource
    from uniorch.train.parallel.stage_module import StageModule

    def watched(name, function):
        def call(*arguments, **options):
            calls[name] += 1
            traps.pop(name, lambda: None)()
            return function(*arguments, **options)

        return call

    points = {Trainer: ["evaluate", "step"], FirstRankReporter: ["stepped"], saver: ["write_shard"]}
    for owner, names in (points | {ModelSource: ["meta_model", "read"], StageModule: ["inspect"]}).items():
        for name in names:
            setattr(owner, name, watched(name, getattr(owner, name)))


def set_trap(name, action=die):
    traps[name] = action


def counted():
    return dict(calls)


def place():
    return [int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")]


def test_a_language_model_goes_through_layouts_and_deaths(tmp_path):
    optimizer = {"name": "sgd", "lr": 0.1, "momentum": 0.9, "max_grad_norm": 0.5}
    held_out = str(write_rows(tmp_path / "held-out.jsonl", ragged_rows(6, seed=1)))
    settings = job_settings(tmp_path, steps=12, optimizer=optimizer, eval_data=held_out, eval_every=2)
    settings |= {"checkpoint_every": 9, "layout": alone(0)}
    undisturbed = train(settings, tmp_path / "undisturbed")
    tensor_parallel = [replica(5, (4, 0, 1)), replica(3, (4, 2))]
    with Crew(settings, tmp_path / "out", watch) as crew:
        assert crew.step(alone(0, 1, 2)) == 1
        survivor = crew.pid(2)
        write_rows(Path(settings["data"]), ragged_rows(9, seed=2))
        assert crew.step([replica(8, (1, 0), (2, 1), (1, 2))]) == 2
        assert crew.step(tensor_parallel) == 3
        assert crew.step([replica(4, (4, 0, 2)), replica(4, (4, 1))], order=[1, 0, 2]) == 4
        assert crew.step(alone(0, 1, 2), sharding="full") == 5

        crew.ask(0, partial(set_trap, "evaluate"))
        crew.begin(alone(0, 1, 2))
        assert crew.expect(Failure, 2).secondary
        before = crew.ask(2, counted)
        crew.kill(0)
        crew.ask(1, partial(set_trap, "stepped", partial(set_trap, "stepped")))
        crew.begin(alone(1, 2), standbys=[0])
        assert crew.expect(Training).step == 6
        assert crew.expect(Failure, 2).secondary
        crew.kill(1)
        assert crew.step(alone(2), standbys=[0]) == 8
        after = crew.ask(2, counted)
        assert [after[name] for name in ("meta_model", "read", "inspect")] == [
            before[name] for name in ("meta_model", "read", "inspect")
        ]
        crew.ask(0, belongings)
        warm = crew.ask(0, counted)

        crew.ask(0, partial(set_trap, "write_shard"))
        crew.begin(alone(0, 2), order=[2, 0], pause=True)
        assert crew.expect(Failure, 2).secondary
        crew.kill(0)
        assert warm["meta_model"] > 0
        assert not OutputFolder(tmp_path / "out").checkpoint_steps()
        assert crew.step(alone(2)) == 10
        assert OutputFolder(tmp_path / "out").checkpoint_steps() == [9]
        assert crew.pid(2) == survivor

        crew.begin(alone(3), leavers=[2])
        crew.expect(StandbyReady, 2)
        assert crew.status(3) == 0
        assert {each.source for each in crew.heard if isinstance(each, Training)} == {"start", "peers"}
    rows = read_metrics(tmp_path / "out")
    assert_same_curve(rows, undisturbed)
    for key in ("step", "tokens", "input_tokens", "lr", "eval_loss"):
        assert [row.get(key, 0) for row in rows] == pytest.approx([row.get(key, 0) for row in undisturbed], rel=1e-4)
    assert all(sum(row["samples"]) == 8 for row in rows)
    assert_same_weights(exported_model(tmp_path / "out"), exported_model(tmp_path / "undisturbed"))
    assert read_status(tmp_path / "out")["state"] == "succeeded"


def test_nothing_piles_up_over_attempts(tmp_path):
    settings = job_settings(tmp_path, steps=1000, layout=alone(0), lora={"rank": 2}, checkpoint_every=3)
    layouts = [alone(0, 1), alone(0, 1), [replica(8, (2, 0), (2, 1))], [replica(8, (4, 0, 1))]]
    with Crew(settings, tmp_path / "out") as crew:

        def one_round():
            crew.step(alone(0, 1), sharding="full")
            for layout in layouts:
                crew.begin(layout, order=[crew.attempt % 2, 1 - crew.attempt % 2])
                crew.expect(StepReport)
            crew.step(alone(0, 1))
            return [crew.ask(index, belongings) for index in (0, 1)]

        first = one_round()
        for _ in range(int(os.environ.get("ROUNDS", "1"))):
            last = one_round()
    assert last == first
    rows = read_metrics(tmp_path / "out")
    assert [row["step"] for row in rows] == list(range(1, len(rows) + 1))


def crawl():
    """Each micro-batch of this worker's next step takes long."""
    from uniorch.train.workloads import factory

    on_device = factory._on_device

    def slowly(value, device):
        calls["crawled"] += 1
        time.sleep(0.5)
        return on_device(value, device)

    factory._on_device = slowly
    set_trap("step", partial(setattr, factory, "_on_device", on_device))


def test_a_factory_is_interrupted_anywhere_and_falls_back_where_no_copy_is_left(tmp_path, capfd):
    settings = {**task_settings(), "steps": 6, "checkpoint_every": 2, "layout": factory_layout(0)}
    with Crew(settings, tmp_path / "out", watch) as crew:
        assert crew.step(factory_layout(0, 1, 2)) == 1
        crew.kill(1)
        crew.kill(2)
        crew.begin(factory_layout(0), pause=True)
        assert (crew.expect(Training).source, crew.expect(Paused).step) == ("start", 1)

        crew.ask(0, partial(set_trap, "step", crawl))
        crew.begin([{**factory_layout(0)[0], "microbatch_size": 1}], standbys=[1, 2])
        while not crew.ask(0, counted).get("crawled"):
            time.sleep(0.01)
        crew.begin(factory_layout(0, 1, 2), order=[1, 2, 0], absent=[1])  # Its store is never served.
        crew.expect(Joined, 0)
        crew.begin(factory_layout(0, 1, 2), absent=[2])
        crew.expect(Joined, 0)
        assert crew.step(factory_layout(0, 1, 2), order=[2, 1, 0]) == 2
        assert [crew.ask(index, place) for index in range(3)] == [[2, 2, 3], [1, 1, 3], [0, 0, 3]]

        assert crew.step(factory_layout(0, 1, 2)) == 3
        crew.kill(1)
        crew.kill(2)
        crew.begin(factory_layout(0, 3), pause=True)
        assert (crew.expect(Training).source, crew.expect(Paused).step) == ("checkpoint", 3)

        assert crew.step(factory_layout(0, 3)) == 4
        crew.ask(0, partial(set_trap, "write_shard"))
        crew.begin(factory_layout(0, 3))
        assert crew.expect(Failure, 3).secondary
        crew.kill(0)
        crew.begin(factory_layout(3))
        assert crew.expect(Training).step == 6
        assert crew.status(3) == 0
    assert_same_curve(read_metrics(tmp_path / "out"), plain_curve(settings))
    assert read_metrics(tmp_path / "out")[-1]["eval_loss"] > 0
    assert OutputFolder(tmp_path / "out").checkpoint_steps()[-1] == 6


def factory_layout(*indices):
    return alone(*indices, layers=1)


def test_a_run_whose_folder_is_deleted_does_not_succeed(tmp_path):
    settings = {**task_settings(), "layout": factory_layout(0)}
    with Crew(settings, tmp_path / "out", watch) as crew:
        crew.step(factory_layout(0))
        crew.ask(0, partial(set_trap, "evaluate", partial(shutil.rmtree, tmp_path / "out")))
        crew.begin(factory_layout(0))
        failure = crew.expect(Failure)
        assert "was deleted" in failure.message
        assert not (failure.transient or failure.secondary)
        assert crew.status(0) != 0


def taken_for_bad_input(number):
    try:
        try:
            raise OSError(number, os.strerror(number), "model.safetensors")
        except OSError:
            raise InputError("model.safetensors: cannot be read") from None
    except InputError as error:
        return error


@pytest.mark.parametrize(
    ("error", "transient"),
    [
        (OSError(errno.EIO, "Input/output error"), True),
        (OSError(errno.ESTALE, "Stale file handle"), True),
        (taken_for_bad_input(errno.EIO), True),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), True),
        (OSError(errno.EACCES, "Permission denied"), False),
        (taken_for_bad_input(errno.ENOENT), False),
        (ZeroDivisionError(), False),
    ],
)
def test_only_errors_that_may_pass_are_worth_another_attempt(error, transient):
    failure = describe(error, 0)
    assert failure.transient == transient
    assert not (failure.secondary or (failure.bad_input and transient))
