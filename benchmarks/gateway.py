"""What the gateway costs a call, and how it holds streams: python -m benchmarks.gateway"""

import argparse
import asyncio
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import grpc

from benchmarks.report import Target, print_targets
from benchmarks.rigs.services import service
from uniorch.core.errors import UnavailableError
from uniorch.rpc.access import on_behalf_of
from uniorch.rpc.channels import bearer, open_channel
from uniorch.rpc.state import StateFolder
from uniorch.rpc.tasks import in_background
from uniorch.rpc.tokens import Tokens
from uniorch.v1 import hhem_pb2 as pb
from uniorch.v1.hhem_pb2_grpc import HhemServiceStub

# Every built-in filter but `route` is in the chain. The rate limit is raised, so that it refuses nothing.
CONFIG = """
filters:
  - rate_limit: {calls_per_second: 1000000, open_calls: 10000}
  - admission: {rules: [{require: "team_devices('h100') <= 8"}]}
"""
CALLS_AT_ONCE, STREAMS, STALLED_STREAMS, FLOOD_MIB, FLOOD_CALLS = 32, 500, 20, 64, 2048
# The job prints a line when the file `ping` appears, and its flood when `flood` does.
JOB = f"""
import os, sys, time
flood = ["x" * 8000] * (({FLOOD_MIB} << 20) // 8000) + ["done"]
for name, lines in (("ping", ["ping"]), ("flood", flood), ("never", [])):
    while not os.path.exists(os.path.join(sys.argv[1], name)):
        time.sleep(0.005)
    print("\\n".join(lines), flush=True)
"""


async def address_of(state, name):
    for _ in range(600):
        with suppress(UnavailableError):
            return state.address(name)
        await asyncio.sleep(0.1)
    raise SystemExit(f"'uniorch serve {name}' did not start")


async def calls_per_second(call, seconds):
    async def keep_calling():
        count = 0
        while time.perf_counter() < started + seconds:
            await call()
            count += 1
        return count

    started = time.perf_counter()
    return sum(await asyncio.gather(*(keep_calling() for _ in range(CALLS_AT_ONCE)))) / (time.perf_counter() - started)


async def median_ms(call, count=300):
    times = []
    for _ in range(count):
        started = time.perf_counter()
        await call()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


async def compare(name, direct, through, rounds):
    """The two take turns, and each figure is the median of the rounds."""
    results = []
    for _ in range(1 + rounds):
        rates = [await calls_per_second(each, 0.6) for each in (direct, through)]
        times = [await median_ms(each) for each in (direct, through)]
        results.append((*rates, 100 * rates[1] / rates[0], *times, times[1] - times[0]))
    rate, gateway_rate, kept, ms, gateway_ms, added = map(statistics.median, zip(*results[1:], strict=True))
    print(f"| {name} | {rate:,.0f} | {gateway_rate:,.0f} | {ms:.2f} | {gateway_ms:.2f} |")
    return [
        Target(f"{name}: throughput kept", kept, at_least=40, unit="%"),
        Target(f"{name}: added at the median", added, at_most=1.5, unit=" ms"),
    ]


async def flooded(call, agent_call):
    """One client keeps twice as many calls going as a connection carries."""

    async def keep_calling():
        while True:
            await call()

    async with in_background(*(keep_calling() for _ in range(FLOOD_CALLS))):
        ms = await median_ms(agent_call, count=5)
    print(f"While one client keeps {FLOOD_CALLS:,} calls going, TCCL answers an agent in {ms:.0f} ms.")


async def read_until(stream, text):
    while True:
        if any(event.log.text.strip() == text for event in (await stream.read()).events):
            return True


async def streams(watch, call, gateway, folder):
    before = gateway.memory_info().rss
    held = [watch() for _ in range(STREAMS)]
    await asyncio.gather(*(each.read() for each in held))
    kib, ms = (gateway.memory_info().rss - before) / STREAMS / 1024, await median_ms(call)
    started = time.perf_counter()
    (folder / "ping").touch()
    heard = await asyncio.gather(*(read_until(each, "ping") for each in held), return_exceptions=True)
    print(
        f"\n{STREAMS} open streams take {kib:.0f} KiB each, and a call beside them {ms:.2f} ms. "
        f"A log line reaches them all in {time.perf_counter() - started:.2f} s."
    )
    for each in held:
        each.cancel()
    return [Target("Watch streams held and served", heard.count(True), at_least=STREAMS, unit="")]


async def stalled(watch, gateway, folder):
    """The stalled clients fill their windows from the flood's first quarter. The rest must cost the gateway nothing."""
    before, stuck, reader = gateway.memory_info().rss, [watch() for _ in range(STALLED_STREAMS)], watch()
    await asyncio.gather(*(each.read() for each in stuck))
    (folder / "flood").touch()
    read_bytes = 0
    while read_bytes < FLOOD_MIB << 18:
        read_bytes += (await reader.read()).ByteSize()
    early = gateway.memory_info().rss
    await read_until(reader, "done")
    await asyncio.sleep(1)
    late = gateway.memory_info().rss
    print(
        f"{STALLED_STREAMS} clients stop reading a log of {FLOOD_MIB} MiB. The gateway has {before >> 20} MiB before, "
        f"{early >> 20} after a quarter of it, and {late >> 20} after all."
    )
    await read_until(stuck[0], "done")
    return [
        Target(
            "Growth for each stalled client", (late - early) / STALLED_STREAMS / (1 << 20), at_most=0.25, unit=" MiB"
        )
    ]


async def measure(state, gateway, rounds):
    tokens = Tokens(state.path)
    token = tokens.create("bench", "vision", "member")[1]
    own, theirs = (*bearer(state.token()), on_behalf_of(tokens.caller(token))), bearer(token)
    direct, through = [
        HhemServiceStub(open_channel(grpc.aio, await address_of(state, name))) for name in ("hhem", "gateway")
    ]
    while not (await through.ListNodes(pb.ListNodesRequest(), metadata=theirs)).nodes:
        await asyncio.sleep(0.1)
    script = {"command": [sys.executable, "-c", JOB, str(state.path)]}
    job = await through.SubmitJob(pb.SubmitJobRequest(script=script), metadata=theirs)
    watch = partial(through.WatchJob, pb.WatchJobRequest(job_id=job.id), metadata=theirs)
    get_job = pb.GetJobRequest(job_id=job.id)
    while (await through.GetJob(get_job, metadata=theirs)).state < pb.JobStatus.STATE_RUNNING:
        await asyncio.sleep(0.1)

    print("| Call | Direct, calls/s | Gateway, calls/s | Direct, ms | Gateway, ms |\n|---|---|---|---|---|")
    targets = []
    for name, request in (("GetJob", get_job), ("ListQuotas", pb.ListQuotasRequest())):
        ways = ((direct, own), (through, theirs))
        calls = [partial(getattr(stub, name), request, metadata=metadata, timeout=30) for stub, metadata in ways]
        targets += await compare(name, *calls, rounds)
    targets += await streams(watch, partial(through.GetJob, get_job, metadata=theirs), gateway, state.path)
    targets += await stalled(watch, gateway, state.path)
    channel = open_channel(grpc.aio, state.address("gateway"), options=[("grpc.use_local_subchannel_pool", 1)])
    agent = bearer(tokens.create("node", "", "agent")[1])
    heartbeat = channel.unary_unary("/uniorch.v1.TcclService/ReportHeartbeats")
    await flooded(calls[1], lambda: heartbeat(b"", metadata=agent).code())
    return targets


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        (state := StateFolder(Path(folder))).create()
        (state.path / "gateway.yaml").write_text(CONFIG)
        processes = {name: stack.enter_context(service(name, state)) for name in ("tccl", "hal", "hhem", "gateway")}
        print_targets(asyncio.run(asyncio.wait_for(measure(state, processes["gateway"], options.rounds), 300)))


if __name__ == "__main__":
    main()
