"""``uniorch data`` on the files that users bring, and what ``plan`` learns from them."""

import json
import subprocess
import sys
from collections import Counter
from os import environ
from pathlib import Path

import datasets
import pytest

from tests.support.commands import uniorch
from tests.support.hub import hub_serving
from tests.support.jobs import cpu_cluster, write_json, write_rows
from tests.support.samples import data_settings, stores

FORMATS = Path(__file__).with_name("formats")
SUMS = [("What is 0+0?", "It is 0."), ("What is 1+1?", "It is 2.")]


def job_file(folder, data, **changes):
    return write_json(folder / "job.json", data_settings(folder, data, **changes))


def report(folder, data, env=None, **changes):
    return json.loads(uniorch("data", job_file(folder, data, **changes), "--show", 50, "--json", env=env).stdout)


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
    found = report(tmp_path, sources, epochs=3)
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
    assert message in uniorch("data", job_file(tmp_path, data), expect=2).stderr


def test_what_is_not_trained_is_counted_and_users_text_stays_text(tmp_path):
    rows = [{"prompt": "«[red]\x1b[2J", "completion": "b"}, {"prompt": "a" * 30, "completion": "b"}, {"text": ""}]
    result = uniorch(
        "data", job_file(tmp_path, write_rows(tmp_path / "a.jsonl", rows), sequence_length=20), "--show", 1
    )
    assert "«[red]\\x1b[2J⟦b<|end|>⟧" in result.stdout
    for words in ("1 of 3 rows were cut", "lost 12 tokens", "1 of 3 rows have no target", "1 of 3 rows are empty"):
        assert words in result.stderr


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


def test_a_data_set_on_the_hub(tmp_path):
    (repository := tmp_path / "repository" / "data").mkdir(parents=True)
    (repository.parent / "README.md").write_text(CARD)

    def publish(name, pair):
        write_rows(repository / name, [{"prompt": pair[0], "completion": pair[1]}])

    for name in ("a.jsonl", "b.jsonl", "c.jsonl"):
        publish(name, (name, "x"))
    source = {"path": "org/sums", "subset": "main", "split": "hard"}
    with hub_serving("org/sums", repository.parent) as (address, downloads):
        env = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0"}
        assert texts(report(tmp_path, source, env)) == completions([("b.jsonl", "x")])
        assert [name for name in downloads if name.startswith("data/")] == ["data/b.jsonl"]
        publish("b.jsonl", SUMS[0])
        assert texts(report(tmp_path, source, env)) == completions(SUMS[:1])
        for data, message in [
            ("org/sums", "data: subset: org/sums: "),
            ({**source, "split": "hrad"}, "did you mean 'hard'"),
            ("org/none", "hub did not supply it"),
        ]:
            assert message in uniorch("data", job_file(tmp_path, data), env=env, expect=2).stderr
        load = "import datasets; datasets.load_dataset('org/sums', 'other')"
        quiet = (
            "import datasets; datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False"
        )
        subprocess.run([sys.executable, "-c", f"{quiet}; {load}"], env=environ | env, check=True, capture_output=True)
    env["HF_HUB_OFFLINE"] = "1"
    assert texts(report(tmp_path, source, env)) == completions(SUMS[:1])
    assert texts(report(tmp_path, {"path": "org/sums", "subset": "other"}, env)) == completions([("c.jsonl", "x")])


def test_a_plan_sees_the_lengths_of_rows_that_are_sorted(tmp_path):
    sizes = [10] * 18_000 + [400] * 2_000
    path = write_rows(tmp_path / "a.jsonl", [{"input_ids": [100] * size} for size in sizes])
    cluster = cpu_cluster(tmp_path, {})
    job = json.loads(uniorch("plan", job_file(tmp_path, path), "--cluster", cluster, "--json").stdout)["job"]
    assert (job["lengths"]["samples"], job["lengths"]["most_tokens"]) == (None, 400)
    assert job["lengths"]["mean_tokens"] == pytest.approx(49, rel=0.2)
    result = uniorch("plan", job_file(tmp_path, tmp_path / "later.jsonl"), "--cluster", cluster)
    assert "assumes full rows" in result.stderr
