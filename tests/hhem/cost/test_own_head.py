"""A head that the config ties, but the files hold apart."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from benchmarks.fleets import cost_model, llama, node

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.mark.parametrize(
    ("files", "tables"),
    [("none", 1), ("no head", 1), ("same twice", 1), ("damaged", 1), ("own head", 2), ("index alone", 2)],
)
def test_a_head_counts_if_the_files_hold_one_that_differs(tmp_path, files, tables):
    config, table = llama(2, 128, 512, tie_word_embeddings=True), np.arange(512 * 128, dtype=np.float32)
    (tmp_path / "config.json").write_text(json.dumps(config))
    heads = {"no head": {}, "same twice": {HEAD: table.copy()}, "own head": {HEAD: table + 1}}
    if files in heads:
        save_file({TABLE: table, **heads[files]}, tmp_path / "model.safetensors")
    elif files == "damaged":
        (tmp_path / "model.safetensors").write_bytes(b"\x05\0\0\0\0\0\0\0[[[[[")
    elif files == "index alone":
        index = {"weight_map": {TABLE: "1.safetensors", HEAD: "2.safetensors"}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    shape = cost_model(config, [node("n", "cpu", 1)], model=str(tmp_path), global_batch_size=1).shape
    assert shape.parameters - 2 * shape.layer_parameters == tables * table.size + 128
