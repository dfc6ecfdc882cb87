"""A rank that regroups gives up whatever it waits for, and starts again in the same process."""

import gc
import threading
from datetime import timedelta

import psutil
import pytest
import torch.distributed as dist

import uniorch.tccl.torch as tccl
from tests.tccl.job import Job, attempt, on_hosts, summed

ROUNDS = 3


def abort_soon():
    threading.Timer(0.2, tccl.abort, ["a newer attempt has begun"]).start()


def regroup(rank, topology):
    """In each round rank 0 waits in vain for rank 1: first in a call, and then in a start."""
    store, failures, descriptors = dist.distributed_c10d._get_default_store(), [], []

    def start(name):
        tccl.configure(topology=topology)
        if name.startswith("alone"):
            abort_soon()
        own = dist.PrefixStore(name, store.underlying_store.clone())
        dist.init_process_group("tccl", store=own, rank=rank, world_size=2, timeout=timedelta(seconds=60))

    for index in range(ROUNDS):
        assert summed()
        if rank == 0:
            abort_soon()
            failures += [attempt(dist.barrier), attempt(dist.barrier)]
            dist.destroy_process_group()
            failures.append(attempt(start, f"alone {index}"))
            store.set(f"gave up {index}", "")
        else:
            store.wait([f"gave up {index}"])
            tccl.abort("it is over")
            dist.destroy_process_group()
        start(f"together {index}")
        dist.barrier()
        gc.collect()
        descriptors.append(psutil.Process().num_fds())
    return failures, descriptors, summed()


@pytest.mark.parametrize(("topology", "library"), [(on_hosts("aa"), "gloo"), (on_hosts("ab"), "none")])
def test_an_abort_ends_calls_and_starts_and_the_next_start_works(topology, library):
    results = Job(2, {"library": library}, topology).run(regroup, topology)
    assert [failure.message for failure in results[0][0]] == ["a newer attempt has begun"] * 3 * ROUNDS
    for _, descriptors, right in results:
        assert right and descriptors[-1] <= descriptors[0] + 2
