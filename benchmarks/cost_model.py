"""The cost model against other people's measured runs: python -m benchmarks.cost_model DATA [--plots FOLDER]

DATA holds published_runs.csv and sailor/, which docs/benchmarks.md describes.
"""

import argparse
import csv
import json
import math
import statistics
from pathlib import Path

from benchmarks import plots
from benchmarks.fleets import cost_model, node
from benchmarks.report import Target, print_targets
from uniorch.core.cluster import Device, Node, Profile
from uniorch.core.formats.layer_times import LayerTiming
from uniorch.core.job import Job
from uniorch.core.plan import Replica, Stage
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.cost.model_shape import ModelShape
from uniorch.hhem.cost.step import estimate_step, rows_of
from uniorch.hhem.planning.planner import plan_job
from uniorch.tccl.topology import LinkSpeed

# Megatron of those years kept attention's scores in memory, and ran the activation as one kernel.
MEGATRON_KERNELS = {"attn_implementation": "eager", "activation_function": "gelu_pytorch_tanh"}
SAILOR_MODELS = {
    "opt350": ("OPT-350", ModelShape(24, 1024, 16, 16, 64, 4096, 50304, gated_mlp=False, learned_positions=2048)),
    "gptneo": ("GPT-Neo-2.7", ModelShape(32, 2560, 20, 20, 128, 10240, 50304, gated_mlp=False, learned_positions=2048)),
}
# Only the optimizer's update is estimated from these: the makers' memory bandwidths, in GB/s.
SAILOR_MEMORY_RATES = {"GH-96": 4000, "RTX-3090": 936, "Titan-RTX": 672, "RTX-2080": 616}


def published_seconds(config, chip, gpus, gbps, batch, length, recompute, **layout):
    nodes = [node("n", chip, 8, gpus // 8, gbps)]
    layout["dp"] = gpus // layout["tp"] // layout["pp"]
    job = {"global_batch_size": batch, "sequence_length": length, "recompute": recompute, "layout": layout}
    return plan_job(cost_model(config, nodes, **job), compare=False).step_seconds


def published(path, kernels):
    for row in csv.DictReader(path.read_text().splitlines()):
        n = {key: int(value) for key, value in row.items() if value.isdigit()}
        sizes = {"n_layer": n["layers"], "n_embd": n["hidden"], "n_head": n["heads"], "n_inner": n["ffn"]}
        config = {"model_type": "gpt2", "vocab_size": n["vocab"], "n_positions": n["sequence"], **sizes, **kernels}
        layout = {"tp": n["tp"], "pp": n["pp"], "interleave": n["interleave"], "microbatch_size": n["microbatch"]}
        gbps = 1600
        if row["run"].startswith("bloom"):  # Its own architecture, and four Omni-Path links a node.
            config, gbps = {"model_type": "bloom", "vocab_size": n["vocab"], **sizes}, 400
        where = "a100-80gb", n["gpus"], gbps, n["global_batch"], n["sequence"], row["recompute"]
        yield row["run"], float(row["step_seconds"]), published_seconds(config, *where, **layout)


def glm_130b():
    """The network of that run is not known to us; this assumes 200 Gbit/s a node."""
    config = json.loads((Path(__file__).parents[1] / "examples/fleet/glm-130b/config.json").read_text())
    where = "a100-40gb", 768, 200, 4224, 2048, "full"
    return "GLM-130B", 88.5, published_seconds(config | MEGATRON_KERNELS, *where, tp=4, pp=8, microbatch_size=1)


def sailor_run(path, times, sizes, bandwidths):
    """The run as a plan. Sailor counts the embedding and the head as layers, and shards no optimizer state."""
    run = json.loads(path.read_text())
    (model, shape), size, [pipeline] = SAILOR_MODELS[path.name.split("-")[0]], run["mbs"], run["pipeline_list"]
    layers = [len(each) for each in pipeline["layers_per_stage"]]
    layers[0] -= 1
    layers[-1] -= 1
    nodes, stages, timings = [], [], {}

    def rate(a, b):
        """Between two nodes, over all their GPUs, at the size of a gradient bucket."""
        (square, linear, constant), _ = bandwidths[a[2]][a[0]][str(a[1])][b[2]][b[0]][str(b[1])]
        return (square * math.log2(200) ** 2 + linear * math.log2(200) + constant) * 1e9

    places = {f"s{s}r{r}": each[0][0] for s, row in enumerate(pipeline["tmp_per_stage"]) for r, each in enumerate(row)}
    for position, row in enumerate(pipeline["tmp_per_stage"]):
        stages.append([])
        for index, ([(gpu, count, _)], degree) in enumerate(row):
            name, profile = f"s{position}r{index}", Profile(1, SAILOR_MEMORY_RATES[gpu] * 1e9, "datasheet")
            devices = [
                Device(gpu.lower(), 1 << 40, f"{name}/{i}", library="nccl", profile=profile) for i in range(count)
            ]
            fastest = max((rate(places[name], other) for key, other in places.items() if key != name), default=0)
            nodes.append(Node(name, tuple(devices), fastest * 8 / 1e9))
            stages[-1].append(Stage(layers[position], tuple(device.id for device in devices[:degree])))
            first, *middle, last = (
                value for _, value in sorted(times[model][gpu][str(size)][str(degree)].items(), key=_number)
            )
            memory = [
                value["act_mem_bytes"] * size for _, value in sorted(sizes[model][str(degree)].items(), key=_number)
            ]
            timings[gpu, degree] = LayerTiming(
                chip=gpu,
                precision="fp32",
                sequence_length=2048,
                microbatch_size=size,
                tensor_degree=degree,
                embedding_seconds=first[:2],
                layer_seconds=[statistics.mean(each[direction] for each in middle) for direction in (0, 1)],
                head_seconds=last[:2],
                layer_activation_bytes=memory[1],
                head_activation_bytes=memory[-1],
            )
    links = [LinkSpeed(a, b, 0, rate(places[a], places[b])) for a in places for b in places if a < b]
    replicas = [Replica(run["gbs"] // len(stages[0]), own, size) for own in zip(*stages, strict=True)]
    job = Job.from_dict({"model": "org/model", "global_batch_size": run["gbs"], "sequence_length": 2048, "layout": {}})
    cost = CostModel(job, shape, nodes, links, timings=timings.values())
    rows = rows_of(cost, replicas)
    memory = max(cost.memory(each, position, 1).total_bytes for each in replicas for position in range(len(layers)))
    seconds = estimate_step(cost, rows, fractions=[1] * len(rows)).seconds
    return (path.stem, run["real"], seconds), (path.stem, run["max_mem"] / 1e9, memory / 1e9)


def _number(item):
    return int(item[0])


def show(title, unit, results):
    """Returns each run's error in percent."""
    print(f"\n| {title} | measured {unit} | predicted | error |\n|---|---|---|---|")
    for name, measured, predicted in results:
        print(f"| {name} | {measured:.3g} | {predicted:.3g} | {predicted / measured - 1:+.1%} |")
    return [100 * abs(predicted / measured - 1) for _, measured, predicted in results]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--plots", type=Path)
    options = parser.parse_args()
    runs, glm = list(published(options.data / "published_runs.csv", MEGATRON_KERNELS)), [glm_130b()]
    errors = show("From datasheets", "s", runs)
    show("From datasheets", "s", glm)
    default_errors = show("As a plain GPT-2 config", "s", list(published(options.data / "published_runs.csv", {})))

    folder = options.data / "sailor"
    tables = [
        json.loads((folder / f"{name}.json").read_text())
        for name in ("layer_times", "layer_sizes", "inter_node_bandwidths")
    ]
    seconds, memory = {}, {}
    for kind in ("gh200", "mixed"):
        found = [sailor_run(path, *tables) for path in sorted(folder.glob(f"runs/*-{kind}_*.json"))]
        seconds[kind], memory[kind] = zip(*found, strict=True)
    time_errors = {kind: show(f"Sailor, {kind}", "s", results) for kind, results in seconds.items()}
    memory_errors = {kind: show(f"Sailor, {kind}", "GB", results) for kind, results in memory.items()}
    print(f"\nAs a plain GPT-2 config: mean {statistics.mean(default_errors):.1f}%, worst {max(default_errors):.1f}%.")
    print_targets(
        [
            Target("published runs, mean time error", statistics.mean(errors), at_most=7, unit="%"),
            Target("published runs, worst time error", max(errors), at_most=15, unit="%"),
            *(
                Target(f"Sailor {k}, mean time error", statistics.mean(e), at_most=6, unit="%")
                for k, e in time_errors.items()
            ),
            *(
                Target(f"Sailor {k}, mean memory error", statistics.mean(e), at_most=8, unit="%")
                for k, e in memory_errors.items()
            ),
        ]
    )
    figure, axes = plots.panels(3)
    drawn = [
        ("From datasheets", "s a step", {"Megatron, BLOOM": runs, "GLM-130B": glm}),
        ("From layer profiles (Sailor's runs)", "s a step", seconds),
        ("Peak memory (Sailor's runs)", "GB", memory),
    ]
    for each, (title, unit, series) in zip(axes, drawn, strict=True):
        plots.predicted_against_measured(
            each, title, unit, {k: [row[1:] for row in rows] for k, rows in series.items()}
        )
    plots.save(figure, options.plots, "cost-model.png")


if __name__ == "__main__":
    main()
