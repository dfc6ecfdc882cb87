"""What the cache's key covers, and how the cache stays bounded."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.jobs import ragged_rows, write_rows
from tests.support.samples import data_settings, stores
from uniorch.core.data import cache
from uniorch.core.data.cache import TokenCache, file_digest, tokens_folder
from uniorch.core.data.recipe import Recipe
from uniorch.core.job import Job


def test_the_key_covers_all_that_decides_the_samples(tmp_path):
    data, template, tokenizer = tmp_path / "a.jsonl", tmp_path / "t.jinja", tmp_path / "tokenizer"
    tokenizer.mkdir()
    files = {
        data: '{"text": "a"}',
        template: "{{ a }}",
        tokenizer / "tokenizer.json": '{"a": 1}',
        tokenizer / "generation_config.json": '{"eos_token_id": 1}',
    }

    def key(**changes):
        settings = data_settings(
            tmp_path, **{"data": data, "tokenizer": tokenizer, "chat_template": template} | changes
        )
        return Recipe.of(Job.from_dict(settings)).key

    for path, text in files.items():
        path.write_text(text)
    (copy := tmp_path / "copy.jsonl").write_text(files[data])
    keys = [key()]
    assert key(data=copy, seed=5, global_batch_size=9, epochs=2, shuffle=False) == keys[0]
    keys += [key(sequence_length=9), key(vocabulary=9), key(eval_fraction=0.5), key(eval_data=copy)]
    keys += [key(data={"path": data, "weight": 2}), key(data={"path": data, "columns": {"text": "b"}})]
    for path, text in files.items():
        path.write_text(text.replace("1", "2").replace('"a"', '"b"').replace(" a ", " b "))
        keys.append(key())
    assert len(set(keys)) == len(keys)


def test_a_large_file_is_digested_again_only_once_it_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_SETTLED_SECONDS", -1)
    (path := tmp_path / "a.txt").write_bytes(b"a" * (5 << 20))
    first, status = file_digest(path), path.stat()
    assert cache.known_digest(path) == first
    path.write_bytes(b"b" * (5 << 20))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert file_digest(path) != first


def test_the_entry_used_longest_ago_goes_but_none_in_use(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.LIMIT_VARIABLE, str(250_000 / (1 << 30)))
    tokens = TokenCache(tmp_path)

    def use(key, size=100_000, **options):
        with tokens.entry(key, **options) as folder:
            (folder / "tokens").write_bytes(bytes(size))
        for age, path in enumerate(sorted(tmp_path.iterdir(), key=lambda path: path.stat().st_mtime_ns)):
            os.utime(path, (age, age))  # The clock's tick may be longer than this test's steps.
        return "".join(sorted(path.name for path in tmp_path.iterdir()))

    assert [use(key) for key in "abac"] == ["a", "ab", "ab", "ac"]
    with tokens.entry("a"):
        assert "a" in use("d") and "a" in use("e") and "a" in use("f")
    assert "g" not in use("g", 300_000)
    assert "h" in use("h", 300_000, spare=True)
    assert "h" not in use("i")


HIT = """
import json, subprocess, sys
import uniorch.cli.fleet.serve, uniorch.hhem.head, uniorch.sdk
from uniorch.cli.main import app
subprocess.Popen = None
app(["data", sys.argv[1], "--json"], standalone_mode=False)
assert not {"torch", "transformers", "datasets", "pyarrow"} & sys.modules.keys()
"""


def test_a_hit_needs_no_process_and_a_damaged_entry_is_made_again(tmp_path):
    settings = data_settings(tmp_path, write_rows(tmp_path / "a.jsonl", rows := ragged_rows(5, seed=77)))
    stores(settings)
    (tmp_path / "job.json").write_text(json.dumps(settings))
    assert json.loads(subprocess.check_output([sys.executable, "-c", HIT, tmp_path / "job.json"]))["rows"] == 5
    os.truncate(tokens_folder() / Recipe.of(Job.from_dict(settings)).key / "samples/data/tokens", 8)
    assert [sample.labels.tolist() for sample in stores(settings)[0]["data"]] == [row["labels"] for row in rows]


def test_without_a_cache_that_can_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert len(stores(data_settings(tmp_path, write_rows(tmp_path / "a.jsonl", ragged_rows(5))))[0]["data"]) == 5


def test_a_limit_that_is_no_number(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.LIMIT_VARIABLE, "lots")
    with pytest.raises(cache.InputError, match="UNIORCH_DATA_CACHE_GB: 'lots' is not a size"):
        TokenCache(tmp_path)
