"""Durable submissions, and the time to resume after a worker's death: python -m benchmarks.scheduler"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from benchmarks.report import Target, print_targets
from benchmarks.rigs.services import service
from uniorch.core.errors import UniOrchError
from uniorch.rpc.state import StateFolder
from uniorch.rpc.tokens import Tokens
from uniorch.sdk import AsyncClient, Client, Job

JOB = Path(__file__).parents[1] / "examples/offline/job.yaml"
TWO_CORES = {"nodes": [{"name": "local", "devices": [{"chip": "cpu", "count": 2}]}]}
PATIENCE_SECONDS = 120


def wait_for(condition):
    """A service that is not up yet counts as "no"."""
    for _ in range(20 * PATIENCE_SECONDS):
        with suppress(UniOrchError):
            if value := condition():
                return value
        time.sleep(0.05)
    raise SystemExit(f"the services got nowhere in {PATIENCE_SECONDS} s")


def newest_attempt(output):
    """Of the last whole row in the metrics."""
    rows = (output / "metrics.jsonl").read_text().split("\n")[:-1]
    return json.loads(rows[-1])["attempt"] if rows else 0


async def submissions_per_second(state, token, count, clients, folder):
    """Training jobs that differ in their learning rate, each acknowledged after its own fsync."""
    base = Job.from_file(JOB)

    async def submit(client, numbers):
        for number in numbers:
            optimizer = base.optimizer.model_copy(update={"lr": 1e-6 * (number + 1)})
            await client.submit(base.model_copy(update={"optimizer": optimizer}), folder / str(number))

    async with AsyncClient(state=state.path, token=token) as client:
        started = time.monotonic()
        await asyncio.gather(*(submit(client, range(first, count, clients)) for first in range(clients)))
        return count / (time.monotonic() - started)


def resume_seconds(client, output, kills):
    """From SIGKILL until the next attempt has written its first step."""
    settings = {"steps": 10**6, "checkpoint_every": 5, "recovery": "checkpoint"}
    job = client.submit(Job.from_file(JOB).model_copy(update=settings), output)
    for attempt in range(1, kills + 1):
        saved = client.status(job.id).saved_step
        wait_for(lambda: client.status(job.id).saved_step > saved)  # noqa: B023
        psutil.Process(client.status(job.id).workers[-1].pid).kill()
        killed_at = time.monotonic()
        wait_for(lambda: newest_attempt(output) > attempt)  # noqa: B023
        yield time.monotonic() - killed_at
    client.cancel(job.id, force=True)
    client.wait(job.id)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000, help="for each number of callers")
    parser.add_argument("--kills", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        (state := StateFolder(folder / "state")).create()
        (cluster := folder / "cluster.json").write_text(json.dumps(TWO_CORES))
        names = ("gateway", "tccl", "hhem", "hal")
        processes = {each: stack.enter_context(service(each, state, "--cluster", cluster)) for each in names}
        wait_for(lambda: state.address("gateway"))
        client = stack.enter_context(Client(state=state.path))
        wait_for(client.nodes)
        resumes = list(resume_seconds(client, folder / "run", options.kills))
        print(
            f"Resumed after {', '.join(f'{each:.1f}' for each in resumes)} s (median {statistics.median(resumes):.1f})."
        )
        client.run(["sleep", "3600"], folder=None, scheduling={"devices": 2})  # So that the others wait.
        wait_for(lambda: client.queue()[0].state == "running")
        rates = {}
        for clients in (1, 8):
            token = Tokens(state.path).create(f"user{clients}", "default", "member")[1]
            rates[clients] = asyncio.run(
                submissions_per_second(state, token, options.jobs, clients, folder / str(clients))
            )
            print(f"{clients} at a time: {rates[clients]:.0f} submissions a second.")
        processes["hhem"].kill()
        processes["hhem"].wait()
        stack.enter_context(service("hhem", state))
        assert len(wait_for(client.queue)) == 2 * options.jobs + 1
    print_targets(
        [
            Target("durable submissions, eight at a time", rates[8], at_least=200, unit="/s"),
            Target("slowest resume after a worker's death", max(resumes), at_most=20, unit=" s"),
        ]
    )


if __name__ == "__main__":
    main()
