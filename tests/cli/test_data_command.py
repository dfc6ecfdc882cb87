"""``uniorch data`` on the files that users bring, and what ``plan`` learns from them."""

import json
import subprocess
import sys
from collections import Counter
from os import environ
from pathlib import Path
from unittest.mock import patch

import datasets
import pytest
from typer.testing import CliRunner

from tests.support.commands import uniorch
from tests.support.hub import hub_serving
from tests.support.jobs import write_json, write_rows
from tests.support.samples import data_settings, in_this_process, stores
from uniorch.cli.data import with_lengths_to_plan
from uniorch.cli.main import app
from uniorch.core.errors import InputError
from uniorch.core.job import Job

FORMATS = Path(__file__).with_name("formats")
SUMS = [("What is 0+0?", "It is 0."), ("What is 1+1?", "It is 2.")]


def job_file(folder, data, **changes):
    return write_json(folder / "job.json", data_settings(folder, data, **changes))


def printed(job, *flags):
    with in_this_process():
        return CliRunner().invoke(app, ["data", str(job), *flags], catch_exceptions=False).stdout


def report(folder, data, **changes):
    return json.loads(printed(job_file(folder, data, **changes), "--show", "50", "--json"))


def texts(found):
    return [sample["text"] for sample in found["shown"]]


def chats(pairs):
    return [f"user:\n{question}<|end|>assistant:\n«{answer}<|end|>»" for question, answer in pairs]


def completions(pairs):
    return [f"{prompt}«{completion}<|end|>»" for prompt, completion in pairs]


def test_ordinary_files(tmp_path):
    sources = [FORMATS / name for name in ("alpaca.json", "parts.jsonl", "sharegpt.jsonl", "role-names.jsonl")]
    sources += [
        FORMATS / "table.csv",
        {"path": FORMATS / "qa.jsonl", "columns": {"prompt": "question", "completion": "answer"}},
    ]
    found = json.loads(uniorch("data", job_file(tmp_path, sources, epochs=3), "--show", 50, "--json").stdout)
    assert texts(found) == chats(SUMS * 3) + chats([("Hi", "Hello!")]) + completions(SUMS * 2)
    assert [found[key] for key in ("rows", "samples", "steps_per_epoch", "steps", "warnings")] == [11, 11, 6, 17, []]
    assert found["targets"] == 10 * 9 + 7
    assert found["tokens"] == sum(len(sample["input_ids"]) for sample in found["shown"])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (FORMATS / "dpo.jsonl", "dpo.jsonl:1: chosen: this is preference data"),
        (FORMATS / "kto.jsonl", "kto.jsonl:1: label: this is preference data"),
        (FORMATS / "qa.jsonl", "found question, answer; name yours"),
        ({"path": FORMATS / "qa.jsonl", "columns": {"question": "prompt"}}, "write it as prompt: question"),
    ],
)
def test_files_that_are_refused(tmp_path, data, message):
    with pytest.raises(InputError) as raised:
        report(tmp_path, data)
    assert message in str(raised.value)


def test_a_bad_row_far_into_a_file_ends_every_command_before_it_takes_a_device(tmp_path):
    (path := tmp_path / "a.csv").write_text("Id;Tokens\n" + "1;[1, 2]\n" * 5000 + "2;[1, 2.5]\n")
    job = job_file(tmp_path, {"path": path, "columns": {"input_ids": "Tokens"}})
    for command in (["data", job], ["train", job, "--output", tmp_path / "out"]):
        [line] = uniorch(*command, expect=2).stderr.splitlines()
        assert line.startswith(f"error: {path}:5002: Tokens: should be a list of whole numbers")
        assert line.endswith("; give one for each token")
    assert not (tmp_path / "out").exists()


def test_rows_keep_their_order_on_all_cores(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"input_ids": [number, 0]} for number in range(9000)])
    uniorch("data", job_file(tmp_path, path))
    with patch("uniorch.core.data.preparation._make", None):  # What the command has cached is all that there is.
        found, _ = stores(data_settings(tmp_path, path))
    assert [sample.input_ids[0] for sample in found["data"]] == list(range(9000))


def test_a_glob_is_read_in_the_order_of_its_names(tmp_path):
    write_rows(tmp_path / "part-2.jsonl", [{"prompt": SUMS[1][0], "completion": SUMS[1][1]}])
    (tmp_path / "part-1.tsv").write_text("prompt\tcompletion\n" + "\t".join(SUMS[0]))
    (tmp_path / "part-3.csv").write_text("prompt,completion\n")
    found = report(tmp_path, "part-*")
    assert (texts(found), found["sources"][0]["files"]) == (completions(SUMS), 3)
    assert found["warnings"] == [f"{tmp_path}/part-*: 1 files hold no row"]


def test_the_keys_of_the_report_are_in_the_docs(tmp_path):
    found = report(tmp_path, FORMATS / "table.csv", eval_fraction=0.5)
    parts = (found, found["lengths"], found["held_out"], found["sources"][0], found["shown"][0])
    page = (Path(__file__).parents[2] / "docs/data.md").read_text()
    assert [key for part in parts for key in part if f"`{key}`" not in page] == []


def test_what_is_not_trained_is_counted_and_users_text_stays_text(tmp_path, caplog):
    rows = [{"prompt": "«[red]\x1b[2J", "completion": "b"}, {"prompt": "a" * 30, "completion": "b"}, {"text": ""}]
    job = job_file(tmp_path, write_rows(tmp_path / "a.jsonl", rows), sequence_length=20)
    assert "«[red]\\x1b[2J⟦b<|end|>⟧" in printed(job, "--show", "1")
    for words in ("1 of 3 rows were cut", "lost 12 tokens", "1 of 3 rows have no target", "1 of 3 rows are empty"):
        assert words in caplog.text


def test_weights_and_a_held_out_part(tmp_path):
    def source(name, first, count, weight):
        rows = [{"input_ids": [number, 0]} for number in range(first, first + count)]
        return {"path": write_rows(tmp_path / name, rows), "weight": weight}

    sources = [source("a.jsonl", 0, 2000, 0.5), source("b.jsonl", 2000, 3000, 1.25)]
    found, _ = stores(data_settings(tmp_path, sources, eval_fraction=0.1))
    trained, held = ([int(sample.input_ids[0]) for sample in found[name]] for name in ("data", "eval_data"))
    assert (sum(number < 2000 for number in held), len(set(held)), len(held)) == (200, 500, 500)
    assert set(trained) == set(range(5000)) - set(held)
    assert Counter(Counter(trained).values()) == {1: 1800, 2: 1350, 3: 1350}
    assert trained[:4500] == sorted(set(trained))


def test_a_folder_from_save_to_disk(tmp_path):
    splits = {
        name: datasets.Dataset.from_dict({"q": [q], "a": [a]})
        for name, (q, a) in zip(("train", "test"), SUMS, strict=True)
    }
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    source = {"path": tmp_path / "saved", "columns": {"prompt": "q", "completion": "a"}}
    found = report(tmp_path, source, eval_data=source)
    assert (texts(found), found["held_out"]["rows"]) == (completions(SUMS[:1]), 1)


CARD = """---
configs:
- {config_name: main, data_files: [{split: train, path: data/a*}, {split: hard, path: data/b*}]}
- {config_name: other, data_files: [{split: train, path: data/c*}]}
---
"""

REFUSALS = """
import datasets
from uniorch.core.errors import InputError
from uniorch.core.job import Job
from uniorch.train.data.reading.hub import download_split
for data in ("org/sums", {"path": "org/sums", "subset": "main", "split": "hrad"}, "org/none"):
    job = Job.from_dict({"model": "org/model", "global_batch_size": 1, "data": data})
    try:
        download_split(job, "data", job.sources("data")[0])
    except InputError as error:
        print(error)
datasets.load_dataset("org/sums", "other")
"""


def test_a_data_set_on_the_hub(tmp_path):
    (repository := tmp_path / "repository" / "data").mkdir(parents=True)
    (repository.parent / "README.md").write_text(CARD)

    def publish(name, tokens):
        write_rows(repository / name, [{"input_ids": [1] * tokens}])

    def tokens_of(*sources):
        found = json.loads(uniorch("data", job_file(tmp_path, list(sources)), "--json", env=env).stdout)
        return [each["tokens"] for each in found["sources"]]

    for name, tokens in {"a.jsonl": 2, "b.jsonl": 3, "c.jsonl": 4}.items():
        publish(name, tokens)
    source = {"path": "org/sums", "subset": "main", "split": "hard"}
    with hub_serving("org/sums", repository.parent) as (address, downloads):
        env = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0"}
        assert tokens_of(source) == [3]
        assert [name for name in downloads if name.startswith("data/")] == ["data/b.jsonl"]
        publish("b.jsonl", 5)
        assert tokens_of(source) == [5]
        command = [sys.executable, "-c", REFUSALS]
        subset, split, name = subprocess.check_output(command, env=environ | env, text=True).splitlines()
        assert "data: subset: org/sums: " in subset
        assert "did you mean 'hard'" in split
        assert "hub did not supply it" in name
    env["HF_HUB_OFFLINE"] = "1"
    assert tokens_of(source, {"path": "org/sums", "subset": "other"}) == [5, 4]


def test_a_plan_sees_the_lengths_of_rows_that_are_sorted(tmp_path):
    sizes = [10] * 18_000 + [400] * 2_000
    path = write_rows(tmp_path / "a.jsonl", [{"input_ids": [100] * size} for size in sizes])
    cluster = write_json(tmp_path / "cluster.json", {"nodes": [{"name": "dgx", "devices": [{"chip": "a100-80gb"}]}]})
    job = json.loads(uniorch("plan", job_file(tmp_path, path), "--cluster", cluster, "--json").stdout)["job"]
    assert (job["lengths"]["samples"], job["lengths"]["most_tokens"]) == (None, 400)
    assert job["lengths"]["mean_tokens"] == pytest.approx(49, rel=0.2)


def test_a_plan_needs_no_data(tmp_path, caplog):
    job = Job.from_file(job_file(tmp_path, tmp_path / "later.jsonl"))
    assert with_lengths_to_plan(job) == job
    assert "assumes full rows" in caplog.text
