"""Builds this rank's stage modules: loads its layers and its shards of them, and stubs out the rest of the model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import nn

from uniorch.core.data_plane.kernels import default_attention
from uniorch.core.formats.units import format_bytes
from uniorch.core.quantized_base import base_bits, unable_error
from uniorch.train.model.anatomy import Anatomy, anatomy_of
from uniorch.train.model.attention_probe import DeviceAttention
from uniorch.train.model.compilation import check_compiler, compile_layers
from uniorch.train.model.pretrained.architecture import complete_model
from uniorch.train.model.quantized.loading import held_bytes, hold_quantized
from uniorch.train.model.source import ModelSource, allocate
from uniorch.train.model.stages.cut import CutError, HiddenLayout, StageCut, forget_hollowed
from uniorch.train.model.stages.dataflow import declared_dataflow, modules_of
from uniorch.train.model.stages.verdict import CutTrial
from uniorch.train.parallel.buckets import ShardSpec
from uniorch.train.parallel.data_parallel import Shard, whole_shards
from uniorch.train.parallel.interruption import advance, advance_at_layer
from uniorch.train.parallel.keepalive import peers_kept_waiting
from uniorch.train.parallel.rank_layout import RankLayout
from uniorch.train.parallel.stage_module import StageModule
from uniorch.train.parallel.tensor.plan import tensor_plan
from uniorch.train.parallel.tensor.sharder import TensorParallel
from uniorch.train.parallel.weight_users import weight_users


def build_stages(
    source: ModelSource, layout: RankLayout, attention: DeviceAttention, kept: list[StageModule]
) -> list[StageModule]:
    """One module for each chunk of this rank's stage, unless those are ``kept`` from an earlier attempt. Collective."""
    with peers_kept_waiting():
        stages = kept or _new_stages(source, layout, attention)
        for stage in stages:
            if stage.sharder:
                stage.sharder.regroup(layout.tensor_group)
            if layout.gathers_during_forward and not stage.weight_users:
                stage.weight_users = _weight_users(source, stage)
    return stages


def _new_stages(source: ModelSource, layout: RankLayout, attention: DeviceAttention) -> list[StageModule]:
    job, device, backend = source.job, attention.device, attention.backend
    if base_bits(job, source.quantization) and not backend.quantized_base(device):
        raise unable_error(job, device)
    source.prefers_eager = default_attention(backend.attention(device)) == "eager"
    if job.compile:
        check_compiler(job, device, layout.device)
    stages = _StageBuilder(source, layout).build()
    for stage in stages:
        stage.attention = attention
        stage.model.train()
        if job.compile:
            compile_layers(stage.model, job, device)
    return stages


def _weight_users(source: ModelSource, stage: StageModule) -> dict[nn.Module, list[nn.Parameter]]:
    """A model that is not cut can do without."""
    if (anatomy := stage.anatomy) is None:
        return {}
    if source.family and not stage.cut:
        return weight_users(stage.model, anatomy, declared_dataflow(source.outline, anatomy, source.family))
    with suppress(CutError):
        return weight_users(stage.model, anatomy, source.cut_trial.flow)
    return {}


class _StageBuilder:
    """Under full sharding the weights stay on the meta device, and a stage's shards include the frozen ones."""

    def __init__(self, source: ModelSource, layout: RankLayout) -> None:
        self._source, self._layout, self._job = source, layout, source.job
        self._fully_sharded = layout.plan.sharding == "full"
        self._chunks = layout.replica.chunks()

    def build(self) -> list[StageModule]:
        model = self._source.meta_model()
        anatomy = anatomy_of(model, self._source.family)
        if len(self._chunks) > 1:
            stages = list(self._cut_stages(model, anatomy))
            self._refuse_shared_weights(stages)
            return stages
        self._check_memory(model)
        return [self._stage(model, anatomy, None)]

    def _cut_stages(self, model: Any, anatomy: Anatomy | None) -> Iterator[StageModule]:
        trial = None
        try:
            trial = self._source.cut_trial
            assert anatomy is not None
            trial.check([layers.start for _, layers in self._chunks[1:]])
            hidden = HiddenLayout.of(model, anatomy)
        except CutError as error:
            raise self._job.error("layout", self._refusal(model, error, trial)) from None
        for index, layers in enumerate(self._layout.chunks):
            model = self._source.meta_model() if index else model
            yield self._stage(model, anatomy, StageCut(model, anatomy, trial.flow, hidden, layers))

    def _refusal(self, model: Any, error: CutError, trial: CutTrial | None) -> str:
        remedy = "give each replica one stage, with sharding: full if the model is too large for that"
        if trial and trial.boundaries and any(trial.obstacle(layers.start) for _, layers in self._chunks[1:]):
            remedy = f"begin each stage at one of the layers {', '.join(map(str, trial.boundaries))}, or {remedy}"
        return f"{type(model).__name__} cannot be cut into these stages, since {error}; {remedy}"

    def _refuse_shared_weights(self, stages: list[StageModule]) -> None:
        counts = Counter(shard.spec.name for stage in stages for shard in stage.shards)
        if shared := [name for name, count in counts.items() if count > 1]:
            raise self._job.error("layout", f"two chunks of one stage would both use {shared[0]}; leave out interleave")

    def _check_memory(self, model: Any) -> None:
        """The planner may have had to estimate a model of no known family."""
        layout, device = self._layout, self._layout.plan.devices[self._layout.rank]
        if self._source.family or self._fully_sharded or len(layout.stage.devices) > 1:
            return
        trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
        if (needed := held_bytes(self._source, model, layout.dtype) + 4 * trained) > device.memory_bytes:
            remedy = "set sharding: full on several devices" if self._job.lora else "train with lora"
            raise self._job.error(
                "model",
                f"its weights and gradients alone need {format_bytes(needed)}, but {device.id} has "
                f"{format_bytes(device.memory_bytes)}; {remedy}, or use a smaller model",
            )

    def _stage(self, model: Any, anatomy: Anatomy | None, cut: StageCut | None) -> StageModule:
        family, layout = self._source.family, self._layout
        unstored = dict(model.named_non_persistent_buffers(remove_duplicate=False))
        stored = [name for name, _ in model.named_buffers() if name not in unstored]
        sharder = self._sharder(model)
        stage = StageModule(model, [], cut, sharder, anatomy, needs_padding_mask=not family, buffer_names=stored)
        if layout.stage.recompute and not _recompute(model) and self._job.recompute == "full":
            raise self._job.error("recompute", f"{type(model).__name__} does not support it; use none")
        wholes = {shard.spec.name: shard.spec for shard in whole_shards(model, frozen=self._fully_sharded)}
        names = {parameter: name for name, parameter in model.named_parameters()}
        for path in _to_load(model, anatomy, cut, names) if anatomy else [""]:
            self._load(model, path, names, sharder, recurse=not anatomy or path not in anatomy.trunk)
            if anatomy and anatomy.layer_index(path) is not None:
                if family and family.pack_layer:
                    family.pack_layer(model.get_submodule(path))
                model.get_submodule(path).register_forward_pre_hook(advance_at_layer)
        if cut:
            cut.apply(layout.device, layout.dtype)
            forget_hollowed(model)
        for parameter in model.parameters():
            if whole := wholes.get(names.get(parameter, "")):
                stage.shards.append(Shard(_own_part(whole, parameter, sharder), parameter))
        return stage

    def _sharder(self, model: Any) -> TensorParallel | None:
        layout, degree = self._layout, len(self._layout.stage.devices)
        if degree == 1:
            return None
        plan = tensor_plan(model, self._source.family)
        if refusal := plan.refusal(degree):
            raise self._job.error("layout", refusal)
        return TensorParallel(plan, layout.tensor_group, layout.tensor_rank, degree)

    def _load(
        self, model: Any, path: str, names: dict[nn.Parameter, str], sharder: TensorParallel | None, *, recurse: bool
    ) -> None:
        """A unit is sharded first, and then its shards are read, straight to the device.

        One that is drawn from the seed is whole until then.
        """
        source, device, unit = self._source, self._layout.device, model.get_submodule(path)
        advance()
        source.draw(model, path, recurse=recurse, parameters=not self._fully_sharded)
        if sharder and recurse:
            sharder.shard(model, path)
        cuts = sharder.sharded if sharder else {}
        if recurse and not self._fully_sharded:
            hold_quantized(source, model, path, device, self._layout.dtype, cuts)
        for parameter in () if self._fully_sharded else unit.parameters(recurse):
            advance()
            dtype = self._held_dtype(names.get(parameter, ""), parameter)
            if parameter.is_meta:
                allocate(parameter, device, dtype)
                source.read(model, names[parameter], parameter, cuts.get(parameter))
            else:
                parameter.data = parameter.data.to(device, dtype)
        for name, buffer in list(unit.named_buffers(path, recurse, remove_duplicate=False)):
            owner, _, key = name.rpartition(".")
            setattr(model.get_submodule(owner), key, buffer.to(device, self._table_types.get(name, buffer.dtype)))

    @cached_property
    def _table_types(self) -> dict[str, torch.dtype]:
        """Of the buffers that are not stored, as a model built in the stage's type has them. Rotary ones stay fp32."""
        if self._layout.dtype == torch.float32 or self._source.family:
            return {}
        with torch.device("meta"):
            model = complete_model(self._source.config, dtype=self._layout.dtype)
        return {name: each.dtype for name, each in model.named_non_persistent_buffers(remove_duplicate=False)}

    def _held_dtype(self, name: str, parameter: nn.Parameter) -> torch.dtype:
        """Trained weights stay fp32 until their masters are taken."""
        if parameter.requires_grad or not parameter.is_floating_point():
            return parameter.dtype
        return self._source.dtype_of(name, self._layout.dtype)


def _to_load(model: Any, anatomy: Anatomy, cut: StageCut | None, names: dict[nn.Parameter, str]) -> list[str]:
    """What the stage holds, and the units that draw or are named for a weight that is tied to one of those."""
    holders = [*anatomy.trunk, *anatomy.units]
    if cut is None:
        return holders
    modules = (module for path in cut.held for module in modules_of(model, anatomy, path))
    owners = {anatomy.unit_of(names[each]) for module in modules for each in module.parameters(recurse=False)}
    return [path for path in holders if path in cut.held or path in owners]


def _own_part(whole: ShardSpec, parameter: nn.Parameter, sharder: TensorParallel | None) -> ShardSpec:
    if sharder and (cut := sharder.sharded.get(parameter)):
        return ShardSpec(whole.name, whole.order, whole.shape, cut.dim, cut.spans)
    return whole


def _recompute(model: Any) -> bool:
    if model.supports_gradient_checkpointing:
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    return model.supports_gradient_checkpointing
