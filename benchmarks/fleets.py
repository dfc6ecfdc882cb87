"""Cost models for described fleets, as the planner's benchmarks and tests need them."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator
from functools import cache

from uniorch.core.cluster import ClusterFile
from uniorch.core.data_plane.transfers import island_of
from uniorch.core.family import model_families
from uniorch.core.host.plugin_loader import Plugins
from uniorch.core.job import Job, Lengths
from uniorch.core.plan import Replica, Stage
from uniorch.hhem.cost.catalogue import Catalogue
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.cost.model_shape import shape_from_config
from uniorch.hhem.cost.step import MIN_EXPOSED_TRAFFIC, gradient_traffic, rows_of
from uniorch.hhem.planning.cut import INTERLEAVES, Room, fit_replica, microbatch_sizes
from uniorch.hhem.planning.few_devices import every_arrangement
from uniorch.hhem.planning.layout import choose_precision
from uniorch.hhem.planning.tune import tune

PLUGINS = Plugins.installed()
CHIPS = PLUGINS.collect("uniorch_chip_catalogue")


def node(name: str, chip: str, devices: int, count: int = 1, gbps: float | None = None, **device: float) -> dict:
    return {"name": name, "count": count, "network_gbps": gbps, "devices": [{"chip": chip, "count": devices, **device}]}


def cost_model(
    config: dict, nodes: list[dict], chips: tuple = (), lengths: Lengths | None = None, **settings: object
) -> CostModel:
    job = Job.from_dict({"model": "org/model", **settings})
    if lengths:
        job = job.with_lengths(lengths)
    cluster = ClusterFile.model_validate({"nodes": nodes, "chips": chips})
    described = list(Catalogue([*CHIPS, *cluster.chips]).described(cluster.nodes, "cluster"))
    return CostModel(job, shape_from_config(job, config, model_families(PLUGINS)), described)


def llama(layers: int, hidden: int, vocabulary: int = 32000, **more: object) -> dict:
    sizes = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "num_attention_heads": hidden // 128}
    return {"model_type": "llama", "num_hidden_layers": layers, "vocab_size": vocabulary, **sizes, **more}


def random_small_case(seed: int, most_devices: int = 4, recovery: str = "checkpoint") -> CostModel:
    """Two to four devices of mixed chips on one to three nodes. In about half the cases memory limits the choice."""
    draw = random.Random(seed)
    count = draw.randint(2, most_devices)
    config = llama(draw.randint(2, 5), draw.choice([1024, 2048, 4096]), tie_word_embeddings=draw.random() < 0.5)
    chips = draw.sample(["a100-40gb", "v100-32gb", "h100", "l40s", "ascend-910b3", "dcu-k100-ai"], draw.randint(1, 3))
    memory = draw.choice([[80], [80], [8, 12, 16], [10, 24]])
    homes = [draw.randrange(3) for _ in range(count)]
    nodes = [
        {
            "name": f"n{home}",
            "network_gbps": draw.choice([10, 100, 400]),
            "devices": [
                {"chip": draw.choice(chips), "memory_gb": draw.choice(memory)} for _ in range(homes.count(home))
            ],
        }
        for home in sorted(set(homes))
    ]
    batch = draw.randint(2, 8 if count > 3 else 16)
    length = draw.choice([2048, 4096, 8192])
    return cost_model(config, nodes, global_batch_size=batch, sequence_length=length, recovery=recovery)


def brute_force_seconds(cost: CostModel, to_beat: float = math.inf) -> float:
    """Every arrangement of every subset of the devices, with every cut, micro-batch size, interleaving and split.

    A choice is skipped only if it does not fit even without optimizer state, or if its pass and the gradient traffic
    that cannot overlap already take longer than the best step so far.
    """

    @cache
    def choices(stages: tuple[Stage, ...], samples: int) -> list[tuple[float, Replica]]:
        room = Room([min(cost.devices[device].memory_bytes for device in stage.devices) for stage in stages], 0)
        interleaves = [v for v in INTERLEAVES if v == 1 or (len(stages) > 1 and min(s.layers for s in stages) >= v)]
        options = itertools.product(microbatch_sizes(cost, Replica(0, stages, 0)), interleaves)
        fitted = (fit_replica(cost, Replica(samples, stages, *option), room) for option in options)
        return [(cost.pass_seconds(replica, samples), replica) for replica in fitted if replica]

    for arrangement in every_arrangement(list(cost.devices), cuts=True):
        for cuts in itertools.product(*(list(_every_cut(cost, pipeline)) for pipeline in arrangement)):
            traffic = gradient_traffic(cost, rows_of(cost, [Replica(1, stages) for stages in cuts]))[0].values()
            exposed = max(MIN_EXPOSED_TRAFFIC * sum(each) for each in traffic)
            if max(map(sum, traffic)) >= to_beat:
                continue
            for split in _compositions(cost.job.global_batch_size, len(cuts)):
                pairs = zip(cuts, split, strict=True)
                hopeful = [[each for seconds, each in choices(*pair) if seconds + exposed < to_beat] for pair in pairs]
                for replicas in itertools.product(*hopeful):
                    to_beat = min(to_beat, tune(cost, rows_of(cost, replicas), split=False).seconds)
    return to_beat


def _every_cut(cost: CostModel, pipeline: tuple) -> Iterator[tuple[Stage, ...]]:
    members = [[cost.devices[device] for device in group] for group in pipeline]
    if all(len(each) in cost.shape.tensor_degrees and len(set(map(island_of, each))) == 1 for each in members):
        for layers in _compositions(cost.layers, len(pipeline)):
            parts = zip(layers, pipeline, members, strict=True)
            yield tuple(Stage(count, group, precision=choose_precision("auto", each)) for count, group, each in parts)


def _compositions(total: int, parts: int) -> Iterator[list[int]]:
    for cuts in itertools.combinations(range(1, total), parts - 1):
        yield [high - low for low, high in itertools.pairwise((0, *cuts, total))]
