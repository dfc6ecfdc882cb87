"""A model's outline against the model itself and against torch's counter of FLOPs, and its way to the head."""

import importlib.util
import json

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig

from benchmarks.fleets import PLUGINS, llama
from tests.support.jobs import make_model, small_config
from tests.support.ranks import plan_for, shape_in_process
from uniorch.core.data import outlines
from uniorch.core.errors import InputError
from uniorch.core.family import model_families
from uniorch.core.job import Job
from uniorch.hhem.cost.memory import trained_parameters
from uniorch.hhem.cost.model_shape import shape_from_config, shape_of
from uniorch.rpc.convert import job_from_message, job_to_message
from uniorch.train.model.lora import add_adapters
from uniorch.train.model.miniature import miniature
from uniorch.train.model.pretrained.architecture import build_model
from uniorch.train.monitoring.flops import count_flops

FAMILIES = model_families(PLUGINS)
# As published: the heads and the vocabulary are left to the class.
GEMMA_3 = {
    "model_type": "gemma3",
    "text_config": {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024},
}


def job_for(folder, config, **settings):
    (folder / "config.json").write_text(json.dumps(config))
    return Job.from_dict({"model": str(folder), "global_batch_size": 4, "sequence_length": 16, **settings})


def assert_counted(shape, job, model, rel=0.0):
    assert shape.parameters == pytest.approx(sum(each.numel() for each in model.parameters()), rel=rel)
    add_adapters(model, job)
    trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
    assert trained_parameters(job, shape, shape.layers, first=True, last=True) == trained


@pytest.mark.parametrize("kind", ["qwen2_moe", "deepseek_v3", "gpt_oss", "mistral3", "opt"])
def test_the_planner_and_the_worker_count_what_the_model_has_and_does(tmp_path, kind):
    config = small_config(kind, layers=2)
    job = job_for(tmp_path, json.loads(config.to_json_string(use_diff=False)), lora={"rank": 3})
    shape = shape_in_process(job)
    model = build_model(config, attn_implementation="eager", experts_implementation="eager").eval()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        for weight in model.parameters():
            weight.normal_(std=0.05)
        model(input_ids=torch.tensor([[7]]))
    matrices = sum(each.active_parameters * count for each, count in shape.projections) * shape.layers
    attention = shape.layers * shape.heads * (shape.head_size + shape.value_head_size)
    planned = 2 * (matrices + shape.embedding_parameters + attention)
    assert planned == pytest.approx(counter.get_total_flops(), rel=1e-3)
    assert count_flops(model).whole.of(np.array([1]), np.array([1])) == pytest.approx(3 * planned)
    assert shape.cuts and not shape.estimate
    assert_counted(shape, job, model)


@pytest.mark.parametrize(
    ("kind", "targets"),
    [("llama", ["q_proj", "mlp.down_proj"]), ("qwen2", []), ("glm", []), ("gpt2", ["c_proj"]), ("bloom", [])],
)
def test_a_family_with_a_plugin_is_counted_without_asking(tmp_path, kind, targets):
    make_model(tmp_path, kind, weights=False)
    config = json.loads((tmp_path / "config.json").read_text())
    job = job_for(tmp_path, config, lora={"targets": targets})
    shape = shape_of(job, config, FAMILIES, ask=None)
    assert_counted(shape, job, build_model(AutoConfig.from_pretrained(tmp_path)), rel=0.01)


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ({"model_type": "t5"}, {}, "'t5' is no causal language model"),
        ({"model_type": "bert", "num_hidden_layers": 1}, {}, "attend to later ones.*is_decoder: true"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}, {}, "needs the code in its repository"),
        (llama(2, 256, quantization_config={"quant_method": "awq"}), {"lora": {}}, "quantized by awq"),
        (llama(2, 256, quantization_config={"load_in_4bit": True}), {}, "only adapters can be trained"),
        ({"model_type": "gemma2", "hidden_size": "wide"}, {}, "cannot build .* correct its config.json"),
        ({"model_type": "gemma2", "num_hidden_layers": 10**9}, {}, "exceeds the limit"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused(tmp_path, config, settings, message):
    with pytest.raises(InputError, match=message):
        shape_in_process(job_for(tmp_path, config, **settings))


def test_an_unknown_type_is_estimated_from_its_keys(tmp_path):
    config = AutoConfig.for_model("deepseek_v3")
    values = config.to_dict() | {"model_type": "unheard-of"}
    job_for(tmp_path, values)
    shape = shape_from_config(Job.from_dict({"model": str(tmp_path), "global_batch_size": 1}), values, FAMILIES)
    assert (round(shape.parameters / 1e9), int(shape.active_parameters / 1e9)) == (671, 37)
    job_for(tmp_path, llama(2, 256) | {"model_type": "unheard-of"})
    _, plan = plan_for({"model": str(tmp_path), "global_batch_size": 4})
    assert "estimates" in plan.model.estimate and "does not know the type 'unheard-of'" in plan.model.estimate


def test_an_outline_is_taken_once_and_reaches_a_head_without_transformers(tmp_path, monkeypatch):
    job = outlines.with_outline(job_for(tmp_path, GEMMA_3))
    monkeypatch.delattr(outlines, "run_module")
    cached = shape_of(job.model_copy(update={"outline": None}), GEMMA_3, FAMILIES)
    assert (cached.parameters, cached.layers, cached.window) == (3_880_263_168, 34, 1024)
    assert cached.windowed_share == pytest.approx(29 / 34) and cached.tensor_degrees == [1, 2, 4]

    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    received = job_from_message(job_to_message(job))
    assert shape_of(received, GEMMA_3, FAMILIES) == cached and "outline" not in received.model_dump()
    guessed = shape_of(job_for(tmp_path, GEMMA_3), GEMMA_3, FAMILIES)
    assert guessed.estimate and guessed.parameters == pytest.approx(cached.parameters, rel=0.1)
    other = llama(4, 256) | {"model_type": "gemma2"}
    assert "is not installed" in shape_of(received, other, FAMILIES).estimate
    assert not shape_of(received, other, FAMILIES).cuts
    assert shape_of(job_for(tmp_path, other, layout={"pp": 2}), other, FAMILIES).cuts


def test_a_model_that_loops_over_its_layers_is_refused_full_sharding_by_the_planner(tmp_path):
    loop = {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1, "num_hidden_layers": 4}
    miniature(AutoConfig.for_model("dory", **loop)).save_pretrained(tmp_path)
    settings = {"model": str(tmp_path), "global_batch_size": 4, "sequence_length": 16, "layout": {"dp": 2}}
    with pytest.raises(InputError, match="sharding: full needs layers that run once and in turn"):
        plan_for({**settings, "sharding": "full"})
    assert plan_for({**settings, "sharding": "auto"})[1].sharding == "optimizer"
