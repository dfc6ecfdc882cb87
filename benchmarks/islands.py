"""Training on islands: the traffic beside the plan's, and a step beside plain Gloo's. python -m benchmarks.islands"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch.distributed as dist

import uniorch.tccl.torch as tccl
from benchmarks.report import Target, print_targets
from benchmarks.rigs.sessions import PRELOADED, PROCESSES, cores, cost_on, in_processes, look_between_steps
from benchmarks.runs import WARM_UP_STEPS, Bench
from uniorch.builtin.cpu import CpuBackend
from uniorch.core.data_plane.transfers import island_of
from uniorch.core.job import Job
from uniorch.core.worker_protocol import Assignment
from uniorch.hhem.cost.traffic import RankTraffic, step_traffic
from uniorch.hhem.planning.planner import plan_job

TWO_ISLANDS = ("gloo", "gloo", "", "")
LAYOUTS = {
    "data parallel": {"dp": 4},
    "tensor parallel in each island": {"dp": 2, "tp": 2},
    "a stage in each island": {"pp": 2, "tp": 2, "microbatch_size": 2},
}
COLLECTIVES = (
    "allreduce",
    "broadcast",
    "gather",
    "allgather",
    "all_gather_single",
    "reduce_scatter",
    "reduce_scatter_single",
)


def join(backend, assignment, rank, port):
    devices = assignment.plan.devices
    os.environ.update(UNIORCH_TCCL_LIBRARY=devices[rank].library or "none", GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group(backend, store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=len(devices))


def on_ranks(function, settings, libraries, *arguments):
    """Returns the cost model, the plan, and each rank's result."""
    cost = cost_on(Job.from_dict({**settings, "recovery": "checkpoint"}), cores(libraries))
    plan, store = plan_job(cost, compare=False), dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    with tempfile.TemporaryDirectory() as output:
        assignment = Assignment(cost.job, plan, output)
        calls = [(*arguments, assignment, rank, store.port) for rank in range(len(plan.devices))]
        return cost, plan, in_processes(function, calls)


def count_traffic(assignment, rank, port):
    """In a rank: of its second step."""
    join("tccl", assignment, rank, port)
    group, devices, calls = type(dist.group.WORLD), assignment.plan.devices, Counter()
    for name in COLLECTIVES:

        def counted(*arguments, name=name, plain=getattr(group, name), **options):  # noqa: B008
            calls[name] += 1
            return plain(*arguments, **options)

        setattr(group, name, counted)

    def look():
        sent = tccl.status().bytes_sent_to.items()
        return sum(size for peer, size in sent if island_of(devices[peer]) != island_of(devices[rank])), calls.total()

    _, before, after = look_between_steps(assignment, look)
    return RankTraffic(after[0] - before[0], after[1] - before[1])


def traffic_beside_plan(settings):
    """For each rank of two islands of two: what the planner expects of a step, and what the rank did."""
    cost, plan, seen = on_ranks(count_traffic, {**settings, "steps": 3}, TWO_ISLANDS)
    return list(zip(step_traffic(cost, plan), seen, strict=True))


def time_steps(backend, assignment, rank, port):
    join(backend, assignment, rank, port)
    starts = look_between_steps(assignment, time.perf_counter)[WARM_UP_STEPS:]
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(starts))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    os.environ.update(CpuBackend().worker_environment([]))
    PROCESSES.set_forkserver_preload(PRELOADED)
    byte_errors, call_errors, ratios = [], [], []
    with tempfile.TemporaryDirectory() as folder:
        job = Bench(Path(folder), WARM_UP_STEPS + options.steps + 1).job
        print("\n| Layout | Rank | MB across, planned | Sent | Calls, planned | Made |\n|---|---|---|---|---|---|")
        for name, layout in LAYOUTS.items():
            for rank, (planned, seen) in enumerate(
                traffic_beside_plan({**job, "global_batch_size": 8, "layout": layout})
            ):
                sizes = f"{planned.bytes_across_islands / 1e6:.2f} | {seen.bytes_across_islands / 1e6:.2f}"
                print(f"| {name} | {rank} | {sizes} | {planned.collective_calls} | {seen.collective_calls} |")
                if planned.bytes_across_islands:
                    byte_errors.append(100 * abs(seen.bytes_across_islands / planned.bytes_across_islands - 1))
                call_errors.append(100 * abs(seen.collective_calls / planned.collective_calls - 1))

        # One sample for each rank, so that the traffic is a large part of the step.
        short = {**job, "global_batch_size": 2, "layout": {"dp": 2}}
        print("\n| Round | Step through TCCL, ms | On plain Gloo, ms |\n|---|---|---|")
        for number in range(options.rounds):
            ours, plain = (max(on_ranks(time_steps, short, ["gloo"] * 2, each)[2]) for each in ("tccl", "gloo"))
            print(f"| {number + 1} | {1000 * ours:.1f} | {1000 * plain:.1f} |", flush=True)
            ratios.append(ours / plain)
    print_targets(
        [
            Target("bytes across islands, worst rank against the plan", max(byte_errors), at_most=10, unit="%"),
            Target("collective calls, worst rank against the plan", max(call_errors), at_most=10, unit="%"),
            Target.of_rounds("a step in one Gloo island, against plain Gloo (goal: 1.02x)", ratios, at_most=1.1),
        ]
    )


if __name__ == "__main__":
    main()
