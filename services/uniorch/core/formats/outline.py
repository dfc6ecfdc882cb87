"""A model's outline: the sizes of its weights, layer by layer, and how it can be split.

A process with transformers takes it from the model itself, so that the planner needs no torch.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal

from pydantic import Field

MAX_LAYERS = 1024

Size = Annotated[int, Field(ge=1, lt=1 << 31)]
Amount = Annotated[int, Field(ge=0, lt=1 << 50)]
Words = Annotated[str, Field(max_length=1000)]


@dataclass(frozen=True)
class Projection:
    """A matrix that tokens are multiplied by, or one for each of ``experts``, of which a token meets ``active``.

    split: whether tensor parallel cuts its outputs ("column") or its inputs ("row").
    adapter_width: the parameters that LoRA adds to each matrix, for each unit of its rank.
    quantizable: whether ``lora.base_bits`` applies to it.
    discarded: how many of the ``active`` do not count, in code that runs all experts, whichever were chosen.
    """

    inputs: Size
    outputs: Size
    experts: Size = 1
    active: Size = 1
    split: Literal["column", "row"] | None = None
    adapter_width: Annotated[float, Field(ge=0, lt=1 << 50)] = 0
    quantizable: bool = True
    discarded: Amount = 0

    @property
    def parameters(self) -> int:
        return self.experts * self.inputs * self.outputs

    @property
    def active_parameters(self) -> int:
        return (self.active - self.discarded) * self.inputs * self.outputs


@dataclass(frozen=True)
class Attention:
    """Causal attention over a ``window`` of tokens, or over all with 0. ``head_size`` is that of queries and keys."""

    heads: Size
    kv_heads: Size
    head_size: Size
    value_head_size: Size
    window: Amount = 0


@dataclass(frozen=True)
class Part:
    """A layer, or all that comes before or after the layers, without the token table and the head.

    ``other_parameters`` are in norms, biases and further tables. ``mlp_width`` is the sum over the MLPs and experts
    that a token passes.
    """

    projections: Annotated[tuple[Projection, ...], Field(max_length=1024)] = ()
    other_parameters: Amount = 0
    attention: Attention | None = None
    mlp_width: Amount = 0

    @cached_property
    def parameters(self) -> int:
        return sum(each.parameters for each in self.projections) + self.other_parameters

    @cached_property
    def active_parameters(self) -> int:
        return sum(each.active_parameters for each in self.projections) + self.other_parameters

    @cached_property
    def adapter_width(self) -> int:
        """The parameters that LoRA adds, for each unit of its rank."""
        return round(sum(each.experts * each.adapter_width for each in self.projections))


@dataclass(frozen=True)
class Splits:
    """How a model can be split. The default is not at all.

    by_layer: whether it is known to be a stack of layers, which a worker loads and waits for one by one.
    cuts: the layers at which a pipeline stage may begin. ``why_no_cut`` is for the others.
    repeated_parameters: those before the layers that every stage needs, beside the token table (``repeats_table``).
    tensor_divides: a tensor degree works if it divides this. ``why_no_degree`` is for the others.
    in_order: whether each layer runs once and in turn, which full sharding counts on.
    """

    by_layer: bool = False
    cuts: Annotated[tuple[Size, ...], Field(max_length=MAX_LAYERS)] = ()
    why_no_cut: Words = ""
    tensor_divides: Size = 1
    why_no_degree: Words = ""
    cuts_vocabulary: bool = True
    interleaves: bool = True
    repeated_parameters: Amount = 0
    repeats_table: bool = False
    in_order: bool = True


@dataclass(frozen=True)
class Outline:
    """A language model, without the towers of a multimodal one. ``layers`` gives each layer's index in ``kinds``.

    The token table and the head each have ``table_parameters``. ``why_no_lora`` is empty if the model takes adapters.
    """

    hidden: Size
    vocabulary: Size
    table_parameters: Amount
    tied: bool
    kinds: Annotated[tuple[Part, ...], Field(min_length=1, max_length=MAX_LAYERS)]
    layers: Annotated[tuple[Amount, ...], Field(min_length=1, max_length=MAX_LAYERS)]
    entry: Part
    exit: Part
    learned_positions: Amount
    gated_mlp: bool
    activation: Words
    fused_attention: bool
    splits: Splits
    why_no_lora: Words = ""

    def __post_init__(self) -> None:
        if max(self.layers) >= len(self.kinds) or max(self.splits.cuts, default=0) >= len(self.layers):
            raise ValueError("names a layer that it lacks")


@dataclass(frozen=True)
class Finding:
    """What came of asking transformers about a model: its outline, or why there is none.

    ``subject`` is a digest of the config and the LoRA targets that it is for. ``has_layers`` is false for a model that
    is known not to be one stack of layers, and ``asked`` where there was no transformers to ask.
    ``unknown_to`` is the release of transformers that was asked, if it does not know the model's type.
    """

    subject: Words
    outline: Outline | None = None
    why_not: Words = ""
    has_layers: bool = True
    asked: bool = True
    unknown_to: Words = ""


def kinds_and_layers(parts: Sequence[Part]) -> tuple[tuple[Part, ...], tuple[int, ...]]:
    """The distinct ones among a model's layers, and each layer's index among those."""
    places = {part: place for place, part in enumerate(dict.fromkeys(parts))}
    return tuple(places), tuple(places[part] for part in parts)
