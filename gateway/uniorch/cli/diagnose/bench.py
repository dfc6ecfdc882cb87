"""``uniorch bench``: measures this machine or a set of them."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from uniorch.cli.connection import JsonOption
from uniorch.cli.output.plot_file import check_plot, save_plot
from uniorch.cli.packages import require
from uniorch.core.errors import InputError, UniOrchError, suggest
from uniorch.tccl.bench.spec import BUS_FACTORS, DTYPES, BenchSpec, Row
from uniorch.tccl.settings import PREFIX, Settings

MAX_RANKS = 64
MAX_SIZE_BYTES = 4 << 30

app = typer.Typer(help="Measure the speed of UniOrch's parts.", no_args_is_help=True)


@app.callback()
def _group() -> None:
    """Without a callback, Typer would turn a group of one command into that command."""


@app.command()
def collectives(
    ranks: Annotated[int, typer.Option(min=1, max=MAX_RANKS, help="Processes on this machine.")] = 2,
    collective: Annotated[
        list[str] | None, typer.Option(help=f"{', '.join(BUS_FACTORS)} or all. Repeatable.", show_default="all_reduce")
    ] = None,
    min_bytes: Annotated[str, typer.Option(help="The first size, such as 512, 4K or 1M.")] = "4K",
    max_bytes: Annotated[str, typer.Option(help="The largest size.")] = "64M",
    factor: Annotated[int, typer.Option(min=2, help="From one size to the next.")] = 4,
    dtype: Annotated[str, typer.Option(help=", ".join(DTYPES))] = "float32",
    device: Annotated[str, typer.Option(help="The tensors' device type. Each rank takes one device.")] = "cpu",
    transport: Annotated[str | None, typer.Option(help="Force one, such as shm or tcp.")] = None,
    compare: Annotated[bool, typer.Option("--compare", help="Time Gloo too, in the same run.")] = False,
    seconds: Annotated[float, typer.Option(min=0.001, max=600, help="Time to spend on each row.")] = 0.3,
    nodes: Annotated[int, typer.Option(min=1, help="Machines. Run the command on each of them.")] = 1,
    node_rank: Annotated[int, typer.Option(min=0, help="This machine's number, from 0.")] = 0,
    head: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Machine 0, and a free port on it.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the results to a .png, .svg or .pdf file.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Time TCCL's collectives at a range of sizes, and verify their values."""
    names = list(BUS_FACTORS) if "all" in (collective or ()) else list(dict.fromkeys(collective or ["all_reduce"]))
    for name in names:
        _require_known("--collective", name, [*BUS_FACTORS, "all"])
    _require_known("--dtype", dtype, DTYPES)
    _require_known("--device", device, ("cpu", "cuda", "npu", "xpu"))
    Settings.from_environment()
    check_plot(plot)
    backends = ["tccl", "gloo"] if compare else ["tccl"]
    spec = BenchSpec(names, backends, _sizes(min_bytes, max_bytes, factor), dtype, device, seconds)
    result = _launch(spec, [f"--nproc-per-node={ranks}", *_meeting(nodes, node_rank, head)], transport)

    rows = [Row(**row) for row in result["rows"]]
    typer.echo(json.dumps(result) if as_json else _table(result, rows))
    if plot is not None:
        _draw(result, rows, plot)
    if wrong := sum(row.wrong for row in rows):
        raise UniOrchError(f"{wrong} elements had wrong values; do not train over these links")


def _require_known(flag: str, value: str, known: Iterable[str]) -> None:
    if value not in known:
        raise InputError(f"{flag}: '{value}' is not known; {suggest(value, known)}")


def _sizes(min_bytes: str, max_bytes: str, factor: int) -> list[int]:
    sizes, largest = [_parse_bytes("--min-bytes", min_bytes)], _parse_bytes("--max-bytes", max_bytes)
    if sizes[0] > largest:
        raise InputError(f"--min-bytes {min_bytes} is more than --max-bytes {max_bytes}; lower it")
    while sizes[-1] * factor <= largest:
        sizes.append(sizes[-1] * factor)
    return sizes


def _parse_bytes(flag: str, text: str) -> int:
    match = re.fullmatch(r"(\d+) ?(?:([KMG])i?)?B?", text.strip(), re.IGNORECASE)
    size_bytes = int(match[1]) << 10 * " KMG".index((match[2] or " ").upper()) if match else 0
    if not 0 < size_bytes <= MAX_SIZE_BYTES:
        raise InputError(f"{flag}: '{text}' is not a size from 1 to 4G; write it like 512, 4K or 16M")
    return size_bytes


def _meeting(nodes: int, node_rank: int, head: str | None) -> list[str]:
    if node_rank >= nodes:
        raise InputError(f"--node-rank {node_rank} needs --nodes of at least {node_rank + 1}")
    if nodes == 1:
        return ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    host, _, port = (head or "").rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise InputError("--nodes needs --head HOST:PORT, naming machine 0 and a free port on it")
    return [f"--nnodes={nodes}", f"--node-rank={node_rank}", f"--master-addr={host}", f"--master-port={port}"]


def _launch(spec: BenchSpec, torchrun_flags: list[str], transport: str | None) -> dict[str, Any]:
    require("torch", extra="torch")
    environment = {"OMP_NUM_THREADS": "1", **os.environ, **({PREFIX + "TRANSPORT": transport} if transport else {})}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "result.json")
        worker = ["-m", "uniorch.tccl.bench", json.dumps(dataclasses.asdict(spec)), str(path)]
        command = [sys.executable, "-m", "torch.distributed.run", *torchrun_flags, *worker]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as torchrun:
            try:
                output, _ = torchrun.communicate()
            finally:
                torchrun.terminate()  # Unlike a kill, this lets torchrun stop its workers.
        if not path.exists():
            raise UniOrchError(f"the benchmark's ranks failed:\n{output.decode(errors='replace')[-6000:]}")
        result = json.loads(path.read_text())
    if "error" in result:
        raise (InputError if result["exit"] == InputError.exit_status else UniOrchError)(result["error"])
    return result


def _title(result: dict[str, Any]) -> str:
    hosts = "one host" if result["hosts"] == 1 else f"{result['hosts']} hosts"
    over = f", over {' and '.join(result['transports'])}" if result["transports"] else ""
    return f"{result['ranks']} rank{'s' if result['ranks'] > 1 else ''} on {hosts}{over}"


def _table(result: dict[str, Any], rows: list[Row]) -> str:
    layout = "{:<15} {:<7} {:>11} {:>11} {:>9} {:>11} {:>8} {:>8} {:>7}"
    lines = [f"# {_title(result)}"]
    lines += [
        f"# {link['host_a']} to {link['host_b']}: {link['latency_seconds'] * 1e6:.0f} us, "
        f"{link['bytes_per_second'] * 8e-9:.2f} Gbit/s"
        for link in result["links"]
    ]
    lines.append(layout.format("# collective", "backend", "size", "count", "type", "time", "algbw", "busbw", "#wrong"))
    lines.append(layout.format("#", "", "(B)", "(elements)", "", "(us)", "(GB/s)", "(GB/s)", "").rstrip())
    for row in rows:
        figures = (
            f"{row.seconds * 1e6:.1f}",
            f"{row.bytes_per_second / 1e9:.3f}",
            f"{row.bus_bytes_per_second / 1e9:.3f}",
        )
        lines.append(
            layout.format(row.collective, row.backend, row.size_bytes, row.count, row.dtype, *figures, row.wrong)
        )
    return "\n".join(lines)


def _draw(result: dict[str, Any], rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    times, rates = figure.subplots(1, 2)
    for series in dict.fromkeys((row.collective, row.backend) for row in rows):
        points = [row for row in rows if (row.collective, row.backend) == series]
        sizes = [row.size_bytes for row in points]
        times.plot(sizes, [row.seconds * 1e6 for row in points], "o-", label=", ".join(series))
        rates.plot(sizes, [row.bus_bytes_per_second / 1e9 for row in points], "o-")
    for axes, label in ((times, "time (µs)"), (rates, "bus bandwidth (GB/s)")):
        axes.set_xscale("log", base=2)
        axes.set(xlabel="size (bytes)", ylabel=label)
        axes.grid(alpha=0.3)
    times.set_yscale("log")
    rates.set_ylim(bottom=0)
    times.legend()
    figure.suptitle(_title(result))
    save_plot(figure, path)
