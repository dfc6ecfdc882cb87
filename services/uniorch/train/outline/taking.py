"""Builds a model without memory, and asks it for its sizes and for how it can be split."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from uniorch.core.data.outlines import subject_of
from uniorch.core.errors import InputError
from uniorch.core.family import ModelFamily
from uniorch.core.formats.outline import MAX_LAYERS, Finding, Outline, Part, Splits, kinds_and_layers
from uniorch.core.job import Job, Lora
from uniorch.train.model.anatomy import Anatomy, anatomy_of, is_within
from uniorch.train.model.census import attention_paths
from uniorch.train.model.lora import add_adapters
from uniorch.train.model.pretrained.architecture import build_model
from uniorch.train.model.quantized.loading import quantized_names
from uniorch.train.model.stages.verdict import NO_ANATOMY, cut_verdict
from uniorch.train.outline.parts import Parts
from uniorch.train.parallel.tensor.cuts import TensorPlan
from uniorch.train.parallel.tensor.plan import tensor_plan
from uniorch.train.private_api import configured_attention

_POSITION_TABLE = re.compile(r"wpe|pos")


def take_outline(job: Job, values: Mapping[str, Any], families: Mapping[str, ModelFamily]) -> Finding:
    """Of the model whose config.json holds these ``values``. Refuses one that a worker could not train."""
    subject, kind = subject_of(job, values), values["model_type"]
    library = f"transformers {transformers.__version__}"
    if kind not in transformers.CONFIG_MAPPING:
        if values.get("auto_map"):
            raise job.error(
                "model",
                f"its type '{kind:.60}' needs the code in its repository, which is never run; "
                f"name a model that {library} has code for, or upgrade transformers",
            )
        why_not = f"{library} does not know the type '{kind:.60}'; to train it, the workers need a release that does"
        return Finding(subject, why_not=why_not, unknown_to=transformers.__version__)
    config, model = _built(job, values)
    if (anatomy := anatomy_of(model, families.get(kind))) is None:
        return Finding(subject, why_not=NO_ANATOMY, has_layers=False)
    if anatomy.layer_count > MAX_LAYERS:
        raise job.error("model", f"{anatomy.layer_count:,} layers exceed the limit of {MAX_LAYERS:,}; check its config")
    if _sees_later_tokens(model, anatomy):
        key = "is_decoder: true" if hasattr(model.config, "is_decoder") else "causal attention"
        raise job.error(
            "model",
            f"it is no causal language model, since its tokens attend to later ones; name a decoder, or one with {key}",
        )
    plan = tensor_plan(model, families.get(kind))
    splits = _splits(config, model, anatomy, plan, families.get(kind))
    return Finding(subject, _outline(job, model, anatomy, plan, splits, values.get("quantization_config")))


def _built(job: Job, values: Mapping[str, Any]) -> tuple[Any, Any]:
    """The config and the meta model. transformers mends some older configs only when it reads them from a file."""
    try:
        with tempfile.TemporaryDirectory(prefix="uniorch-outline-") as folder:
            Path(folder, "config.json").write_text(json.dumps(values))
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        for level in (config, config.get_text_config()):
            vars(level).pop("quantization_config", None)
        with torch.device("meta"):
            return config, build_model(config)
    except Exception as error:  # Each config and model validates in its own way.
        reason = " ".join(str(error).partition("Model type should be")[0].split())
        if reason.startswith("Unrecognized configuration class"):
            problem = f"its type '{values['model_type']}' is no causal language model; name a decoder"
            raise job.error("model", problem) from None
        raise job.error(
            "model",
            f"transformers {transformers.__version__} cannot build {job.model} as a causal language model "
            f"({reason:.300}); correct its config.json, or upgrade transformers",
        ) from None


def _sees_later_tokens(model: Any, anatomy: Anatomy) -> bool:
    """An encoder such as BERT has a class with a language model's head, which would learn to copy the next token."""
    modules = [model.get_submodule(path) for path in attention_paths(model, anatomy, 0)]
    says_so = any(getattr(each, "is_causal", getattr(each, "is_decoder", None)) is False for each in modules)
    config = model.config.get_text_config()
    return says_so and (
        getattr(config, "is_decoder", None) is False or getattr(config, "use_bidirectional_attention", None) is True
    )


def _outline(job: Job, model: Any, anatomy: Anatomy, plan: TensorPlan, splits: Splits, quantization: Any) -> Outline:
    config = model.config.get_text_config()
    table, head = (model.get_submodule(path).weight for path in (anatomy.embedding, anatomy.head))
    hidden = getattr(config, "hidden_size", None) or table.shape[1]
    cut, quantized = plan.cut_dims(model), set(quantized_names(model, quantization))
    why_no_lora = _adapt(job, model)
    parts = Parts(model, anatomy, hidden, cut, quantized)
    activations = (getattr(config, key, None) for key in ("hidden_act", "hidden_activation", "activation_function"))
    return Outline(
        hidden,
        len(head),
        min(table.numel(), head.numel()),
        table is head,
        *kinds_and_layers(parts.layers),
        entry=_with_more(parts.entry, table.numel() - head.numel()),
        exit=_with_more(parts.exit, head.numel() - table.numel()),
        learned_positions=_learned_positions(model, anatomy),
        gated_mlp=parts.gated_mlp,
        activation=f"{next(filter(None, activations), '')!s:.100}",
        fused_attention=configured_attention(config) != "eager",
        splits=splits,
        why_no_lora=why_no_lora,
    )


def _adapt(job: Job, model: Any) -> str:
    """Adds adapters of rank 1, or says why not. A job without any may yet be advised to use them."""
    targets = job.lora.targets if job.lora else ()
    try:
        with torch.device("meta"):
            add_adapters(model, job.model_copy(update={"lora": Lora(rank=1, targets=targets)}))
    except InputError as error:
        if targets:
            raise
        return str(error).removeprefix(f"{job.source}: ").partition(": ")[2][:900]
    except ImportError as error:
        return f"{error.name} is not installed; in UniOrch's folder, run: pip install '.[train]'"
    return ""


def _with_more(part: Part, parameters: int) -> Part:
    return replace(part, other_parameters=part.other_parameters + max(0, parameters))


def _learned_positions(model: Any, anatomy: Anatomy) -> int:
    """How many positions the model has a trained vector for, or 0 if it needs none."""
    tables = (
        module.num_embeddings
        for unit in anatomy.entry
        for path, module in model.get_submodule(unit).named_modules(prefix=unit)
        if isinstance(module, nn.Embedding) and _POSITION_TABLE.search(path.rpartition(".")[2])
    )
    rows = next(tables, 0)
    return min(rows, getattr(model.config.get_text_config(), "max_position_embeddings", None) or rows)


def _splits(config: Any, model: Any, anatomy: Anatomy, plan: TensorPlan, family: ModelFamily | None) -> Splits:
    verdict, table = cut_verdict(config, family), model.get_submodule(anatomy.embedding).weight
    repeated = {weight for path in verdict.everywhere for weight in model.get_submodule(path).parameters()}
    return Splits(
        by_layer=True,
        cuts=verdict.boundaries,
        why_no_cut=verdict.reason[:900],
        tensor_divides=plan.divides,
        why_no_degree=(plan.obstacle or f"they cannot share {', '.join(plan.sizes)}")[:900],
        cuts_vocabulary=plan.cuts_vocabulary,
        interleaves=verdict.interleaves,
        in_order=verdict.in_order,
        repeated_parameters=sum(weight.numel() for weight in repeated if weight is not table),
        repeats_table=any(is_within(anatomy.embedding, path) for path in verdict.everywhere),
    )
