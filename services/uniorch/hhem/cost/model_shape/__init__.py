"""A model's dimensions: from its config.json where a plugin knows the family, and else from its outline."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from uniorch.core.data.outlines import find_outline
from uniorch.core.family import ModelFamily
from uniorch.core.formats.outline import Attention, Finding, Outline, Part, Projection, Splits
from uniorch.core.job import Job
from uniorch.core.quantized_base import base_bits, stored_bits
from uniorch.hhem.cost.model_shape.config_keys import ConfigKeys
from uniorch.hhem.cost.model_shape.own_head import has_own_head

MAX_TENSOR_DEGREE = 1024
# How often the MLP's activation reads or writes its tensor, and how many such tensors the MLP saves for the backward
# pass. Hugging Face spells some activations out as eight or so operators.
_GATED, _PLAIN = (5, 4), (2, 2)
_SPELT_OUT = {"gelu_new": (18, 5), "gelu_fast": (18, 5), "bloom_gelu": (18, 2)}
_DEQUANTIZED_ON_READING = ("fp8", "mxfp4")
_NO_ATTENTION = Attention(1, 1, 1, 1)


@dataclass(frozen=True)
class ModelShape:
    """What the planner knows of a model. Where its layers differ, the figures of a layer are their means.

    ``family`` names the plugin that knows the model, if one does. ``estimate`` says why the figures are only that.
    """

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    ffn: int
    vocabulary: int
    gated_mlp: bool = True
    tied: bool = False
    learned_positions: int = 0
    fused_attention: bool = True
    activation_passes: int = 5
    saved_mlp_tensors: int = 4
    experts: int = 1
    active_experts: int = 1
    family: str | None = None
    # A sliding window, in tokens, and the share of the layers that have it.
    window: int = 0
    windowed_share: float = 0.0
    # Without an outline, the layers are the usual ones of the sizes above.
    outline: Outline | None = field(default=None, repr=False)
    # The bits in which the checkpoint stores its projections, if it is quantized.
    stored_bits: int | None = None
    estimate: str = ""
    can_shard_fully: bool = True

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        """Each layer."""
        if self.outline:
            return tuple(self.outline.kinds[kind] for kind in self.outline.layers)
        return (self._usual_layer(),) * self.layers

    @cached_property
    def kinds(self) -> tuple[tuple[Part, float], ...]:
        """The distinct layers, each with its share of all."""
        return tuple((part, count / self.layers) for part, count in Counter(self.parts).items())

    @cached_property
    def heaviest_layer(self) -> Part:
        return max(self.parts, key=lambda part: part.parameters)

    @cached_property
    def end_parts(self) -> tuple[Part, Part]:
        """What comes before and after the layers, without the token table and the head."""
        if self.outline:
            return self.outline.entry, self.outline.exit
        return Part((), self.learned_positions * self.hidden), Part((), self.hidden)

    @cached_property
    def splits(self) -> Splits:
        return self.outline.splits if self.outline else Splits()

    @cached_property
    def projections(self) -> tuple[tuple[Projection, float], ...]:
        """Those of a mean layer, each with how many such a layer has."""
        counts = Counter(each for part in self.parts for each in part.projections)
        return tuple((each, count / self.layers) for each, count in counts.items())

    @cached_property
    def active_ffn(self) -> float:
        """The summed width of the MLPs, experts and shared experts that a token passes in a layer."""
        return fmean(part.mlp_width for part in self.parts)

    @cached_property
    def routed_copies(self) -> float:
        """How many copies of a token a layer sends to experts."""
        return fmean(max((each.active for each in p.projections if each.experts > 1), default=0) for p in self.parts)

    @cached_property
    def attention_share(self) -> float:
        """The share of the layers that attend to earlier tokens. The others are recurrent, or only an MLP."""
        return fmean(part.attention is not None for part in self.parts)

    @cached_property
    def value_head_size(self) -> int:
        """Latent attention has smaller values than queries and keys."""
        return _commonest_attention(self.parts).value_head_size

    @cached_property
    def layer_parameters(self) -> int:
        return round(fmean(part.parameters for part in self.parts))

    @cached_property
    def layer_adapter_width(self) -> float:
        """The parameters that LoRA adds to a layer, for each unit of its rank."""
        return fmean(part.adapter_width for part in self.parts)

    @cached_property
    def embedding_parameters(self) -> int:
        return self.outline.table_parameters if self.outline else self.vocabulary * self.hidden

    def tables(self, *, first: bool, last: bool) -> int:
        """How many of the token table (``first``) and the head (``last``) a part of the model holds."""
        return max(first, last) if self.tied else first + last

    def part_parameters(self, layers: int, *, first: bool, last: bool) -> int:
        """Of so many mean layers, with the ends of the model that the part holds."""
        before, after = self.end_parts
        ends = self.tables(first=first, last=last) * self.embedding_parameters
        return layers * self.layer_parameters + ends + first * before.parameters + last * after.parameters

    @cached_property
    def parameters(self) -> int:
        return self.part_parameters(0, first=True, last=True) + sum(part.parameters for part in self.parts)

    @property
    def active_parameters(self) -> int:
        """All but those of the experts that a token does not meet."""
        return self.part_parameters(0, first=True, last=True) + sum(part.active_parameters for part in self.parts)

    @cached_property
    def is_uniform(self) -> bool:
        """Whether all layers weigh the same."""
        return len({part.parameters for part in self.parts}) == 1

    def weight_in_layers(self, layers: range) -> float:
        """How many mean layers weigh as much as these."""
        sums = self._parameter_sums
        return (sums[layers.stop] - sums[layers.start]) * self.layers / max(1, sums[-1])

    @cached_property
    def _parameter_sums(self) -> list[int]:
        return list(itertools.accumulate((part.parameters for part in self.parts), initial=0))

    @property
    def by_layer(self) -> bool:
        """Whether a worker handles the model layer by layer, so that a layer waits only for its own weights."""
        return self.splits.by_layer

    @cached_property
    def cuts(self) -> frozenset[int]:
        """The layers at which a pipeline stage may begin, beside the first."""
        return frozenset(self.splits.cuts)

    @property
    def most_stages(self) -> int:
        return len(self.cuts) + 1

    @cached_property
    def tensor_degrees(self) -> list[int]:
        divides = self.splits.tensor_divides
        return [degree for degree in range(1, min(divides, MAX_TENSOR_DEGREE) + 1) if divides % degree == 0]

    def _usual_layer(self) -> Part:
        hidden, queries, keys = self.hidden, self.heads * self.head_size, self.kv_heads * self.head_size
        widths = [queries, keys, keys] if self.gated_mlp else [queries + 2 * keys]
        routed = self.experts, self.active_experts
        projections = (
            *(Projection(hidden, width, 1, 1, "column", hidden + width) for width in widths),
            Projection(queries, hidden, 1, 1, "row", hidden + queries),
            *(Projection(hidden, self.ffn, *routed, "column", hidden + self.ffn) for _ in range(1 + self.gated_mlp)),
            Projection(self.ffn, hidden, *routed, "row", hidden + self.ffn),
        )
        attention = Attention(self.heads, self.kv_heads, self.head_size, self.head_size)
        return Part(projections, 2 * hidden, attention, self.ffn * self.active_experts)


def shape_of(
    job: Job,
    config: Mapping[str, Any],
    families: Mapping[str, ModelFamily],
    ask: Callable[[Job, Mapping[str, Any]], Finding] = find_outline,
    own_head: Callable[[Job], bool] = has_own_head,
) -> ModelShape | None:
    """Refuses a model that cannot be trained. It may ``ask`` the model itself, which takes seconds the first time.

    None if that is not possible, and the config does not describe a transformer in words that we know.
    """
    family, bits = families.get(config["model_type"]), _stored_bits(job, config)
    keys = ConfigKeys(job, config, family)
    finding = Finding("", keys.outline()) if keys.suffice() else ask(job, config)
    outline = finding.outline or keys.outline(believe_layout=job.layout is not None and not finding.asked)
    if outline is None:
        return None
    if job.lora and outline.why_no_lora:
        raise job.error("lora", outline.why_no_lora)
    if outline.tied and own_head(job):
        outline = replace(outline, tied=False)
    return _from_outline(outline, family, bits, finding)


def shape_from_config(job: Job, config: Mapping[str, Any], families: Mapping[str, ModelFamily]) -> ModelShape | None:
    """From the config alone, without asking the model."""
    return shape_of(job, config, families, lambda *_: Finding("", why_not="the model was not asked"))


def _stored_bits(job: Job, config: Mapping[str, Any]) -> int | None:
    """Refuses weights that are stored in a form that cannot be trained."""
    text = config.get("text_config")
    quantization = config.get("quantization_config") or (isinstance(text, dict) and text.get("quantization_config"))
    method = quantization.get("quant_method") if isinstance(quantization, dict) else None
    if quantization and not stored_bits(quantization) and method not in _DEQUANTIZED_ON_READING:
        raise job.error(
            "model",
            f"its weights are quantized {f'by {method!s:.40} ' if method else ''}and cannot be trained; "
            "name the unquantized model, which lora.base_bits quantizes on loading",
        )
    base_bits(job, quantization)
    return stored_bits(quantization)


def _from_outline(outline: Outline, family: ModelFamily | None, bits: int | None, finding: Finding) -> ModelShape:
    parts = [outline.kinds[kind] for kind in outline.layers]
    attention = _commonest_attention(parts)
    windows = [part.attention.window for part in parts if part.attention]
    experts, active = max(((each.experts, each.active) for part in parts for each in part.projections), default=(1, 1))
    passes, saved = _SPELT_OUT.get(outline.activation, _GATED if outline.gated_mlp else _PLAIN)
    return ModelShape(
        layers=len(parts),
        hidden=outline.hidden,
        heads=attention.heads,
        kv_heads=attention.kv_heads,
        head_size=attention.head_size,
        ffn=max(1, round(fmean(part.mlp_width for part in parts) / active)),
        vocabulary=outline.vocabulary,
        gated_mlp=outline.gated_mlp,
        tied=outline.tied,
        learned_positions=outline.learned_positions,
        fused_attention=outline.fused_attention,
        activation_passes=passes,
        saved_mlp_tensors=saved,
        experts=experts,
        active_experts=active,
        family=family.name if family else None,
        window=max(windows, default=0),
        windowed_share=fmean(map(bool, windows or [0])),
        outline=outline,
        stored_bits=bits,
        estimate="" if finding.outline else f"The sizes are estimates from config.json, since {finding.why_not}.",
        can_shard_fully=finding.has_layers and outline.splits.in_order,
    )


def _commonest_attention(parts: Iterable[Part]) -> Attention:
    counts = Counter(part.attention for part in parts if part.attention)
    return counts.most_common(1)[0][0] if counts else _NO_ATTENTION
