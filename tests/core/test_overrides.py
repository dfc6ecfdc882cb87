"""``--set KEY=VALUE``."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from uniorch.core.errors import InputError
from uniorch.core.job import Job

FILE = """\
Model: org/model
data: rows.jsonl
global-batch-size: 4
epochs: 2
Optimizer: {LR: 0.1, name: sgd}
layout: [{samples: 4, stages: [{devices: [local/0]}]}]
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    (path := tmp_path_factory.mktemp("job") / "job.yaml").write_text(FILE)
    return path


def test_a_set_key_gives_the_job_of_a_file_that_has_it(path):
    changes = ["optimizer.lr=3e-5", "STEPS = 7", "lora.targets=[q_proj, v_proj]", "layout[0].samples=8", "name=a: b #1"]
    changes += ["global_batch_size=2", "global-batch-size=8", "data.columns.prompt=Question", "wandb.project=tides"]
    written = {
        "model": "org/model",
        "name": "a: b #1",
        "data": {"path": "rows.jsonl", "columns": {"prompt": "Question"}},
        "global_batch_size": 8,
        "steps": 7,
        "optimizer": {"lr": 3e-5, "name": "sgd"},
        "lora": {"targets": ["q_proj", "v_proj"]},
        "layout": [{"samples": 8, "stages": [{"devices": ["local/0"]}]}],
        "wandb": {"project": "tides"},
    }
    (other := path.with_name("other.json")).write_text(json.dumps(written))
    assert Job.from_file(path, changes).model_dump(exclude={"source"}) == Job.from_file(other).model_dump(
        exclude={"source"}
    )
    assert Job.from_file(path, ["layout=null"]).layout is None


def test_a_path_is_looked_for_where_the_user_is_and_then_beside_the_file(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here.jsonl").touch()
    job = Job.from_file(path, ["data=here.jsonl", "eval_data=there.jsonl"])
    assert (job.data, job.eval_data) == (str(tmp_path / "here.jsonl"), str(path.with_name("there.jsonl")))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["optimizer.lr"], "should read KEY=VALUE"),
        (["steps="], "--set steps: has no value"),
        (["optimizer.rl=1"], "--set optimizer.rl: unknown key; .*lr"),
        (["optimiser.lr=1"], "--set optimiser.lr: optimiser: unknown key; .*optimizer"),
        (["optimizer.lr=fast"], "--set optimizer.lr: should be a valid number, found 'fast'"),
        (["steps=3", "epochs=1"], "--set epochs: .*takes the place of steps"),
        (["layout.1.samples=2"], "layout: is a list of 1"),
        (["epochs.count=2"], "epochs: is a single value"),
        (["lora={rank: 4"], "is not valid YAML"),
        (["inference.task=eval"], "unknown key"),
        (["mlflow.tracking_uri=https://ada:hunter2@tracker.example"], "^(?!.*hunter2).*may hold a password"),
        (["wandb=0123abcd0123abcd"], "^(?!.*0123abcd).*should be true"),
    ],
)
def test_a_wrong_one_is_named(path, changes, message):
    with pytest.raises(InputError, match=message):
        Job.from_file(path, changes)


@given(
    st.lists(
        st.sampled_from(["layout", "0", "stages", "data", "path", "lora", "factory_args", "x", "²", ""]),
        min_size=1,
        max_size=4,
    ),
    st.text("[]{}:,&*!'\"\\ -1e.~a\0/", max_size=8),
)
def test_any_gives_a_job_or_an_input_error(path, parts, value):
    try:
        assert isinstance(Job.from_file(path, [f"{'.'.join(parts)}={value}"]), Job)
    except InputError as error:
        assert "--set" in str(error) or str(path) in str(error)
