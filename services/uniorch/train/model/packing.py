"""Sequence packing: samples lie end to end in one row, and each attends only to itself.

Projections and MLPs see the whole row. Attention that is just causal, with or without a sliding window, takes the
device's fastest kernel. Any other runs sample by sample, through the model's own attention function and with the mask
that the model would build for that sample alone, so caps and sinks need no rule here. The samples' lengths travel
inside the mask, which a recomputed layer is given again. Nothing here reads from the device.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from types import FunctionType
from typing import Any, Protocol

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from uniorch.train.model.attention import Rows, by_sample, one_query_attention
from uniorch.train.model.attention_probe import DeviceAttention
from uniorch.train.private_api import attention_implementation, set_attention_implementation

_PACKED = {"sdpa": "uniorch_sdpa", "eager": "uniorch_eager"}
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
# What a layer may pass to its attention function without changing the formula. The mask tells the window.
_PLAIN_OPTIONS = {"scaling", "dropout", "is_causal", "sliding_window", "position_ids", "cache_position", "return_dict"}
_ATTENTION, _MASKS = AttentionInterface(), AttentionMaskInterface()
_pass: ContextVar[tuple[tuple[int, ...], DeviceAttention | None]] = ContextVar("pass", default=((), None))
_past: ContextVar[Past | None] = ContextVar("past", default=None)

# Takes a batch of single queries, their keys and values, and an additive mask. Returns (batch, 1, heads, width).
AttendToPast = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class Past(Protocol):
    """A key/value cache during one pass. The row begins with single tokens, at ``positions`` of earlier rows."""

    positions: Sequence[int]

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: PackedMask, call: AttendToPast
    ) -> list[torch.Tensor]:
        """Keeps all keys and values. Returns the output for those tokens, in parts of (1, tokens, heads, width)."""


@dataclass(frozen=True)
class PackedMask:
    """What a packed model's layers get as their attention mask: the length and the own mask of each sample.

    ``rows`` is None unless that mask is just causal, with or without a sliding window. ``sees`` is its rule, of a row,
    a head, a query's position and a key's. Tokens that continue a ``past`` are not among the samples.
    """

    lengths: tuple[int, ...]
    build: Callable[[int], torch.Tensor | None]
    rows: Rows | None
    attention: DeviceAttention | None
    sees: Callable[..., torch.Tensor] = masking_utils.causal_mask_function
    past: Past | None = None

    @cached_property
    def masks(self) -> list[torch.Tensor | None]:
        by_length = {length: self.build(length) for length in set(self.lengths)}
        return [by_length[length] for length in self.lengths]


def may_pack(model: Any) -> bool:
    """Whether nothing is known by which one sample would reach the next: a state, a convolution or a place in the row.

    That is no proof. The stage module also tries it.
    """
    config = model.config.get_text_config()
    return (
        set(getattr(config, "layer_types", None) or ()) <= _ATTENTION_LAYERS
        and not any(isinstance(module, nn.Conv1d) for module in model.modules())
        and not getattr(config, "attn_temperature_tuning", False)  # Llama 4 scales queries by their place in the row.
    )


def set_packing(model: Any, *, enabled: bool) -> None:
    """Makes the model build its masks and attend through this module, whether or not a row holds several samples."""
    names = _PACKED if enabled else {packed: plain for plain, packed in _PACKED.items()}
    if name := names.get(attention_implementation(model)):
        set_attention_implementation(model, name)


def is_packing(model: Any) -> bool:
    return attention_implementation(model) in _PACKED.values()


@contextmanager
def packed_as(lengths: tuple[int, ...], attention: DeviceAttention | None) -> Iterator[None]:
    """Around a forward pass: tells the model's masks where its samples end, and which kernels they may use."""
    token = _pass.set((lengths, attention))
    try:
        yield
    finally:
        _pass.reset(token)


@contextmanager
def continuing(past: Past) -> Iterator[None]:
    """Around a forward pass whose keys and values are cached."""
    token = _past.set(past)
    try:
        yield
    finally:
        _past.reset(token)


def continued_positions() -> Sequence[int]:
    """Of the tokens that begin the row of the forward pass, and continue earlier rows."""
    return past.positions if (past := _past.get()) else ()


def packed_lengths() -> tuple[int, ...]:
    """Of the samples in a row of the forward pass. Empty outside one, and so while a layer is recomputed."""
    return _pass.get()[0]


def _packed_mask(plain: str, **options: Any) -> PackedMask:
    """Padding is on the right, where causal attention never looks."""

    def build(length: int) -> torch.Tensor | None:
        own = {**options, "attention_mask": None, "kv_length": length}
        if "cache_position" in options:  # As the first releases of transformers 5 say it.
            return _MASKS[plain](**{**own, "cache_position": options["cache_position"][:length]})
        return _MASKS[plain](**{**own, "q_length": length})

    lengths, attention = _pass.get()
    lengths = lengths[len(continued_positions()) :]
    window = options.get("local_size") or 0
    causal = masking_utils.sliding_window_causal_mask_function(window) if window else masking_utils.causal_mask_function
    rows = None
    if plain == "sdpa" and _same_function(options.get("mask_function"), causal):
        device = options["cache_position"].device if "cache_position" in options else options["device"]
        rows = Rows(options["batch_size"], lengths, window, device)
    return PackedMask(lengths, build, rows, attention, options.get("mask_function") or causal, _past.get())


def _same_function(one: Any, other: Any) -> bool:
    """Whether two closures have the same code and the same values, which tells a mask's pattern without building it."""
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_same_function, one, other))
    if isinstance(one, FunctionType) and isinstance(other, FunctionType):
        cells = (tuple(cell.cell_contents for cell in each.__closure__ or ()) for each in (one, other))
        return one.__code__ is other.__code__ and _same_function(*cells)
    return isinstance(one, int) and one == other


def _is_plain(module: nn.Module, options: Mapping[str, Any]) -> bool:
    """Whether the layer asks for no cap, sink, bias or anything else that a kernel here would leave out."""
    given = {name for name, value in options.items() if value is not None and value is not False}
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    return bool(causal) and given <= _PLAIN_OPTIONS


@torch.compiler.disable  # Or a compiled layer would be compiled again for each row's lengths.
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
    mask, kernels = attention_mask, None
    if mask.rows and mask.attention and _is_plain(module, options):
        kernels = mask.attention.of(query, key, value)
    scale = query.shape[3] ** -0.5 if options.get("scaling") is None else options["scaling"]

    def own(*tensors: torch.Tensor | None) -> torch.Tensor:
        call = sys.modules[type(module).__module__].eager_attention_forward if plain == "eager" else _ATTENTION[plain]
        return call(module, *tensors, **options)[0]

    def within_samples(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        if kernels and mask.rows:
            return kernels(query, key, value, mask.rows, scale, options.get("dropout") or 0.0)
        return by_sample(lambda index, *sample: own(*sample, mask.masks[index]), mask.lengths, query, key, value)

    if mask.past is None:
        return within_samples(query, key, value), None
    outputs = mask.past.attend(
        query, key, value, mask, partial(one_query_attention, scale) if kernels and kernels.sdpa else own
    )
    if mask.lengths:
        outputs.append(within_samples(*(each[:, :, len(mask.past.positions) :] for each in (query, key, value))))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1), None


for _plain, _packed in _PACKED.items():
    AttentionInterface.register(_packed, partial(_packed_attention, _plain))
    AttentionMaskInterface.register(_packed, partial(_packed_mask, _plain))
