"""Builds this rank's stage modules: loads its layers and its shards of them, and stubs out the rest of the model."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from uniorch.core.formats.units import format_bytes
from uniorch.train.model.loss import VocabularyShard
from uniorch.train.model.source import ModelSource
from uniorch.train.parallel.buckets import ShardSpec
from uniorch.train.parallel.data_parallel import Shard, whole_shards
from uniorch.train.parallel.rank_layout import RankLayout
from uniorch.train.parallel.stage_module import StageModule
from uniorch.train.parallel.tensor_parallel import TensorParallel


class _IdentityStub(nn.Module):
    """Stands for a module that another rank holds. An embedding adds nothing; anything else passes its input on."""

    def __init__(self, module: nn.Module, *, as_tuple: bool = False) -> None:
        super().__init__()
        self._is_embedding = isinstance(module, nn.Embedding)
        self._as_tuple = as_tuple
        self.attention_type = getattr(module, "attention_type", None)

    def forward(self, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        if self._is_embedding:
            return torch.zeros((), device=values.device)
        return (values,) if self._as_tuple else values


def build_stages(source: ModelSource, layout: RankLayout) -> list[StageModule]:
    """One module for each chunk of this rank's stage."""
    if source.family is None:
        stages = [_whole(source, layout)]
    else:
        chunks = layout.replica.chunks()
        stages = [
            _sharded(source, layout, layers, first=index == 0, last=index == len(chunks) - 1)
            for index, (position, layers) in enumerate(chunks)
            if position == layout.position
        ]
    for stage in stages:
        stage.model.train()
    return stages


def _whole(source: ModelSource, layout: RankLayout) -> StageModule:
    """The planner could only estimate this model, so its weights are counted here before they are allocated."""
    job, device = source.job, layout.plan.devices[layout.rank]
    element = layout.dtype.itemsize
    needed = sum(each.numel() * (element + 4 * each.requires_grad) for each in source.meta_model().parameters())
    if needed > device.memory_bytes:
        raise job.error(
            "model",
            f"its weights and gradients alone need {format_bytes(needed)}, but {device.id} has "
            f"{format_bytes(device.memory_bytes)}; train with lora, or use a smaller model",
        )
    model = source.whole()
    if layout.stage.recompute and not _recompute(model) and job.recompute == "full":
        raise job.error("recompute", f"{type(model).__name__} does not support it; use none")
    _move(model, layout)
    return StageModule(model, whole_shards(model), needs_padding_mask=True)


def _sharded(source: ModelSource, layout: RankLayout, layers: range, *, first: bool, last: bool) -> StageModule:
    """Units are filled, sharded and moved one by one, so that no more than one is ever whole in memory."""
    family, model = source.family, source.meta_model()
    assert family is not None
    wholes = {shard.spec.name: shard.spec for shard in whole_shards(model)}
    if layout.stage.recompute:
        _recompute(model)
    prefix = model.base_model_prefix
    embedding = f"{prefix}.{family.entry[0]}"
    head = model.get_output_embeddings()
    tied = head.weight is model.get_input_embeddings().weight
    degree = len(layout.stage.devices)
    sharder = TensorParallel(layout.tensor_group, layout.tensor_rank, degree) if degree > 1 else None
    absent = [f"{prefix}.{name}" for name in (() if first else family.entry) + (() if last else family.exit)]
    for path in list(source.units(model)):
        unit = model.get_submodule(path)
        parent, _, name = path.rpartition(".")
        is_layer = parent == f"{prefix}.{family.layers}"
        if (is_layer and int(name) not in layers) or (unit is head and not last):
            model.set_submodule(path, _IdentityStub(unit, as_tuple=family.layer_returns_tuple))
            continue
        if path in absent and not (path == embedding and tied and last):
            continue
        if unit is head and tied:
            head.weight = model.get_submodule(embedding).weight
        else:
            source.fill(model, path)
        if sharder and is_layer:
            sharder.shard_layer(unit, family, model.config)
        elif sharder and path == embedding:
            model.set_submodule(path, sharder.shard_embedding(unit))
        elif sharder and unit is head:
            sharder.shard_head(head)
        if is_layer and family.pack_layer:
            family.pack_layer(unit)
        _move(model.get_submodule(path), layout)
    shards = [
        _shard(wholes[name], parameter, sharder)
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and not parameter.is_meta
    ]
    for path in absent:
        model.set_submodule(path, _IdentityStub(model.get_submodule(path)))
    return StageModule(model, shards, first, last, sharder.vocabulary if sharder else VocabularyShard())


def _shard(whole: ShardSpec, parameter: nn.Parameter, sharder: TensorParallel | None) -> Shard:
    if sharder and parameter in sharder.sharded:
        return Shard(ShardSpec(whole.name, whole.order, whole.shape, *sharder.sharded[parameter]), parameter)
    return Shard(whole, parameter, replicated=bool(sharder and sharder.rank and parameter not in sharder.partial))


def _move(module: nn.Module, layout: RankLayout) -> None:
    """Trained weights stay fp32 until their masters are taken. Buffers, such as rotary frequencies, always do."""
    for parameter in module.parameters():
        rounded = parameter.is_floating_point() and not parameter.requires_grad
        parameter.data = parameter.data.to(layout.device, layout.dtype if rounded else parameter.dtype)
    module.to(layout.device)


def _recompute(model: Any) -> bool:
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.supports_gradient_checkpointing
