"""Sequence packing: samples lie end to end in one row, and each attends only to itself.

Projections and MLPs see the whole row. Attention runs sample by sample, through the model's own attention function and
with the mask that the model would build for that sample alone, so windows, caps and sinks need no rule here. The
samples' lengths travel inside the mask, which a recomputed layer is given again.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface

from uniorch.train.private_api import attention_implementation, set_attention_implementation

_PACKED = {"sdpa": "uniorch_sdpa", "eager": "uniorch_eager"}
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_ATTENTION, _MASKS = AttentionInterface(), AttentionMaskInterface()
_lengths: ContextVar[tuple[int, ...]] = ContextVar("lengths")


@dataclass(frozen=True)
class PackedMask:
    """What a packed model's layers get as their attention mask: the length and the own mask of each sample."""

    lengths: tuple[int, ...]
    build: Callable[[int], torch.Tensor | None]

    @cached_property
    def masks(self) -> list[torch.Tensor | None]:
        return [self.build(length) for length in self.lengths]


def may_pack(model: Any) -> bool:
    """Whether nothing is known by which one sample would reach the next: a state, a convolution or a place in the row.

    That is no proof. The stage module also tries it.
    """
    config = model.config.get_text_config()
    return (
        attention_implementation(model) in {*_PACKED, *_PACKED.values()}
        and set(getattr(config, "layer_types", None) or ()) <= _ATTENTION_LAYERS
        and not any(isinstance(module, nn.Conv1d) for module in model.modules())
        and not getattr(config, "attn_temperature_tuning", False)  # Llama 4 scales queries by their place in the row.
    )


def set_packing(model: Any, *, enabled: bool) -> None:
    names = _PACKED if enabled else {packed: plain for plain, packed in _PACKED.items()}
    if name := names.get(attention_implementation(model)):
        set_attention_implementation(model, name)


def is_packing(model: Any) -> bool:
    return attention_implementation(model) in _PACKED.values()


@contextmanager
def packed_as(lengths: tuple[int, ...]) -> Iterator[None]:
    """Around a forward pass: tells the model's masks where its samples end."""
    token = _lengths.set(lengths)
    try:
        yield
    finally:
        _lengths.reset(token)


def _packed_mask(plain: str, **options: Any) -> PackedMask:
    def build(length: int) -> torch.Tensor | None:
        own = {**options, "attention_mask": None, "kv_length": length}
        if "cache_position" in options:  # As the first releases of transformers 5 say it.
            return _MASKS[plain](**{**own, "cache_position": options["cache_position"][:length]})
        return _MASKS[plain](**{**own, "q_length": length})

    return PackedMask(_lengths.get(), build)


def _packed_attention(
    plain: str,
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: PackedMask,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Takes (batch, heads, tokens, width), and returns (batch, tokens, heads, width)."""
    attend = sys.modules[type(module).__module__].eager_attention_forward if plain == "eager" else _ATTENTION[plain]
    if len(attention_mask.lengths) == 1:
        return attend(module, query, key, value, attention_mask.masks[0], **options)[0], None
    # Cut with the tokens outermost, as they lie in memory, so that their gradients join without being rearranged.
    inputs = (each.transpose(1, 2).split(attention_mask.lengths, dim=1) for each in (query, key, value))
    outputs = [
        attend(module, *(each.transpose(1, 2) for each in sample), mask, **options)[0]
        for *sample, mask in zip(*inputs, attention_mask.masks, strict=True)
    ]
    return torch.cat(outputs, dim=1), None


for _plain, _packed in _PACKED.items():
    AttentionInterface.register(_packed, partial(_packed_attention, _plain))
    AttentionMaskInterface.register(_packed, partial(_packed_mask, _plain))
