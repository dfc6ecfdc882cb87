"""Runs the real worker in real processes, without the services. They fork from one that has loaded torch, for speed."""

import multiprocessing
import os
import socket
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from tests.support.jobs import read_metrics
from uniorch.core.cluster import Device, Node, Profile
from uniorch.core.data.outlines import subject_of
from uniorch.core.errors import InputError, UniOrchError
from uniorch.core.family import model_families
from uniorch.core.formats.hub import read_config
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.host.plugin_loader import Plugins
from uniorch.core.job import Job
from uniorch.core.worker_protocol import Assignment
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.cost.model_shape import shape_of
from uniorch.hhem.planning.planner import plan_job
from uniorch.train import worker
from uniorch.train.agent_link import AgentLink
from uniorch.train.checkpoint.export import export
from uniorch.train.outline.taking import take_outline

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    [
        __name__,
        "peft",
        "transformers.models.llama.modeling_llama",
        "uniorch.train.parallel.pipeline_parallel",
        "uniorch.train.session",
        "tests.support.preloaded",
    ]
)


_findings = {}


def shape_in_process(job):
    """As the head would have it, but without starting another Python."""
    families = model_families(Plugins.installed())

    def ask(job, config):
        if (subject := subject_of(job, config)) not in _findings:
            _findings[subject] = take_outline(job, config, families)
        return _findings[subject]

    return shape_of(job, read_config(job), families, ask)


def plan_for(settings, devices=8):
    job = settings if isinstance(settings, Job) else Job.from_dict(settings)
    shape = shape_in_process(job) if job.model else None
    profiles = [Profile(1e11 / by, 1e10 / by, "measured", 8e-6 * by) for by in ([1, 2, 3] * devices)[:devices]]
    cpus = [Device("cpu", 1 << 35, f"local/{index}", "cpu", profile=each) for index, each in enumerate(profiles)]
    return job, plan_job(CostModel(job, shape, [Node("local", tuple(cpus))]), compare=False)


def _rank(assignment, environment, results, prepare):
    os.environ.update(environment)
    rank = int(environment["RANK"])
    try:
        inspect = prepare(rank) if prepare else None
        worker.work(assignment, AgentLink())
        results.put((rank, None, inspect() if inspect else None))
    except Exception as error:
        results.put((rank, worker.describe(error, rank), None))
    os._exit(0)


def run_ranks(settings, output, *, resume=False, devices=8, prepare=None):
    """``prepare(rank)`` runs first in each worker, and may return a function whose result is collected at the end."""
    job, plan = plan_for(settings, devices)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    size, results = len(plan.devices), PROCESSES.SimpleQueue()
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(size)}
    assignment = Assignment(job, plan, str(output), resume)
    ranks = [
        PROCESSES.Process(target=_rank, args=(assignment, {**meeting, "RANK": str(rank)}, results, prepare))
        for rank in range(size)
    ]
    try:
        for process in ranks:
            process.start()
        outcomes = sorted((results.get() for _ in ranks), key=lambda outcome: outcome[0])
    finally:
        for process in ranks:
            process.kill()
            process.join()
    if failures := [failure for _, failure, _ in outcomes if failure]:
        cause = min(failures, key=lambda failure: failure.secondary)
        raise (InputError if cause.bad_input else UniOrchError)(cause.message)
    return [found for _, _, found in outcomes]


def train(settings, output, **options):
    run_ranks(settings, output, **options)
    return read_metrics(output)


def export_run(output, *, adapter=False):
    folder, target = OutputFolder(Path(output)), Path(f"{output}-{'adapter' if adapter else 'export'}")
    export(folder, folder.checkpoint_steps()[-1], target, torch.float32, adapter=adapter)
    return target


def exported_model(output):
    model, loading = AutoModelForCausalLM.from_pretrained(export_run(output), output_loading_info=True)
    assert not any(loading.values()), loading
    return model
