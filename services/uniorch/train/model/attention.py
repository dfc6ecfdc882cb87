"""Causal attention over samples that lie end to end, by the fastest kernel that a device has. It needs only torch."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn

from uniorch.core.chip import ChipBackend, VarlenAttention, VarlenSamples
from uniorch.core.cluster import Device
from uniorch.core.data_plane.kernels import window_block_tokens


@dataclass(frozen=True)
class Rows:
    """``count`` rows, each of samples of ``lengths`` tokens. A token sees the last ``window`` tokens, or 0 for all.

    All the layers of a forward pass share one, and so the tensors that it makes.
    """

    count: int
    lengths: tuple[int, ...]
    window: int
    device: torch.device

    @property
    def windowed(self) -> bool:
        """Whether the window hides anything."""
        return 0 < self.window < max(self.lengths)

    @cached_property
    def samples(self) -> VarlenSamples:
        ends = tuple(itertools.accumulate(self.lengths * self.count))
        offsets = torch.tensor((0, *ends), dtype=torch.int32).to(self.device, non_blocking=True)
        return VarlenSamples(ends, offsets, max(self.lengths))

    @cached_property
    def band(self) -> torch.Tensor:
        """Which keys each query of a block sees. The block's own keys follow the ``window`` - 1 before it."""
        block = min(window_block_tokens(self.window), max(self.lengths))
        everything = torch.ones(block, block + self.window - 1, dtype=torch.bool, device=self.device)
        return everything.triu().tril(self.window - 1)


@dataclass(frozen=True)
class CausalAttention:
    """One choice of kernels.

    ``sdpa`` allows torch's ``scaled_dot_product_attention``, and ``grouped`` hands it shared key/value heads as they
    are. ``varlen`` takes ragged rows in one call, and with ``window`` also those that a window cuts.
    """

    sdpa: bool = False
    grouped: bool = False
    varlen: VarlenAttention | None = None
    window: bool = False

    def __call__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        rows: Rows,
        scale: float,
        dropout: float = 0.0,
    ) -> torch.Tensor:
        """Takes (rows, heads, tokens, width), and returns (rows, tokens, heads, width)."""
        if self.varlen and not dropout and (self.window if rows.windowed else len(rows.lengths) > 1):
            query, key, value = (each.transpose(1, 2).flatten(0, 1).contiguous() for each in (query, key, value))
            output = self.varlen(query, key, value, rows.samples, scale, rows.window if rows.windowed else 0)
            return output.unflatten(0, (rows.count, -1))
        if not self.grouped or rows.windowed:  # No fused kernel takes both a mask and grouped heads.
            key, value = (_repeat_heads(each, query.shape[1]) for each in (key, value))

        def attend(_index: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
            if 0 < rows.window < query.shape[2]:
                return self._in_blocks(query, key, value, rows, scale, dropout)
            return self._call(query, key, value, None, scale, dropout)

        return by_sample(attend, rows.lengths, query, key, value).contiguous()

    def _in_blocks(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rows: Rows, scale: float, dropout: float
    ) -> torch.Tensor:
        """Each block of queries meets only the keys that it can see. A large first window needs no mask."""
        length, block, before = query.shape[2], len(rows.band), rows.window - 1
        edges = sorted({0, *range(rows.window if rows.window >= block else 0, length, block), length})
        queries = query.split([stop - start for start, stop in itertools.pairwise(edges)], dim=2)
        outputs = []
        for (start, stop), own in zip(itertools.pairwise(edges), queries, strict=True):
            first = max(0, start - before)
            mask = rows.band[: stop - start, before - (start - first) : before + stop - start]
            seen = key[:, :, first:stop], value[:, :, first:stop]
            outputs.append(self._call(own, *seen, None if stop <= rows.window else mask, scale, dropout))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)

    def _call(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None,
        scale: float,
        dropout: float,
    ) -> torch.Tensor:
        """Without a mask it is causal."""
        if self.sdpa:
            grouped = key.shape[1] != query.shape[1]
            return nn.functional.scaled_dot_product_attention(
                query, key, value, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=grouped
            ).transpose(1, 2)
        if mask is None:
            mask = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device).tril()
        return plain_attention(query, key, value, mask, scale, dropout)


def plain_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor, scale: float, dropout: float = 0.0
) -> torch.Tensor:
    """The textbook formula, which keeps all its scores. Shapes are as for :class:`CausalAttention`."""
    key, value = (_repeat_heads(each, query.shape[1]) for each in (key, value))
    scores = ((query * scale) @ key.transpose(2, 3)).masked_fill(~mask, -torch.inf)
    weights = nn.functional.dropout(scores.softmax(-1, dtype=torch.float32).to(value.dtype), dropout)
    return (weights @ value).transpose(1, 2)


def one_query_attention(
    scale: float, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor
) -> torch.Tensor:
    """For one new token in each row. The heads that share keys count as their queries, so those are read once."""
    rows, heads, _, width = query.shape
    folded = query.reshape(rows, key.shape[1], -1, width)
    output = nn.functional.scaled_dot_product_attention(folded, key, value, mask, scale=scale)
    return output.reshape(rows, 1, heads, -1)


def by_sample(attend: Callable[..., torch.Tensor], lengths: Sequence[int], *tensors: torch.Tensor) -> torch.Tensor:
    """Joins what ``attend(index, query, key, value)`` returns for each sample of a row."""
    if len(lengths) == 1:
        return attend(0, *tensors)
    # Cut with the tokens outermost, as they lie in memory, so that their gradients join without being rearranged.
    samples = zip(*(each.transpose(1, 2).split(list(lengths), dim=1) for each in tensors), strict=True)
    outputs = [attend(index, *(each.transpose(1, 2) for each in sample)) for index, sample in enumerate(samples)]
    return torch.cat(outputs, dim=1)


def varlen_candidates(backend: ChipBackend, device: Device) -> list[VarlenAttention]:
    """The kernels that may work on the device, the preferred first: the chip's own, torch's, and flash-attn's."""
    if own := backend.varlen_attention(device):
        return [own]
    if device.chip == "cpu":
        return []
    return [_torch_varlen, _flash_attn_varlen] if "flash_attention_2" in backend.attention(device) else [_torch_varlen]


def _torch_varlen(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, samples: VarlenSamples, scale: float, window: int
) -> torch.Tensor:
    from torch.nn.attention.varlen import varlen_attn

    bounds = samples.offsets, samples.offsets, samples.longest, samples.longest
    options = {"scale": scale, "window_size": (window - 1, 0)}
    if "enable_gqa" in (inspect.unwrap(varlen_attn).__kwdefaults__ or ()):  # Earlier releases need not be told.
        options["enable_gqa"] = key.shape[1] != query.shape[1]
    return varlen_attn(query, key, value, *bounds, **options)  # type: ignore[arg-type, return-value]


def _flash_attn_varlen(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, samples: VarlenSamples, scale: float, window: int
) -> torch.Tensor:
    from flash_attn import flash_attn_varlen_func

    bounds = samples.offsets, samples.offsets, samples.longest, samples.longest
    window_size = (window - 1, 0) if window else (-1, -1)
    return flash_attn_varlen_func(query, key, value, *bounds, softmax_scale=scale, causal=True, window_size=window_size)


def _repeat_heads(shared: torch.Tensor, heads: int) -> torch.Tensor:
    if shared.shape[1] == heads:
        return shared
    return shared.unsqueeze(2).expand(-1, -1, heads // shared.shape[1], -1, -1).flatten(1, 2)
