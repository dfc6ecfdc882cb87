"""Cuts a model's modules for one tensor rank, in place. They keep their own code, with the ranks' sums around it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from uniorch.train.model.adapters.names import unwrapped
from uniorch.train.model.files import Cut, copy_cut
from uniorch.train.model.loss import VocabularyShard
from uniorch.train.parallel.tensor.blocks import Block, Way, is_projection
from uniorch.train.parallel.tensor.cuts import (
    KEY_VALUE_HEADS,
    QUERY_HEADS,
    TensorPlan,
    inner_dim,
    weight_cuts,
    width_of,
)
from uniorch.train.parallel.tensor.dropout import separate_dropout
from uniorch.train.parallel.tensor.operators import all_gather, all_reduce

# torch's grouped product wants rows of a multiple of 16 bytes.
_GROUPED_MM_ELEMENTS = 8


@dataclass
class TensorParallel:
    """The weights need not have been read yet, and each stays the same object, so that ties hold.

    ``sharded`` gives the dimension and spans of each weight that is cut. Of any other, each rank gets a summand of the
    gradient. ``vocabulary`` describes the head.
    """

    plan: TensorPlan
    group: Any
    rank: int
    degree: int
    sharded: dict[nn.Parameter, Cut] = field(default_factory=dict)
    vocabulary: VocabularyShard = field(default_factory=VocabularyShard)

    def shard(self, model: Any, path: str) -> None:
        """Cuts the unit at ``path``, as far as the plan does."""
        blocks = list(self.plan.within(path))
        for cut in [cut for block, way in blocks for cut in weight_cuts(model, block, way)]:
            if cut.weight not in self.sharded:
                self._keep(cut.weight, cut.of_rank(self.rank, self.degree))
        for block, way in blocks:
            module = model.get_submodule(block.path)
            if block.role == "projections":
                self._join_projections(module, block, way)
            elif block.role == "experts":
                self._join_experts(module)
            elif block.role == "table":
                self._join_table(module)
            elif block.role == "wide table":
                module.register_forward_hook(self._gather_output)
            else:
                _correct_widths(module)
                self.vocabulary = VocabularyShard(self.sharded[module.weight].spans[0][0], self.group, self.degree)
        family = self.plan.family
        if family and family.adapt_layer and path.rpartition(".")[0] == self.plan.layers:
            family.adapt_layer(model.get_submodule(path), self.rank, self.degree)

    def regroup(self, group: Any) -> None:
        """From now on the modules sum over this group, in which this rank has the same place."""
        self.group = group
        if self.vocabulary.ranks > 1:
            self.vocabulary = replace(self.vocabulary, group=group)

    def _keep(self, weight: nn.Parameter, cut: Cut) -> None:
        shape = list(weight.shape)
        shape[cut.dim] = sum(stop - start for start, stop in cut.spans)
        values = torch.empty(shape, dtype=weight.dtype, device=weight.device)
        if not weight.is_meta:
            copy_cut(values, weight.detach(), cut)
        weight.data = values
        self.sharded[weight] = cut

    def _join_projections(self, module: Any, block: Block, way: Way) -> None:
        columns, rows = ([getattr(module, name) for name in names] for names in (block.columns, block.rows))
        for projection in columns + rows:
            _correct_widths(unwrapped(projection))
        for row in rows:
            self._share_bias(unwrapped(row), "bias")
            row.register_forward_hook(self._sum_output)
        if way.gathered:
            for column in columns:
                column.register_forward_hook(self._gather_output)
            for row in rows:
                row.register_forward_pre_hook(self._cut_input)
                separate_dropout(row, [], [row], self.rank)
            return
        whole_input = [child for child in module.children() if is_projection(child) and child not in rows]
        separate_dropout(module, whole_input, rows, self.rank)
        widths = {(self.degree * width_of(column, "outputs"),) for column in columns}
        for child in module.children():
            if isinstance(weight := getattr(child, "weight", None), nn.Parameter) and tuple(weight.shape) in widths:
                child.forward = partial(self._norm_over_all_ranks, child.forward, len(weight))
        if way.counts != "nowhere":
            if block.shares_one_head:
                module.num_key_value_groups //= self.degree
            vars(module).update(self._own_counts(module))
        if way.counts == "config" and hasattr(module, "config"):
            module.config = _ConfigView(module.config, self._own_counts(module.config))

    def _join_experts(self, module: Any) -> None:
        experts = unwrapped(module)
        self._share_bias(experts, "down_proj_bias")
        module.register_forward_hook(self._sum_output)
        if experts.down_proj.shape[inner_dim(experts)] % _GROUPED_MM_ELEMENTS and hasattr(experts, "config"):
            experts.config = _ConfigView(experts.config, {"_experts_implementation": "eager"})

    def _join_table(self, table: Any) -> None:
        start, stop = self.sharded[table.weight].spans[0]
        padding = table.padding_idx
        table.padding_idx = padding - start if padding is not None and start <= padding < stop else None
        table.forward = partial(self._look_up, table.forward, start, stop)

    def _look_up(self, forward: Callable[..., torch.Tensor], start: int, stop: int, ids: torch.Tensor) -> torch.Tensor:
        """Each rank has some tokens' rows, and gives zeros for the others."""
        own = ids.clamp(start, stop - 1)
        return all_reduce(forward(own - start).masked_fill((own != ids).unsqueeze(-1), 0), self.group)

    def _norm_over_all_ranks(
        self, forward: Callable[..., torch.Tensor], width: int, values: torch.Tensor, *others: Any
    ) -> torch.Tensor:
        """As OLMo 2's over all heads. One that gets its whole width only happens to be as wide as a column."""
        if values.shape[-1] == width:
            return forward(values, *others)
        return self._own_part(forward(all_gather(values, self.group, self.rank), *others))

    def _share_bias(self, module: Any, name: str) -> None:
        """A bias that is added before the ranks' sum must count once, so each rank adds its share."""
        if getattr(module, name, None) is None:
            return

        @torch.compiler.disable
        def shadow(*_: Any) -> None:  # An attribute is found before a parameter of its name.
            vars(module)[name] = getattr(module, name) / self.degree

        @torch.compiler.disable
        def reveal(*_: Any) -> None:
            vars(module).pop(name, None)

        module.register_forward_pre_hook(shadow)
        module.register_forward_hook(reveal, always_call=True)

    def _own_counts(self, holder: Any) -> dict[str, int]:
        counts = {name: getattr(holder, name, None) for name in QUERY_HEADS + KEY_VALUE_HEADS}
        return {name: max(1, count // self.degree) for name, count in counts.items() if type(count) is int}

    def _own_part(self, values: torch.Tensor) -> torch.Tensor:
        return values.chunk(self.degree, dim=-1)[self.rank].contiguous()

    def _sum_output(self, _module: nn.Module, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
        return all_reduce(output, self.group)

    def _gather_output(self, _module: nn.Module, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
        return all_gather(output, self.group, self.rank)

    def _cut_input(self, _module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return self._own_part(inputs[0]), *inputs[1:]


class _ConfigView:
    """A config with some other values. Unlike a copy, it follows later changes, such as that of the attention."""

    def __init__(self, config: Any, values: dict[str, Any]) -> None:
        vars(self).update(values, _viewed=config)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_viewed"), name)


def _correct_widths(projection: Any) -> None:
    if isinstance(projection, nn.Linear):
        projection.out_features, projection.in_features = projection.weight.shape
    else:
        projection.nx, projection.nf = projection.weight.shape
