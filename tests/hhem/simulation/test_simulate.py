"""``uniorch simulate``, as users run it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from uniorch.cli.simulate.command import simulate
from uniorch.core.errors import InputError

EXAMPLES = Path(__file__).parents[3] / "examples" / "traces"
HEADER = "job_type,steps,gpus,arrival_seconds\n"
CSV = HEADER + "Net (batch 8),1000,2,0\nNet (batch 8),300,1,50\n"
TEN_FIELDS = (
    "Net (batch 8)\trun\tdir\t-n\t1\t1000\t2\t1\t-1.0\t0\nNet (batch 8)\trun\tdir\t-n\t1\t300\t1\t1\t-1.0\t50\n"
)
SEVEN_FIELDS = "Net (batch 8)\trun\t-n\t1\t1000\t0\t2\nNet (batch 8)\trun\t-n\t1\t300\t50\t1\n"
SPEEDS = {
    "fast": {"('Net (batch 8)', 1)": {"null": 3.0, "('Other', 1)": [1, 1]}, "('Net (batch 8)', 2)": {"null": 5.0}},
    "slow": {"('Net (batch 8)', 1)": {"null": 1.0}, "('Net (batch 8)', 2)": {"null": 0.0}},
}

app = typer.Typer()
app.command()(simulate)


@pytest.fixture
def run(tmp_path):
    def run(*flags, trace=CSV, speeds=SPEEDS, gpus="fast=3"):
        (tmp_path / "trace").write_bytes(trace if isinstance(trace, bytes) else trace.encode())
        (tmp_path / "speeds").write_text(speeds if isinstance(speeds, str) else json.dumps(speeds))
        arguments = [str(tmp_path / "trace"), "--throughputs", str(tmp_path / "speeds"), "--gpus", gpus, *flags]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        return json.loads(result.stdout) if "--json" in flags else result.stdout

    return run


@pytest.mark.parametrize(
    "trace",
    [
        CSV,
        TEN_FIELDS,
        SEVEN_FIELDS,
        CSV.replace("seconds", "seconds,remarks"),
        "# A comment\n\n" + TEN_FIELDS.replace("\n", "\r\n"),
        CSV.replace(",", ";").upper().replace("\n", ";\r\n\r\n").encode("utf-16"),
        'Arrival Seconds\tGPUs\tSteps\tJob-Type\n50,0\t1\t3e2\t"Net (batch 8)"\n0\t2\t1000\tnet  (batch 8)',
    ],
)
def test_every_form_of_a_trace_gives_the_figures_worked_out_by_hand(run, trace):
    result = run("--json", trace=trace)
    assert result["mean_jct_seconds"] == pytest.approx((200 + 100) / 2)
    assert result["makespan_seconds"] == pytest.approx(200)
    assert result["utilization"] == pytest.approx((2 * 200 + 100) / (3 * 200))
    assert (result["jobs_finished"], result["mean_wait_seconds"], result["fairness"]) == pytest.approx((2, 0, 1))


def test_each_start_costs_the_restart_time(run):
    result = run("--json", "--restart-seconds", "10", gpus="fast=2")
    # The first job does 200 steps, waits 110 s for the second, and starts again.
    assert result["makespan_seconds"] == pytest.approx(50 + 110 + 10 + 160)
    assert (result["restarts"], result["max_wait_seconds"]) == pytest.approx((1, 110))


def test_the_options_change_what_jobs_may_do(run):
    def makespan(*flags, **given):
        return run("--json", *flags, **given)["makespan_seconds"]

    one = HEADER + "Net (batch 8),900,1,0"
    assert (makespan(trace=one), makespan("--elastic", trace=one)) == pytest.approx((300, 180))
    speeds = "chip,job_type,gpus,steps_per_second\na,x,2,4\nb,x,2,2\n"
    assert makespan("--mixed", trace=HEADER + "x,900,2,0", speeds=speeds, gpus="a=1,b=1") == pytest.approx(300)
    two = HEADER + "Net (batch 8),900,1,0\nNet (batch 8),30,1,0"
    assert run("--json", trace=two, gpus="fast=1")["mean_jct_seconds"] == pytest.approx(160)
    assert run("--json", "--hide-sizes", trace=two, gpus="fast=1")["mean_jct_seconds"] == pytest.approx(305)


def test_gavels_rules_are_the_default_for_its_policies_only(run):
    results = run("--json", "--policy", "FIFO,gavel", "--policy", "hhem")["policies"]
    assert [(each["policy"], each["in_rounds"]) for each in results] == [
        ("fifo", True),
        ("gavel", True),
        ("hhem", False),
    ]
    assert results[0]["makespan_seconds"] == pytest.approx(300)
    assert run("--json", "--policy", "fifo", "--no-rounds")["makespan_seconds"] == pytest.approx(200)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"trace": ""}, "holds no jobs"),
        ({"trace": "a,1,1,0"}, "trace:1: expected the header"),
        ({"trace": CSV.replace("gpus", "gpu")}, "did you mean 'gpus'"),
        ({"trace": "job_type,steps,gpus\na,1,1"}, "'arrival_seconds' is missing"),
        ({"trace": CSV + "\nNet (batch 8),nan,1,0"}, "trace:5: steps: found 'nan'"),
        ({"trace": CSV + "Net (batch 8),5,1.5,0"}, "trace:4: gpus: .*whole number"),
        ({"trace": CSV.replace(",", ";").replace("1000", "1.000")}, "trace:2: steps: '1.000' could be thousands"),
        ({"trace": CSV + "Net (batch 8),5,1"}, "arrival_seconds: is empty"),
        ({"trace": CSV + '"Net,5,1,0'}, "not valid CSV"),
        ({"trace": CSV + "Nett (batch 8),5,1,0"}, r"did you mean 'net \(batch 8\)'"),
        ({"trace": CSV + "Net (batch 8),5,3,0"}, "no speed for 3 of fast"),
        ({"trace": TEN_FIELDS + "a\tb\n"}, "trace:3: has 2 tab-separated fields"),
        ({"speeds": '{"fast": {"a": {}}}'}, "fast: a: steps_per_second"),
        ({"speeds": "{"}, "not valid JSON"),
        ({"gpus": "fast"}, "not CHIP=COUNT"),
        ({"gpus": "fats=2"}, "did you mean 'fast'"),
        ({"gpus": "fast=99999"}, "name from 1 to"),
        ({"gpus": "fast=1,slow=8"}, "trace:2: the job needs 2 GPUs, but can run on only 1 fast"),
        ({"flags": ["--policy", "gavl"]}, "did you mean 'gavel'"),
        ({"flags": ["--restart-seconds", "nan"]}, "--restart-seconds"),
        ({"flags": ["--plot", "timeline.txt"]}, "--plot"),
    ],
)
def test_bad_input_is_explained(run, given, message):
    with pytest.raises(InputError, match=message):
        run(*given.get("flags", ()), **{key: value for key, value in given.items() if key != "flags"})


def test_the_example_compares_all_policies_and_draws_them(tmp_path):
    command = [Path(sys.executable).with_name("uniorch"), "simulate", EXAMPLES / "day.csv", "--gpus", "a100=8,v100=8"]
    command += ["--throughputs", EXAMPLES / "throughputs.csv", "--policy", "all", "--plot", tmp_path / "timeline.png"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert shown.count(" 20/20 ") == 8
    assert "hadar-e!" in shown
    assert "not comparable" in shown
    assert (tmp_path / "timeline.png").read_bytes().startswith(b"\x89PNG")
