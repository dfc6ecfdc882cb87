"""Builds this rank's stage modules: loads its layers and its shards of them, and stubs out the rest of the model."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from uniorch.core.formats.units import format_bytes
from uniorch.train.model.loss import VocabularyShard
from uniorch.train.model.source import ModelSource
from uniorch.train.parallel.buckets import Holding
from uniorch.train.parallel.data_parallel import Shard, whole_shards
from uniorch.train.parallel.rank_layout import Placement
from uniorch.train.parallel.stage_module import StageModule
from uniorch.train.parallel.tensor_parallel import TensorParallel


class _Absent(nn.Module):
    """Stands for a module that another rank holds. A table adds nothing; anything else passes its input on."""

    def __init__(self, module: nn.Module, *, as_tuple: bool = False) -> None:
        super().__init__()
        self._is_table, self._as_tuple = isinstance(module, nn.Embedding), as_tuple
        self.attention_type = getattr(module, "attention_type", None)

    def forward(self, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        if self._is_table:
            return torch.zeros((), device=values.device)
        return (values,) if self._as_tuple else values


def build_parts(source: ModelSource, placement: Placement) -> list[StageModule]:
    """One part for each chunk of this rank's stage."""
    if source.family is None:
        parts = [_whole(source, placement)]
    else:
        chunks = placement.replica.chunks()
        parts = [
            _cut(source, placement, layers, first=index == 0, last=index == len(chunks) - 1)
            for index, (position, layers) in enumerate(chunks)
            if position == placement.position
        ]
    for part in parts:
        part.model.train()
    return parts


def _whole(source: ModelSource, placement: Placement) -> StageModule:
    """The planner could only estimate this model, so its weights are counted here before they are allocated."""
    job, device = source.job, placement.plan.devices[placement.rank]
    element = placement.dtype.itemsize
    needed = sum(each.numel() * (element + 4 * each.requires_grad) for each in source.skeleton().parameters())
    if needed > device.memory_bytes:
        raise job.error(
            "model",
            f"its weights and gradients alone need {format_bytes(needed)}, but {device.id} has "
            f"{format_bytes(device.memory_bytes)}; train with lora, or use a smaller model",
        )
    model = source.whole()
    if placement.stage.recompute and not _recompute(model) and job.recompute == "full":
        raise job.error("recompute", f"{type(model).__name__} does not support it; use none")
    _move(model, placement)
    return StageModule(model, whole_shards(model), needs_padding_mask=True)


def _cut(source: ModelSource, placement: Placement, layers: range, *, first: bool, last: bool) -> StageModule:
    """Units are filled, cut and moved one by one, so that no more than one is ever whole in memory."""
    family, model = source.family, source.skeleton()
    assert family is not None
    wholes = {shard.holding.name: shard.holding for shard in whole_shards(model)}
    if placement.stage.recompute:
        _recompute(model)
    prefix, head, degree = model.base_model_prefix, model.get_output_embeddings(), len(placement.stage.devices)
    embedding, tied = f"{prefix}.{family.entry[0]}", head.weight is model.get_input_embeddings().weight
    cutter = TensorParallel(placement.tensor_group, placement.tensor_rank, degree) if degree > 1 else None
    absent = [f"{prefix}.{name}" for name in (() if first else family.entry) + (() if last else family.exit)]
    for path in list(source.units(model)):
        unit, (parent, _, name) = model.get_submodule(path), path.rpartition(".")
        is_layer = parent == f"{prefix}.{family.layers}"
        if (is_layer and int(name) not in layers) or (unit is head and not last):
            model.set_submodule(path, _Absent(unit, as_tuple=family.layer_returns_tuple))
            continue
        if path in absent and not (path == embedding and tied and last):
            continue
        if unit is head and tied:
            head.weight = model.get_submodule(embedding).weight
        else:
            source.fill(model, path)
        if cutter and is_layer:
            cutter.cut_layer(unit, family, model.config)
        elif cutter and path == embedding:
            model.set_submodule(path, cutter.cut_embedding(unit))
        elif cutter and unit is head:
            cutter.cut_head(head)
        if is_layer and family.pack_layer:
            family.pack_layer(unit)
        _move(model.get_submodule(path), placement)
    shards = [
        _shard(wholes[name], parameter, cutter)
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and not parameter.is_meta
    ]
    for path in absent:
        model.set_submodule(path, _Absent(model.get_submodule(path)))
    return StageModule(model, shards, first, last, cutter.vocabulary if cutter else VocabularyShard())


def _shard(whole: Holding, parameter: nn.Parameter, cutter: TensorParallel | None) -> Shard:
    if cutter and parameter in cutter.cuts:
        return Shard(Holding(whole.name, whole.order, whole.shape, *cutter.cuts[parameter]), parameter)
    return Shard(whole, parameter, repeats=bool(cutter and cutter.rank and parameter not in cutter.partial))


def _move(module: nn.Module, placement: Placement) -> None:
    """Trained weights stay fp32 until their masters are taken. Buffers, such as rotary frequencies, always do."""
    for parameter in module.parameters():
        rounded = parameter.is_floating_point() and not parameter.requires_grad
        parameter.data = parameter.data.to(placement.device, placement.dtype if rounded else parameter.dtype)
    module.to(placement.device)


def _recompute(model: Any) -> bool:
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.supports_gradient_checkpointing
