"""Other people's measured runs, as the config, cluster and job that a user would write for each."""

from __future__ import annotations

import csv
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.fleets import cost_model, node
from uniorch.core.errors import InputError
from uniorch.core.plan import Plan
from uniorch.hhem.planning.planner import plan_job

# Megatron of those years kept attention's scores in memory, and ran the activation as one kernel.
MEGATRON_KERNELS = {"attn_implementation": "eager", "activation_function": "gelu_pytorch_tanh"}
# More than any run needs, to time one that only fitted with sequence parallelism.
AMPLE_MEMORY_GB = 10_000


@dataclass(frozen=True)
class Run:
    """On nodes of eight devices. ``gbps`` is None where the source does not give the network."""

    name: str
    seconds: float
    config: dict
    chip: str
    devices: int
    gbps: float | None
    job: dict

    def planned(self, chips: tuple = (), **device: float) -> Plan:
        nodes = [node("n", self.chip, 8, self.devices // 8, self.gbps, **device)]
        # No published run kept its state twice.
        return plan_job(cost_model(self.config, nodes, chips, recovery="checkpoint", **self.job), compare=False)

    def timed(self, chips: tuple = ()) -> Plan:
        return self.planned(chips, memory_gb=AMPLE_MEMORY_GB)

    def fits(self) -> bool:
        with suppress(InputError):
            return bool(self.planned())
        return False


def published(path: Path, kernels: dict = MEGATRON_KERNELS) -> Iterator[Run]:
    for row, n in _rows(path):
        sizes = {"n_layer": n["layers"], "n_embd": n["hidden"], "n_head": n["heads"], "n_inner": n["ffn"]}
        config = {"model_type": "gpt2", "vocab_size": n["vocab"], "n_positions": n["sequence"], **sizes, **kernels}
        gbps = 1600
        if row["run"].startswith("bloom"):  # Its own architecture, and four Omni-Path links a node.
            config, gbps = {"model_type": "bloom", "vocab_size": n["vocab"], **sizes}, 400
        yield Run(row["run"], float(row["step_seconds"]), config, "a100-80gb", n["gpus"], gbps, _job(row, n))


def glm_130b() -> Run:
    """The network of that run is not known to us; this assumes 200 Gbit/s a node."""
    config = json.loads((Path(__file__).parents[1] / "examples/fleet/glm-130b/config.json").read_text())
    numbers = {"global_batch": 4224, "sequence": 2048, "gpus": 768, "tp": 4, "pp": 8, "interleave": 1, "microbatch": 1}
    return Run("GLM-130B", 88.5, config | MEGATRON_KERNELS, "a100-40gb", 768, 200, _job({"recompute": "full"}, numbers))


def more(path: Path) -> Iterator[Run]:
    """MPT ran with fused attention, which transformers' own lacks, so it is written as GPT-2 with a plain GELU.

    A run that shards nothing is written with ``sharding: optimizer``, which sends about as much.
    """
    for row, n in _rows(path):
        config = {"vocab_size": n["vocab"], "tie_word_embeddings": row["tied"] == "true"}
        if row["model_type"] == "mpt":
            sizes = {"n_layer": n["layers"], "n_embd": n["hidden"], "n_head": n["heads"], "n_inner": n["ffn"]}
            config |= {"model_type": "gpt2", "activation_function": "gelu", "n_positions": n["sequence"], **sizes}
        else:
            config |= {
                "model_type": row["model_type"],
                "num_hidden_layers": n["layers"],
                "hidden_size": n["hidden"],
                "intermediate_size": n["ffn"],
                "num_attention_heads": n["heads"],
                "num_key_value_heads": n["kv_heads"],
            }
        chip = "ascend-910b2" if row["chip"] == "ascend-910b" else row["chip"]
        job = _job(row, n) | {"sharding": "full" if row["sharding"] == "fsdp" else "optimizer"}
        yield Run(row["id"], float(row["step_seconds"]), config, chip, n["gpus"], n.get("network_gbps"), job)


def _rows(path: Path) -> Iterator[tuple[dict, dict]]:
    """Each as text, and its whole numbers."""
    for row in csv.DictReader(path.read_text().splitlines()):
        yield row, {key: int(value) for key, value in row.items() if value.isdigit()}


def _job(row: dict, n: dict) -> dict:
    grid = {"dp": n["gpus"] // n["tp"] // n["pp"], "pp": n["pp"], "tp": n["tp"]}
    return {
        "global_batch_size": n["global_batch"],
        "sequence_length": n["sequence"],
        "recompute": row["recompute"],
        "layout": {**grid, "interleave": n["interleave"], "microbatch_size": n["microbatch"]},
    }
