"""A head with a long history, many agents and a job that prints without end: python -m benchmarks.long_life"""

import argparse
import asyncio
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from contextlib import ExitStack, aclosing, contextmanager, suppress
from multiprocessing import get_context
from pathlib import Path

from benchmarks.report import Target, print_targets
from benchmarks.rigs.history import fill_history
from benchmarks.rigs.services import service
from benchmarks.runs import UNIORCH
from benchmarks.scheduler import JOB, wait_for
from uniorch.core.cluster import Device, Node, Profile
from uniorch.core.errors import UniOrchError
from uniorch.hal.registration import REGISTER_SECONDS
from uniorch.rpc.channels import AgentAccess, Peers
from uniorch.rpc.convert import to_message
from uniorch.rpc.state import StateFolder
from uniorch.rpc.tokens import Tokens
from uniorch.sdk import Client, Job, LogLine
from uniorch.v1 import hhem_pb2

SHORT, LONG, FEW, MANY = 5_000, 50_000, 20, 200
WAITING_JOBS = 50
VIEWS = ("jobs", "nodes", "links", "health", f"job?id={0:012x}", f"log?id={0:012x}")
PRINTER = "import sys\nfor n in range({lines}): sys.stdout.write(f'{{n:0999}}\\n')\nprint('the end')"


def simulate_agents(path, count):
    """Each reports a node of eight GPUs as often as a real agent does. The nodes are drained, so nothing runs there."""

    async def report(peers, name, delay_seconds):
        profile, access = Profile(1e14, 1e12, "measured"), AgentAccess("127.0.0.1:1", name)
        devices = tuple(Device("a100-80gb", 80 << 30, f"{name}/{n}", "nvidia", profile=profile) for n in range(8))
        fields = {"node": Node(name, devices, data_address="127.0.0.1"), "access": access, "head_host": "127.0.0.1"}
        await asyncio.sleep(delay_seconds)
        while True:
            with suppress(UniOrchError):
                await peers.hhem().RegisterNode(to_message(fields, hhem_pb2.RegisterNodeRequest))
            await asyncio.sleep(REGISTER_SECONDS)

    async def run():
        async with aclosing(Peers(StateFolder(path))) as peers:
            await asyncio.gather(*(report(peers, f"n{n}", REGISTER_SECONDS * n / count) for n in range(count)))

    asyncio.run(run())


def seconds_of(work):
    started = time.monotonic()
    work()
    return time.monotonic() - started


def median_seconds(work, times):
    return statistics.median(seconds_of(work) for _ in range(times))


@contextmanager
def head_with(history, agents, folder):
    shutil.copytree(history, path := Path(tempfile.mkdtemp(dir=folder)) / "state")
    (state := StateFolder(path)).create()
    simulation = get_context("spawn").Process(target=simulate_agents, args=(path, agents))
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, path.parent)
        stack.enter_context(service("gateway", state, "--page", "127.0.0.1:0"))
        hhem = stack.enter_context(service("hhem", state))
        simulation.start()
        stack.callback(simulation.kill)
        wait_for(lambda: state.address("gateway"))
        owner = stack.enter_context(Client(state=path))
        wait_for(lambda: len(owner.nodes()) == agents)
        for node in owner.nodes():
            owner.drain(node.name)
        yield state, hhem, stack


def measure(history, agents, folder, *, whole_queue):
    with head_with(history, agents, folder) as (state, hhem, stack):
        token = Tokens(state.path).create("ann", "vision", "member")[1]
        client, outputs = stack.enter_context(Client(state=state.path, token=token)), iter(range(10**6))
        job = Job.from_file(JOB)
        job = job.model_copy(update={"scheduling": job.scheduling.model_copy(update={"devices": 1})})

        def refresh():
            for view in VIEWS:
                headers = {"Authorization": f"Bearer {state.token()}"}
                request = urllib.request.Request(f"{state.address('page')}api/{view}", headers=headers)
                urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()

        def restart():
            stack.enter_context(service("hhem", state))
            wait_for(lambda: state.address("hhem"))

        figures = {
            "submitting": median_seconds(
                lambda: client.submit(job, state.path.parent / str(next(outputs))), WAITING_JOBS
            ),
            "queue": median_seconds(client.queue, 21),
            "the page's refresh": median_seconds(refresh, 11),
        }
        if whole_queue:
            figures |= list_all(state)
        hhem.terminate()
        hhem.wait()
        return figures | {"the head's start": seconds_of(restart)}


def list_all(state):
    started = time.monotonic()
    with subprocess.Popen([UNIORCH, "queue", "--all", "--state", state.path], stdout=subprocess.PIPE) as process:
        rows = [time.monotonic() - started for _ in process.stdout]
    assert len(rows) == 1 + LONG + WAITING_JOBS
    return {"queue --all, first row": rows[1], "queue --all, last row": rows[-1]}


def flood(folder, gigabytes):
    """A real agent runs a script that prints lines of 1,000 bytes."""
    (state := StateFolder(folder / "flooded")).create()
    (cluster := folder / "cluster.json").write_text(
        json.dumps({"nodes": [{"name": "a", "devices": [{"chip": "cpu"}]}]})
    )
    with ExitStack() as stack:
        services = {
            each: stack.enter_context(service(each, state, "--cluster", cluster)) for each in ("gateway", "hhem", "hal")
        }
        wait_for(lambda: state.address("gateway"))
        client, samples, started = stack.enter_context(Client(state=state.path)), [], time.monotonic()
        wait_for(client.nodes)
        job = client.run([sys.executable, "-c", PRINTER.format(lines=int(gigabytes * 1e6))], folder=None)
        while not client.status(job.id).ended:
            samples.append(services["hhem"].memory_info().rss)
            time.sleep(0.5)
        seconds, lines = time.monotonic() - started, [e.text for e in client.logs(job.id) if isinstance(e, LogLine)]
        assert lines[-1] == "the end"
        stored = sum(path.stat().st_size for path in state.path.glob("jobs.sqlite*")) / 2**20
    early = max(samples[: len(samples) // 4])
    print(f"\n{gigabytes:g} GB in {seconds:.0f} s. HHEM: {samples[0] >> 20} MiB before, {max(samples) >> 20} at most.")
    return [
        Target("HHEM's peak memory under the flood, against its first quarter", max(samples) / early, at_most=1.1),
        Target("the job database afterwards", stored, at_most=64, unit=" MiB"),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gigabytes", type=float, default=1.0)
    options, figures = parser.parse_args(), defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for jobs in (SHORT, LONG):
            (folder / str(jobs)).mkdir()
            fill_history(folder / str(jobs), jobs)
        cases = [(jobs, agents) for agents in (FEW, MANY) for jobs in (SHORT, LONG)]
        for jobs, agents in cases * options.rounds:
            found = measure(folder / str(jobs), agents, folder, whole_queue=(jobs, agents) == (LONG, MANY))
            for what, seconds in found.items():
                figures[what][jobs, agents].append(seconds)
        print(
            "| Milliseconds |", " | ".join(f"{jobs:,} jobs, {agents} simulated agents" for jobs, agents in cases), "|"
        )
        targets = []
        for what, by_case in figures.items():
            if len(by_case) == 1:
                most = 1 if "first" in what else 20
                targets.append(Target.of_rounds(what, by_case[LONG, MANY], at_most=most, unit=" s"))
                continue
            medians = {case: statistics.median(by_case[case]) for case in cases}
            print(f"| {what} |", " | ".join(f"{1000 * each:.1f}" for each in medians.values()), "|")
            by_history = max(medians[LONG, agents] / medians[SHORT, agents] for agents in (FEW, MANY))
            by_agents = max(medians[jobs, MANY] / medians[jobs, FEW] for jobs in (SHORT, LONG))
            targets.append(Target(f"{what}, with ten times the history", by_history, at_most=1.5))
            targets.append(Target(f"{what}, with ten times the agents", by_agents, at_most=MANY / FEW))
        targets += flood(folder, options.gigabytes)
    print_targets(targets)


if __name__ == "__main__":
    main()
