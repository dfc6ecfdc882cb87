"""A short run of the campaign of faults, on replicas that are pipelines."""

import subprocess
import sys
from pathlib import Path

from benchmarks.rigs import namespaces
from tests.needs import need

KINDS = ("kill_two_workers", "fill_disk", "kill_worker_without_head", "damage_checkpoint")


def test_a_language_model_under_mixed_faults_ends_as_on_one_device(tmp_path):
    need(namespaces.available(), "needs root and iproute2")
    command = [sys.executable, "-m", "benchmarks.campaign", "--layouts", "pipelines", "--folder", tmp_path]
    run = subprocess.run(
        [*command, "--kinds", *KINDS], cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False
    )
    assert run.returncode == 0, run.stdout + run.stderr
    log = (tmp_path / "pipelines/pipelines.log").read_text()
    assert "no step is lost" in log
    assert "went back to the checkpoint" in log
