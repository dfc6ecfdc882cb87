"""``uniorch train`` and its companions, through all four services."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.needs import need_model
from tests.support.commands import alive, descendants, started, uniorch, wait_for
from tests.support.jobs import cpu_cluster, job_settings, read_metrics, read_status, replica, write_json, write_rows
from tests.support.ranks import exported_model
from tests.support.reference import assert_same_curve, assert_same_weights, train_plainly
from tests.support.tasks import task_settings
from uniorch.core.formats.run_folder import OutputFolder

EXAMPLES = Path(__file__).parents[2] / "examples"
LONG_RUN = {"steps": 100_000, "optimizer": {"name": "sgd", "lr": 0.01}, "layout": {"dp": 2}}


def train_command(folder, settings, *devices):
    job = write_json(folder / "job.json", settings)
    return ["train", job, "--cluster", cpu_cluster(folder, *(devices or [{}, {}])), "--output", folder / "out"]


def test_the_offline_example_learns_on_unequal_devices_and_its_export_generates(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "UNIORCH_THROTTLE": "duty"}  # On a busy machine, a quota may not bind.
    job, cluster, output = EXAMPLES / "offline/job.yaml", EXAMPLES / "unequal-cpus.yaml", tmp_path / "a b; [red]"
    shown = uniorch("train", job, "--cluster", cluster, "--output", output, env=offline).stdout
    assert all(word in shown for word in ("emulated", "loss", "tokens/s", "left", "share", "waiting", "a b; [red]"))
    metrics = read_metrics(output)
    assert [row["step"] for row in metrics] == list(range(1, 61))
    assert {"loss", "grad_norm", "tokens", "step_seconds", "predicted_step_seconds", "attempt"} <= metrics[0].keys()
    assert metrics[-1]["loss"] < 0.7 * metrics[0]["loss"]
    fast, slow = (sum(row["samples"][replica] for row in metrics) for replica in (0, 1))
    assert fast > slow
    status = read_status(output)
    assert status["state"] == "succeeded"
    assert [(each["rank"], each["device"], each["host"]) for each in status["workers"]] == [
        (0, "local/0", "local"),
        (1, "local/1", "local"),
    ]

    uniorch("export", output, "--to", tmp_path / "model", env=offline)
    tokenizer, model = (kind.from_pretrained(tmp_path / "model") for kind in (AutoTokenizer, AutoModelForCausalLM))
    tokens = model.generate(**tokenizer("The ", return_tensors="pt"), max_new_tokens=5, min_new_tokens=5)
    assert len(tokenizer.decode(tokens[0])) > len("The ")
    assert "already exists" in uniorch("export", output, "--to", tmp_path / "model", expect=2).stderr
    assert "already holds a run" in uniorch("train", job, "--output", output, expect=2).stderr
    assert read_metrics(output) == metrics


def test_two_nodes_with_unequal_worker_counts_match_one_process_over_tcp(tmp_path):
    nodes = [{"name": "a", "devices": [{"chip": "cpu"}]}, {"name": "b", "devices": [{"chip": "cpu", "count": 2}]}]
    shares = {"b/1": 5, "a/0": 2, "b/0": 1}
    layout = [{"samples": count, "stages": [{"layers": 4, "devices": [name]}]} for name, count in shares.items()]
    settings = job_settings(tmp_path, steps=10, layout=layout)
    job, cluster = write_json(tmp_path / "job.json", settings), write_json(tmp_path / "cluster.json", {"nodes": nodes})
    uniorch("train", job, "--cluster", cluster, "--output", tmp_path / "out")
    assert_same_curve(read_metrics(tmp_path / "out"), train_plainly(settings)[1])
    assert [each["host"] for each in read_status(tmp_path / "out")["workers"]] == ["a", "b", "b"]


def test_ctrl_c_saves_leaves_no_process_and_resumes(tmp_path):
    settings, output = job_settings(tmp_path, **LONG_RUN), tmp_path / "out"
    with started(
        *train_command(tmp_path, settings, {}, {"throttle": 0.5}), env={"UNIORCH_THROTTLE": "duty"}
    ) as process:
        wait_for(lambda: read_metrics(output))
        family = descendants(process)
        listeners = [
            c for p in [psutil.Process(process.pid), *family] for c in p.net_connections() if c.status == "LISTEN"
        ]
        assert len(listeners) >= 5
        assert {each.laddr.ip.removeprefix("::ffff:") for each in listeners} == {"127.0.0.1"}
        assert "another job is writing" in uniorch(*train_command(tmp_path, settings), "--resume", expect=2).stderr
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 1
        shown = process.stdout.read()
    done = len(read_metrics(output))
    assert f"step {done} is saved" in shown
    assert "Traceback" not in shown
    assert not alive(family)
    assert read_status(output)["state"] == "cancelled"
    settings |= {"steps": done + 3, "layout": None}
    uniorch(*train_command(tmp_path, settings, {}), "--resume")
    assert_same_curve(read_metrics(output), train_plainly(settings)[1])


def test_t11_a_kill_during_a_save_names_the_rank_and_the_run_resumes(tmp_path):
    settings = job_settings(tmp_path, checkpoint_every=1, scheduling={"retries": 0}, **LONG_RUN)
    output = OutputFolder(tmp_path / "out")
    with started(*train_command(tmp_path, settings)) as process:
        wait_for(output.checkpoint_steps)
        family, victim = descendants(process), psutil.Process(read_status(output.path)["workers"][1]["pid"])
        while True:
            victim.suspend()
            wait_for(lambda: victim.status() == psutil.STATUS_STOPPED)
            if any(".distcp" in file.path for file in victim.open_files()):
                break
            victim.resume()
            signal.sigtimedwait([], 0.003)
        victim.kill()
        assert process.wait(60) == 1
        shown = process.stdout.read()
    assert "rank 1 was ended by signal 9" in shown
    assert "Traceback" not in shown
    assert not alive(family)
    assert read_status(output.path)["state"] == "failed"
    assert output.checkpoint_steps()[-1] == len(read_metrics(output.path)) - 1
    settings |= {"steps": output.checkpoint_steps()[-1] + 3, "layout": None}
    uniorch(*train_command(tmp_path, settings, {}), "--resume")
    assert_same_curve(read_metrics(output.path), train_plainly(settings)[1])


def test_a_bad_row_deep_in_the_file_stops_the_job_before_training_and_a_retry_works(tmp_path):
    rows = [{"input_ids": list(range(200))}] * 4000
    settings = job_settings(tmp_path, rows=[*rows, {"input_ids": "oops"}], steps=1)
    result = uniorch(*train_command(tmp_path, settings), expect=2)
    assert result.stderr.count("\n") == 1
    assert "data.jsonl:4001: input_ids" in result.stderr
    assert not read_metrics(tmp_path / "out")
    write_rows(tmp_path / "data.jsonl", rows[:8])
    assert "8 of 8 rows were cut" in uniorch(*train_command(tmp_path, settings, {})).stdout


@pytest.mark.parametrize(
    ("change", "device", "message"),
    [
        ({"data": "missing.txt"}, {}, "job.json: data: there is no file"),
        ({"setps": 3}, {}, "setps: unknown key; did you mean 'steps'?"),
        ({"steps": "many"}, {}, "steps: should be a valid integer"),
        ({"model": "."}, {}, "holds no config.json"),
        ({"model": "nobody/nothing"}, {}, "model: 'nobody/nothing' is not a folder"),
        ({}, {"memory_gb": 0.1}, "model: the model does not fit in memory: local/0 needs"),
        ({"layout": [replica(8, (4, 5))]}, {}, "layout[0].stages[0].devices: there is no device 'local/5'"),
        ({}, {"chip": "h100"}, "this machine is none of these nodes"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(tmp_path, change, device, message):
    command = train_command(tmp_path, {**job_settings(tmp_path), **change}, device)
    result = uniorch(*command, expect=2, env={"HF_HUB_OFFLINE": "1"})
    assert message in result.stderr
    assert result.stderr.count("\n") == 1
    assert not (tmp_path / "out").exists()


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    command = train_command(tmp_path, job_settings(tmp_path))
    assert "no run to resume" in uniorch(*command, "--resume", expect=2).stderr
    (tmp_path / "out").mkdir()
    (tmp_path / "out/thesis.tex").write_text("mine")
    assert "already holds other files" in uniorch(*command, expect=2).stderr
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["thesis.tex"]


def test_a_fault_in_the_users_code_is_shown_first(tmp_path):
    with started(*train_command(tmp_path, task_settings(broken=True))) as process:
        shown = process.communicate(timeout=120)[0]
    assert process.returncode == 1
    assert "tasks.py" in shown
    assert shown.splitlines()[-1].endswith("ZeroDivisionError: a fault in the user's code")


def test_a_saved_plan_runs_under_plain_torchrun_on_two_nodes(tmp_path, unused_tcp_port, capfd):
    settings = job_settings(tmp_path, layout=[replica(5, (1, 0), (3, 1)), replica(3, (4, 2))])
    _, job, _, cluster, *_ = train_command(tmp_path, settings, {"count": 3})
    (plan := tmp_path / "plan.json").write_text(uniorch("plan", job, "--cluster", cluster, "--json").stdout)
    meeting = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={unused_tcp_port}"]
    worker = ["-m", "uniorch.train.worker", "--plan", plan, "--output", tmp_path / "out"]
    nodes = [
        subprocess.Popen(
            [
                sys.executable,
                "-m",
                "torch.distributed.run",
                *meeting,
                f"--node-rank={rank}",
                f"--nproc-per-node={count}",
                *worker,
            ]
        )
        for rank, count in enumerate([2, 1])
    ]
    try:
        assert [node.wait(200) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert capfd.readouterr().out.count("step 1  loss ") == 1
    assert_same_curve(read_metrics(tmp_path / "out"), train_plainly(settings)[1])


def test_smollm2_trains_on_an_uneven_pipeline_and_resumes_on_one_device(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = AutoTokenizer.from_pretrained(need_model(name))
    texts = ["A list is a mutable sequence.", "The for statement iterates over the elements of a sequence."] * 2
    rows = [{"input_ids": tokenizer.encode(text)} for text in texts]
    optimizer = {"name": "sgd", "lr": 0.002, "momentum": 0.9}
    settings = job_settings(tmp_path, model=name, rows=rows, global_batch_size=4, steps=4, optimizer=optimizer)
    uniorch(*train_command(tmp_path, {**settings, "steps": 2, "layout": [replica(4, (21, 0), (9, 1))]}))
    uniorch(*train_command(tmp_path, settings, {}), "--resume")
    model, expected = train_plainly(settings)
    assert_same_curve(read_metrics(tmp_path / "out"), expected)
    assert_same_weights(exported_model(tmp_path / "out"), model)
    assert AutoTokenizer.from_pretrained(tmp_path / "out-export").chat_template == tokenizer.chat_template


def test_doctor_verifies_this_machine(tmp_path):
    checks = json.loads(uniorch("doctor", "--json").stdout)["checks"]
    results = {check["check"]: check["result"] for check in checks}
    assert [results[name] for name in ("torch", "device local/0", "all-reduce over tcp")] == ["ok"] * 3
    assert "shared memory" in results


def test_doctor_gives_a_remedy_for_each_failure(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudart is missing')")
    checks = json.loads(uniorch("doctor", "--json", expect=1, env={"PYTHONPATH": str(tmp_path)}).stdout)["checks"]
    failed = [check for check in checks if check["result"] == "failed"]
    assert len(failed) == 2
    assert all(check["remedy"] and "libcudart is missing" in check["detail"] for check in failed)
