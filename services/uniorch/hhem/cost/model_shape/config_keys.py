"""A model's outline from the usual keys of its config.json: right for a family with a plugin, else an estimate."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from uniorch.core.family import ModelFamily
from uniorch.core.formats.config_limits import KEYS
from uniorch.core.formats.outline import Attention, Outline, Part, Projection, Splits, kinds_and_layers
from uniorch.core.job import Job

_NEEDED = ("layers", "hidden", "heads", "vocabulary")
_MAX_SIZE = 1 << 31
# For an estimate of a config that leaves them to its class.
_USUAL_HEAD_SIZE, _USUAL_VOCABULARY = 128, 1 << 17

Projections = dict[str, Projection]


class ConfigKeys:
    """A config's values over its family's defaults. A size that is amiss is an error only for a known family."""

    def __init__(self, job: Job, config: Mapping[str, Any], family: ModelFamily | None) -> None:
        text = config.get("text_config")
        self._job, self._family = job, family
        self._values = {**(family.config_defaults if family else {}), **config, **(text if type(text) is dict else {})}
        activations = map(self._values.get, ("hidden_act", "hidden_activation", "activation_function"))
        self._activation = f"{next(filter(None, activations), '')!s:.100}"
        looks_gated = "glu" in self._activation or self._activation in ("silu", "gelu_pytorch_tanh")
        looks_gated |= not self._activation and "intermediate_size" in self._values
        self._gated = family.gated_mlp if family else looks_gated
        if family is None and (hidden := self._size("hidden")):
            guesses = {"heads": max(1, hidden // _USUAL_HEAD_SIZE), "vocabulary": _USUAL_VOCABULARY}
            self._values |= {KEYS[name][0]: size for name, size in guesses.items() if not self._key(name)}

    def suffice(self) -> bool:
        """Whether they tell all that the model would. A plugin vouches for that by giving its class's defaults."""
        if not (self._family and self._family.config_defaults) or "text_config" in self._values:
            return False
        if self._key("experts") or self._key("kv_lora_rank") or not all(map(self._key, _NEEDED)):
            return False
        names = self._projections(0)
        return all(any(_is_target(name, [target]) for name in names) for target in self._targets)

    def outline(self, *, believe_layout: bool = False) -> Outline | None:
        """None if the config does not describe a transformer in words that we know.

        With ``believe_layout`` any model is taken to split as usual, which its workers check before the first step.
        """
        layers, hidden, heads, vocabulary = map(self._size, _NEEDED)
        if not (layers and hidden and heads and vocabulary):
            return None
        family, values = self._family, self._values
        if family and heads % (kv_heads := self._size("kv_heads", heads)):
            problem = f"in its config.json, {kv_heads} key/value heads do not divide {heads} heads; mend it"
            raise self._job.error("model", problem)
        positions = self._size("positions") if family and family.learned_positions else 0
        entry_norms = sum("norm" in name for name in family.entry) if family else 0
        eager = "eager" in (values.get("attn_implementation"), values.get("_attn_implementation"))
        return Outline(
            hidden,
            vocabulary,
            vocabulary * hidden,
            bool(values.get("tie_word_embeddings", family is None)),
            *kinds_and_layers([self._layer(index) for index in range(layers)]),
            entry=Part((), positions * hidden + entry_norms * self._norm_parameters),
            exit=Part((), self._norm_parameters),
            learned_positions=positions,
            gated_mlp=self._gated,
            activation=self._activation,
            fused_attention=(family.fused_attention if family else True) and not eager,
            splits=self._splits() if family or believe_layout else Splits(),
        )

    def _splits(self) -> Splits:
        attention, ffn = self._attention(0), self._size("ffn", 4 * self._size("hidden"))
        return Splits(
            by_layer=True,
            cuts=tuple(range(1, self._size("layers"))),
            tensor_divides=math.gcd(attention.heads, attention.kv_heads, ffn),
            why_no_degree=f"it would cut a head or the MLP unevenly ({attention.heads} heads, "
            f"{attention.kv_heads} key/value heads, MLP width {ffn})",
        )

    def _layer(self, index: int) -> Part:
        named = self._projections(index)
        projections = tuple(
            replace(each, adapter_width=each.inputs + each.outputs) if _is_target(name, self._targets) else each
            for name, each in named.items()
        )
        biases = sum(each.experts * each.outputs for name, each in named.items() if self._has_bias(name))
        mlp_width = sum(
            each.active * each.inputs for name, each in named.items() if "mlp" in name and each.split == "row"
        )
        return Part(projections, 2 * self._norm_parameters + biases, self._attention(index), mlp_width)

    def _projections(self, index: int) -> Projections:
        """By the names that they have in a Llama, or in the family's own tensor rules."""
        hidden = self._size("hidden")
        ffn, experts = self._size("ffn", 4 * hidden), self._size("experts", 1)
        found = self._attention_projections(hidden, self._attention(index))
        if experts == 1 or not self._is_sparse(index):
            found |= self._mlp("mlp", hidden, ffn)
        else:
            width, active = self._size("moe_intermediate_size", ffn), min(experts, self._size("num_experts_per_tok", 1))
            routed = self._mlp("mlp.experts", hidden, width).items()
            found["mlp.gate"] = Projection(hidden, experts, quantizable=False)
            found |= {name: replace(each, experts=experts, active=active) for name, each in routed}
            if shared := self._count("shared_expert_intermediate_size") or self._count("n_shared_experts") * width:
                found |= self._mlp("mlp.shared_experts", hidden, shared)
        rules = (self._family and self._family.tensor_rules) or {}
        if list(rules.values()) == [each.split for each in found.values()]:
            return dict(zip(rules, found.values(), strict=True))
        return found

    def _attention_projections(self, hidden: int, attention: Attention) -> Projections:
        queries, keys = attention.heads * attention.head_size, attention.kv_heads * attention.head_size
        found = {"q_proj": (hidden, queries), "k_proj": (hidden, keys), "v_proj": (hidden, keys)}
        whole = {}
        if rank := self._count("kv_lora_rank"):
            rotary, query_rank = self._count("qk_rope_head_dim"), self._count("q_lora_rank")
            expanded = attention.heads * (attention.head_size - rotary + attention.value_head_size)
            found = {
                "q_b_proj" if query_rank else "q_proj": (query_rank or hidden, queries),
                "kv_b_proj": (rank, expanded),
            }
            whole["kv_a_proj_with_mqa"] = Projection(hidden, rank + rotary)
            if query_rank:
                whole["q_a_proj"] = Projection(hidden, query_rank)
        elif not self._gated:
            found = {"qkv_proj": (hidden, queries + 2 * keys)}
        named = whole | {name: Projection(*sizes, split="column") for name, sizes in found.items()}
        named["o_proj"] = Projection(attention.heads * attention.value_head_size, hidden, split="row")
        return {f"self_attn.{name}": each for name, each in named.items()}

    def _mlp(self, path: str, hidden: int, width: int) -> Projections:
        inputs = {"gate_proj": width, "up_proj": width} if self._gated else {"up_proj": width}
        if self._family and f"{path}.gate_up_proj" in self._family.fused:
            inputs = {"gate_up_proj": 2 * width}
        found = {f"{path}.{name}": Projection(hidden, outputs, split="column") for name, outputs in inputs.items()}
        return {**found, f"{path}.down_proj": Projection(width, hidden, split="row")}

    def _attention(self, index: int) -> Attention:
        heads = self._size("heads")
        if self._count("kv_lora_rank") and (size := self._count("qk_nope_head_dim") + self._count("qk_rope_head_dim")):
            return Attention(heads, heads, size, self._count("v_head_dim") or size)
        size = self._size("head_dim", max(1, self._size("hidden") // heads))
        window = self._count("sliding_window") if self._is_windowed(index) else 0
        return Attention(heads, self._size("kv_heads", heads), size, size, window)

    def _is_windowed(self, index: int) -> bool:
        if isinstance(kinds := self._values.get("layer_types"), list) and kinds:
            return kinds[index % len(kinds)] == "sliding_attention"
        # Despite its name, that key counts the layers before the first with a window.
        return bool(self._values.get("use_sliding_window")) and index >= self._count("max_window_layers")

    def _is_sparse(self, index: int) -> bool:
        dense = self._values.get("mlp_only_layers")
        if index < self._count("first_k_dense_replace") or (isinstance(dense, list) and index in dense):
            return False
        return (index + 1) % (self._count("decoder_sparse_step") or 1) == 0

    def _has_bias(self, name: str) -> bool:
        """A model with a plain MLP is taken to be of GPT-2's sort, with a bias in each projection and norm."""
        return bool(self._values.get("mlp_bias" if "mlp" in name else "attention_bias", not self._gated))

    @property
    def _norm_parameters(self) -> int:
        return self._size("hidden") * (1 if self._gated else 2)

    @cached_property
    def _targets(self) -> frozenset[str]:
        return frozenset(self._job.lora.targets if self._job.lora else ())

    def _key(self, dimension: str) -> str | None:
        return next((key for key in KEYS.get(dimension, (dimension,)) if self._values.get(key) is not None), None)

    def _size(self, dimension: str, default: int = 0) -> int:
        key = self._key(dimension)
        if key and (size := self._count(key)):
            return size
        if self._family and (key or not default):
            problem = (
                f"should be a whole number above 0, found {self._values[key]!r:.40}" if key else "is missing; add it"
            )
            raise self._job.error("model", f"in its config.json, {key or KEYS[dimension][0]} {problem}")
        return default

    def _count(self, key: str) -> int:
        value = self._values.get(key)
        return value if type(value) is int and 0 < value < _MAX_SIZE else 0


def _is_target(name: str, targets: Collection[str]) -> bool:
    """As PEFT matches them. Without any, all projections are."""
    parts = name.split(".")
    return not targets or any(".".join(parts[start:]) in targets for start in range(len(parts)))
