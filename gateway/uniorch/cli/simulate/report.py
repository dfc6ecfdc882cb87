"""``uniorch simulate``: runs the policies and shows how they did."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path

from uniorch.cli.output.plot_file import check_plot
from uniorch.cli.output.terminal import make_console, make_table, print_json, printable
from uniorch.core.errors import InputError, suggest
from uniorch.core.host.plugin_loader import Plugins
from uniorch.core.scheduling import DEFAULT_POLICY, Policy, policies
from uniorch.hhem.simulation.engine import simulate
from uniorch.hhem.simulation.metrics import Metrics, measure
from uniorch.hhem.simulation.scenario import Assumptions, build_scenario, parse_gpus
from uniorch.hhem.simulation.throughputs import read_throughputs
from uniorch.hhem.simulation.trace import read_trace

MAX_RESTART_SECONDS = 86_400
_HEADERS = ("Policy", "Done", "Mean JCT", "95% JCT", "Makespan", "Busy", "Mean wait", "Fairness", "Restarts")


def run_simulate(
    trace: Path,
    throughputs: Path,
    gpus: str,
    names: list[str],
    assumptions: Assumptions,
    plot: Path | None,
    *,
    as_json: bool,
) -> None:
    if not 0 <= assumptions.restart_seconds <= MAX_RESTART_SECONDS:
        raise InputError(f"--restart-seconds: found {assumptions.restart_seconds:g}; use 0 to {MAX_RESTART_SECONDS:,}")
    chosen = _choose(names)
    scenario = build_scenario(read_trace(trace), read_throughputs(throughputs), parse_gpus(gpus), assumptions)
    check_plot(plot)
    histories = {name: simulate(policy, scenario) for name, policy in chosen.items()}
    results = {name: measure(scenario, history) for name, history in histories.items()}
    if plot:
        from uniorch.cli.simulate.plot import plot_timelines  # Slow to import.

        plot_timelines(scenario, histories, plot)
    if as_json:
        documents = [{"policy": name, **asdict(metrics)} for name, metrics in results.items()]
        body = documents[0] if len(documents) == 1 else {"policies": documents}
        print_json({**body, "assumptions": asdict(assumptions)})
    else:
        _show(results, assumptions)


def _choose(names: list[str]) -> dict[str, Policy]:
    known = {name.lower(): policy for name, policy in policies(Plugins.installed()).items()}
    wanted = [name.strip().lower() for each in names for name in each.split(",") if name.strip()] or [DEFAULT_POLICY]
    for name in wanted:
        if name not in known and name != "all":
            raise InputError(f"--policy: there is no policy '{name}'; {suggest(name, [*known, 'all'])}")
    return known if "all" in wanted else {name: known[name] for name in wanted}


def _show(results: dict[str, Metrics], assumed: Assumptions) -> None:
    longest = max(metrics.mean_jct_seconds for metrics in results.values())
    unit, size = ("h", 3600) if longest >= 3600 else ("min", 60) if longest >= 60 else ("s", 1)
    rows = [
        (
            name + ("*" if each.in_rounds else "") + ("!" if each.jobs_forked else ""),
            f"{each.jobs_finished}/{each.jobs_total}",
            *(f"{s / size:.2f} {unit}" for s in (each.mean_jct_seconds, each.p95_jct_seconds, each.makespan_seconds)),
            f"{each.utilization:.0%}",
            f"{each.mean_wait_seconds / size:.2f} {unit}",
            f"{each.fairness:.2f}",
            each.restarts,
        )
        for name, each in results.items()
    ]
    console = make_console()
    console.print(make_table(_HEADERS, rows))
    console.print(
        f"Simulated: {'elastic' if assumed.elastic else 'rigid'} jobs on "
        f"{'mixed chip types' if assumed.mixed else 'one chip type each'}, "
        f"sizes {'hidden' if assumed.hide_sizes else 'known'}, {assumed.restart_seconds:g} s for each start. "
        "JCT is from arrival to finish."
    )
    if any(each.in_rounds for each in results.values()):
        console.print("* In Gavel's rounds, which delay reactions; --no-rounds shows how it runs real jobs.")
    for name, each in results.items():
        if each.jobs_forked:
            console.print(
                f"! {printable(name)} ran {each.jobs_forked} jobs as copies with averaged parameters. That changes "
                "their results, so its times are not comparable."
            )
