"""How a job names its data, and which files that comes to."""

import json

import pytest

from uniorch.core.data.files import list_files, named_paths
from uniorch.core.errors import InputError
from uniorch.core.job import Job, Lengths
from uniorch.rpc.convert import job_from_message, job_to_message

LENGTHS = {"mean_tokens": 5, "mean_squared_tokens": 25, "mean_targets": 4, "most_tokens": 5}


def job_in(folder, **keys):
    (folder / "job.json").write_text(json.dumps({"model": "org/model", "global_batch_size": 4, **keys}))
    return Job.from_file(folder / "job.json")


def listed(folder, names, data, field="data"):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    job = job_in(folder, **{field: data})
    found = list_files(job, field, job.sources(field)[0])
    return tuple(" ".join(str(file.relative_to(folder)) for file in files) for files in (found.files, found.left_out))


@pytest.mark.parametrize(
    ("names", "data", "expected"),
    [
        ("b.csv a.txt.gz c/d.txt README.md .x.txt run/.uniorch-lock run/a.json", ".", ("a.txt.gz b.csv c/d.txt", "")),
        ("d/test.csv d/train-1.csv d/train-0.csv d/a.png", "d", ("d/train-0.csv d/train-1.csv", "d/a.png d/test.csv")),
        ("d/train/a.csv d/dev/a.csv", {"path": "d", "split": "validation"}, ("d/dev/a.csv", "d/train/a.csv")),
        ("d/a.csv d/extra.csv", {"path": "d", "split": "extra"}, ("d/extra.csv", "d/a.csv")),
        ("d/latest.csv d/test.csv", "d", ("d/latest.csv", "d/test.csv")),
        ("b.csv a.csv test.csv c.txt", "*.csv", ("a.csv b.csv test.csv", "")),
        ("a[1].csv a1.csv", "a[1].csv", ("a[1].csv", "")),
        ("d/x/a.csv d/b.csv", "d/**/*.csv", ("d/b.csv d/x/a.csv", "")),
    ],
)  # fmt: skip
def test_the_files_of_a_source(tmp_path, names, data, expected):
    (folder := tmp_path / "jobs [new]").mkdir()
    assert listed(folder, names, data) == expected


def test_held_out_data_never_defaults_to_the_training_split(tmp_path):
    assert listed(tmp_path, "d/train.csv d/test.csv", "d", "eval_data")[0] == "d/test.csv"
    with pytest.raises(InputError, match=r"eval_data: split: .* set split to one of: train"):
        listed(tmp_path, "e/train.csv", "e", "eval_data")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("*.parquet", "data: there is no file"),
        ("d/tarin", "data: there is no file"),
        ("a.xlsx", r"a\.xlsx: unknown kind of data"),
        ({"path": "d", "split": "test"}, "has no split 'test'"),
        ({"path": "d/train.csv", "split": "test"}, "has no splits"),
        ({"path": "d", "colums": {}}, r"data\.colums: unknown key; did you mean 'columns'"),
        ([{"path": "d", "weight": 0}], r"data\[0\]\.weight: should be greater than 0"),
        ("https://example.org/a.csv", "is an address; download it"),
    ],
)
def test_a_bad_source(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        listed(tmp_path, "d/train.csv a.xlsx", data)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"epochs": 2, "steps": 100}, "epochs: takes the place of steps"),
        ({"eval_fraction": 0.1, "eval_data": "a.txt"}, "eval_fraction: takes the place of eval_data"),
        ({"eval_data": {"path": "a.txt", "weight": 2}}, "remove the weight"),
        ({"chat_template": "{{ messages }}"}, "chat_template: holds a template's text"),
    ],
)
def test_keys_that_do_not_go_together(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        job_in(tmp_path, **keys)


@pytest.mark.parametrize(("epochs", "samples", "steps"), [(3, 10, 8), (0.1, 120, 3), (1, 1, 1), (2, None, 100)])
def test_epochs_become_steps_on_both_sides_of_the_contract(tmp_path, epochs, samples, steps):
    sources = ["org/name", {"Path": "qa.csv", "split": "train", "columns": {"Prompt": "Question"}, "weight": 2}]
    job = job_in(tmp_path, data=sources, epochs=epochs, eval_fraction=0.1, chat_template="org/chat")
    job = job.with_lengths(Lengths(samples=samples, **LENGTHS))
    assert job.steps == steps
    assert [source.path for source in job.data] == ["org/name", str(tmp_path / "qa.csv")]
    assert job.data[1].columns == {"prompt": "Question"}
    assert job_from_message(job_to_message(job)).model_dump() == job.model_dump()
    assert Job.model_validate_json(job.model_dump_json()).model_dump() == job.model_dump()


def test_the_paths_that_access_is_checked_for(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/plan.json").touch()
    job = job_in(tmp_path, data=["a.txt", "*/plan.json"], eval_data={"path": "b.txt"}, chat_template="t.jinja")
    wanted = {"data": "run/plan.json", "eval_data": "b.txt", "chat_template": "t.jinja"}
    assert {(field, str(tmp_path / name)) for field, name in wanted.items()} <= set(named_paths(job))
