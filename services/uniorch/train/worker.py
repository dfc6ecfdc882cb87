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
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from uniorch.core.chip import backend_of
from uniorch.core.errors import InputError
from uniorch.core.host.gc_freeze import gc_frozen_imports
from uniorch.core.host.plugin_loader import Plugins
from uniorch.core.job import Job
from uniorch.core.worker_protocol import REPORTED, Assignment, load_plan
from uniorch.train import files
from uniorch.train.agent_link import AgentLink
from uniorch.train.attempts.failures import describe

if TYPE_CHECKING:
    from uniorch.train.session import Session

log = logging.getLogger(__name__)


def serve(link: AgentLink) -> int:
    """Takes part in one attempt after another, until the job is over. Returns the exit status."""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # It prints a C++ stack whenever a store goes away.
    with gc_frozen_imports():
        from uniorch.tccl.torch import abort
        from uniorch.train.attempts.world import leave_world
        from uniorch.train.parallel.interruption import report_to
        from uniorch.train.session import Session

    report_to(link)
    link.on_superseded(lambda: abort("a newer attempt has begun"))
    plugins, session = Plugins.installed(), None
    while True:
        assignment = link.next_assignment()
        try:
            if assignment.job.inference:
                _infer(files.enter(assignment, link), link, plugins)
                leave_world()
                return 0
            if session is None:
                _import_libraries(assignment.job)
                session = Session(assignment.job, link, lambda: link.directive, plugins)
            if _attend(files.enter(assignment, link), session, link, plugins):
                leave_world()
                return 0
        except Exception as error:
            if not link.superseded:
                failure = describe(error, assignment.rank)
                link.send(replace(failure, message=files.with_original_paths(failure.message)))
                if not failure.secondary:
                    return REPORTED
            abort("this rank has given up the attempt")
        leave_world()
        if session:
            session.release()


def _attend(assignment: Assignment, session: Session, link: AgentLink, plugins: Plugins) -> bool:
    """One attempt, as a standby, a leaver or a rank of the plan. Returns whether this worker is done."""
    from uniorch.train.attempts.world import join_world
    from uniorch.train.checkpoint.average import average_copies

    assert assignment.device is not None
    backend_of(assignment.device, plugins).attach(assignment.device)  # First, or every library would bind device 0.
    if assignment.in_place or assignment.rank is None:
        session.warm_up(assignment)
    if assignment.rank is None:
        link.stand_by()
        return False
    join_world(assignment, link, plugins)
    if assignment.leaving:
        session.hand_over(assignment)
        link.stand_by()
        return False
    if assignment.average:
        average_copies(assignment, link)
    elif not session.train(assignment):
        return False
    files.home().flush()
    return True


def _infer(assignment: Assignment, link: AgentLink, plugins: Plugins) -> None:
    with gc_frozen_imports():
        from uniorch.train.attempts.world import join_world
        from uniorch.train.inference.attempt import infer

    assert assignment.device is not None
    backend_of(assignment.device, plugins).attach(assignment.device)
    join_world(assignment, link, plugins)
    infer(assignment, link, plugins)


def work(assignment: Assignment, link: AgentLink) -> None:
    """The only attempt of a worker that torchrun has started."""
    with gc_frozen_imports():
        import torch.distributed as dist

        from uniorch.train.attempts.world import COLLECTIVE_TIMEOUT
        from uniorch.train.session import run_session

    _import_libraries(assignment.job)
    signals: list[int] = []
    # torchrun passes on Ctrl-C and a batch system's warning. Both mean: save, then stop.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: signals.append(received))
    rank = int(os.environ["RANK"])
    if rank == 0 and assignment.job.recovery == "peers":
        log.warning("recovery: peers needs 'uniorch train' or a fleet; after a failure here, start again with --resume")
    device = assignment.plan.devices[rank]
    backend_of(device, Plugins.installed()).attach(device)  # First, or every rank's library would bind device 0.
    dist.init_process_group("tccl", timeout=COLLECTIVE_TIMEOUT)
    if assignment.job.inference:
        from uniorch.train.inference.attempt import infer

        infer(assignment, link, Plugins.installed(), lambda: bool(signals))
    else:
        run_session(assignment, link, lambda: replace(link.directive, stop=True) if signals else link.directive)
    dist.destroy_process_group()


def _import_libraries(job: Job) -> None:
    """What the optimizer, the workload and a new rank 0 would import later, and the collector then search."""
    with gc_frozen_imports():
        importlib.import_module("torch._dynamo")
        if job.model:
            importlib.import_module("transformers.modeling_utils")
            importlib.import_module("uniorch.train.attempts.model_supplies")
        if job.tensorboard:
            with suppress(ImportError):  # Only rank 0 needs it, and will say so.
                importlib.import_module("torch.utils.tensorboard")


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
    if job.lacks_data:
        raise job.error("data", "is missing; add it, and make the plan again")
    return Assignment(job, plan, str(options.output.resolve()), options.resume)


def main() -> int:
    link = AgentLink()
    logging.basicConfig(format="warning: %(message)s")
    warnings.filterwarnings("ignore", "TypedStorage is deprecated")  # Some releases of torch warn about their own code.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    link.join()
    try:
        if link.connected:
            return serve(link)
        work(read_assignment(), link)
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
