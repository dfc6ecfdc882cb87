"""The limits on the sizes in a model's config.json, each far above any model that has been trained."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from uniorch.core.formats.outline import MAX_LAYERS
from uniorch.core.formats.schema import shown
from uniorch.core.job import Job

MAX_CONFIG_BYTES = 16 << 20
MAX_DEPTH = 32

# Each dimension, and the keys under which configs give it.
KEYS = {
    "layers": ("num_hidden_layers", "n_layer", "num_layers", "n_layers"),
    "hidden": ("hidden_size", "n_embd", "n_embed", "d_model"),
    "heads": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
    "kv_heads": ("num_key_value_heads", "multi_query_group_num", "num_kv_heads"),
    "ffn": ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "inner_hidden_size"),
    "vocabulary": ("vocab_size", "padded_vocab_size"),
    "positions": ("n_positions", "max_position_embeddings"),
    "experts": ("num_local_experts", "num_experts", "n_routed_experts"),
}
_LIMITS = {
    **dict.fromkeys(KEYS["layers"], MAX_LAYERS),
    **dict.fromkeys((*KEYS["heads"], *KEYS["kv_heads"], *KEYS["experts"], "num_experts_per_tok", "head_dim"), 1 << 16),
    **dict.fromkeys(KEYS["hidden"], 1 << 20),
    **dict.fromkeys((*KEYS["ffn"], "moe_intermediate_size", *KEYS["vocabulary"]), 1 << 24),
    **dict.fromkeys(KEYS["positions"], 1 << 30),
}


def check_config(job: Job, config: Mapping[str, Any]) -> None:
    """Before anything is built for each layer, head or expert."""
    if is_deeper_than(config, MAX_DEPTH):
        raise job.error("model", f"its config.json is nested beyond the limit of {MAX_DEPTH} levels; mend it")
    for level in (config, config.get("text_config")):
        for key, value in level.items() if isinstance(level, Mapping) else ():
            if key in _LIMITS and isinstance(value, int | float) and value > _LIMITS[key]:
                problem = f"{key} is {shown(value)}, which exceeds the limit of {_LIMITS[key]:,}"
                raise job.error("model", f"in its config.json, {problem}; correct it")


def is_deeper_than(document: Any, levels: int) -> bool:
    values = [document]
    for _ in range(levels + 1):
        nested = {id(each): each for each in values if isinstance(each, dict | list | tuple)}.values()
        values = [value for each in nested for value in (each.values() if isinstance(each, dict) else each)]
    return bool(nested)
