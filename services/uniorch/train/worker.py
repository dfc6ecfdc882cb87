"""The worker's entry point, for an agent or for a user's own torchrun:

torchrun --nproc-per-node N -m uniorch.train.worker --plan plan.json --output DIR [--resume]
"""

from __future__ import annotations

import argparse
import importlib
import logging
import os
import signal
import sys
import traceback
import warnings
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from pydantic import TypeAdapter

from uniorch.core.chip import backend_of
from uniorch.core.errors import InputError, UnavailableError, UniOrchError
from uniorch.core.host.gc_freeze import gc_frozen_imports
from uniorch.core.host.plugin_loader import Plugins
from uniorch.core.worker_protocol import REPORTED, Assignment, Failure, load_plan
from uniorch.tccl.errors import TcclError
from uniorch.tccl.topology import Topology
from uniorch.train.agent_link import AgentLink

# How long a rank waits for a peer that is alive. Loading a large model or writing its checkpoint takes minutes.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)
_DEVICE_FAULTS = ("CUDA error", "HIP error", "NCCL error", "HCCL error", "NPU error", "ECC error")


def read_assignment() -> Assignment:
    parser = argparse.ArgumentParser(prog="torchrun ... -m uniorch.train.worker", description="Runs a saved plan.")
    parser.add_argument("--plan", type=Path, help="the output of 'uniorch plan --json'")
    parser.add_argument("--output", type=Path, help="a folder that all nodes share")
    parser.add_argument("--resume", action="store_true", help="continue from the newest checkpoint")
    options = parser.parse_args()
    if not (options.plan and options.output):
        parser.error("--plan and --output are needed")
    job, plan = load_plan(options.plan)
    if (started := os.environ.get("WORLD_SIZE", "no")) != str(len(plan.devices)):
        raise InputError(
            f"{options.plan}: the plan has {len(plan.devices)} devices, but torchrun started {started} workers; "
            "start one for each"
        )
    if job.data is None and job.factory is None:
        raise job.error("data", "is missing; add it, and make the plan again")
    return Assignment(job, plan, str(options.output.resolve()), options.resume)


def work(assignment: Assignment, link: AgentLink) -> None:
    with gc_frozen_imports():
        import torch.distributed as dist

        import uniorch.tccl.torch
        from uniorch.train.checkpoint.average import average_copies
        from uniorch.train.session import run_session

        # The optimizer and the workload would import these later.
        importlib.import_module("torch._dynamo")
        if assignment.job.model:
            importlib.import_module("transformers.modeling_utils")

    signals: list[int] = []
    if not link.connected:  # torchrun passes on Ctrl-C and a batch system's warning. Both mean: save, then stop.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda received, _: signals.append(received))
    if assignment.topology:
        topology = TypeAdapter(Topology).validate_python(assignment.topology)
        uniorch.tccl.torch.configure(topology=topology, secret=assignment.secret)
    device = assignment.plan.devices[int(os.environ["RANK"])]
    backend_of(device, Plugins.installed()).attach(device)  # First, or every rank's library would bind device 0.
    if link.connected:
        store, size = link.store(COLLECTIVE_TIMEOUT), len(assignment.members)
        dist.init_process_group("tccl", None, COLLECTIVE_TIMEOUT, size, int(os.environ["RANK"]), store)
    else:
        dist.init_process_group("tccl", timeout=COLLECTIVE_TIMEOUT)
    if assignment.average:
        average_copies(assignment, link)
    else:
        run_session(assignment, link, lambda: replace(link.directive, stop=True) if signals else link.directive)
    dist.destroy_process_group()


def describe(error: Exception, rank: int) -> Failure:
    """Only a fault in the code, ours or a factory's, gets a traceback."""
    cause: BaseException = error
    while not isinstance(cause, UniOrchError) and cause.__cause__:  # Torch's pipeline wraps what a stage raises.
        cause = cause.__cause__
    if isinstance(cause, TcclError):
        return Failure(f"rank {rank}: {cause}", secondary=True, transient=True)
    if isinstance(cause, UniOrchError):
        return Failure(
            str(cause), bad_input=isinstance(cause, InputError), transient=isinstance(cause, UnavailableError)
        )
    if isinstance(cause, MemoryError) or "out of memory" in str(cause) or "can't allocate memory" in str(cause):
        return Failure(f"rank {rank} ran out of memory; lower microbatch_size, or set recompute to full")
    if isinstance(cause, OSError) and cause.strerror:
        return Failure(f"rank {rank}: {cause.filename or 'input or output'}: {cause.strerror}")
    traceback.print_exception(error)
    hardware = any(sign in str(cause) for sign in _DEVICE_FAULTS)
    return Failure(f"rank {rank}: {type(cause).__name__}: {cause!s:.1000}", transient=hardware)


def main() -> int:
    link = AgentLink()
    logging.basicConfig(format="warning: %(message)s")
    warnings.filterwarnings("ignore", "TypedStorage is deprecated")  # Some releases of torch warn about their own code.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    link.join()
    try:
        work(link.next_assignment() if link.connected else read_assignment(), link)
    except Exception as error:
        failure = describe(error, int(os.environ.get("RANK", "0")))
        if link.connected:
            link.send(failure)
            return REPORTED
        print(f"error: {failure.message}", file=sys.stderr)
        return 2 if failure.bad_input else 1
    return 0


if __name__ == "__main__":
    status = main()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # Threads that a factory left running must not keep the device.
