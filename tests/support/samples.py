"""A job's samples and a file's rows, as training would get them."""

import json
import os
from contextlib import contextmanager
from unittest.mock import patch

from uniorch.core.data.preparation import prepared
from uniorch.core.data.recipe import Recipe
from uniorch.core.data.summary import Counts
from uniorch.core.job import Job
from uniorch.train.data.prepare.__main__ import answer
from uniorch.train.data.prepare.tokenizing import checked_row
from uniorch.train.data.reading.columns import Columns
from uniorch.train.data.reading.records import read_records
from uniorch.train.data.store import SampleStore

TINY = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 2}


def data_settings(folder, data, vocabulary=50000, **changes):
    """Of a job whose model is a config alone."""
    (model := folder / "model").mkdir(exist_ok=True)
    (model / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": vocabulary, **TINY}))
    settings = {"model": str(model), "tokenizer": "bytes", "data": data, "global_batch_size": 2, **changes}
    return json.loads(json.dumps(settings, default=str))


def call_in_this_process(task, request, _on_progress=None):
    with patch.dict(os.environ):
        return json.loads(json.dumps(answer(task, json.loads(json.dumps(request)))))


@contextmanager
def in_this_process():
    """Spares each case a new interpreter, which would take seconds to import transformers."""
    with (
        patch("uniorch.core.data.preparation.call", call_in_this_process),
        patch("uniorch.cli.data.call", call_in_this_process),
        patch("uniorch.train.data.prepare.__main__.say"),
        patch("uniorch.train.data.prepare.tokenizing.MAX_PROCESSES", 1),
    ):
        yield


def stores(settings):
    """The samples of each store by its name, and the warnings."""
    recipe = Recipe.of(Job.from_dict(settings))
    with in_this_process(), prepared(recipe) as (folder, summary):
        return {name: list(SampleStore(folder / name)) for name in summary.epochs}, list(recipe.warnings(summary))


def samples(path, **changes):
    return stores(data_settings(path.parent, path, **changes))[0]["data"]


def rows_of(path, columns=None, counts=None):
    names = Columns(columns or {})
    return [checked_row(record, names) for record in read_records(path, names, counts or Counts())]
