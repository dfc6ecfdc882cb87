"""Starting, throttling and cleaning up after real processes."""

import asyncio
import os
import signal
import sys

import psutil
import pytest

from tests.needs import need_root
from tests.support.commands import alive
from tests.support.tasks import STUBBORN
from uniorch.core.host import cgroups
from uniorch.hal.processes import MAX_LOG_LINE_BYTES, ProcessTree

SPINNER = """
import time
from uniorch.train.agent_link import AgentLink
link = AgentLink(); link.join(0); link.ready(0)
time.sleep(0.5)
wall, used = time.monotonic(), time.process_time()
while time.monotonic() - wall < 1.5: pass
print((time.process_time() - used) / (time.monotonic() - wall), "uniorch-" in open("/proc/self/cgroup").read())
"""


async def start(script, *arguments, throttles=None, environment=None):
    logs = []
    tree = ProcessTree(throttles or {}, lambda _: None, logs.append)
    await tree.start([sys.executable, "-c", script, *map(str, arguments)], environment or {})
    return tree, logs


async def daemon_in(path):
    while not (path.exists() and path.read_text().endswith("\n")):
        await asyncio.sleep(0.02)
    return psutil.Process(int(path.read_text()))


@pytest.mark.parametrize("method", ["duty", "cgroup"])
async def test_a_throttle_really_slows_the_process(method):
    if method == "cgroup":
        need_root()
    groups = set(cgroups.own_group("cpu").glob("uniorch-*"))
    tree, logs = await start(SPINNER, throttles={0: 0.2}, environment={"UNIORCH_THROTTLE": method})
    assert await tree.wait() == 0
    share, in_group = logs[0].split()
    assert 0 < float(share) < 0.27
    assert in_group == str(method == "cgroup")
    assert set(cgroups.own_group("cpu").glob("uniorch-*")) <= groups


async def test_logs_and_status_arrive_and_the_folder_goes():
    tree, logs = await start("import sys; print('a'); sys.stderr.buffer.write(b'\\xff\\n' + b'x' * 50000); exit(5)")
    assert await tree.wait() == 5
    assert logs[:2] == ["a", "\ufffd"]
    assert "".join(logs[2:]) == "x" * 50000
    assert max(map(len, logs)) <= 2 * MAX_LOG_LINE_BYTES
    assert not tree.folder.exists()


async def test_workers_do_not_inherit_the_token(monkeypatch):
    monkeypatch.setenv("UNIORCH_TOKEN", "secret")
    tree, logs = await start("import os; print(os.environ.get('UNIORCH_TOKEN'))")
    await tree.wait()
    assert logs == ["None"]


@pytest.mark.parametrize("ending", ["the command exits", "it is stopped", "the keeper is killed"])
async def test_p1_a_daemon_that_ignores_sigterm_does_not_outlive_its_job(tmp_path, ending):
    linger = 0.3 if ending == "the command exits" else 300
    script = (
        f"import subprocess, sys, time; subprocess.run([sys.executable, '-c', *sys.argv[1:]]); time.sleep({linger})"
    )
    tree, _ = await start(script, STUBBORN, tmp_path / "pid")
    daemon = await daemon_in(tmp_path / "pid")
    if ending == "it is stopped":
        tree.stop()
    elif ending == "the keeper is killed":
        os.kill(tree._keeper.pid, signal.SIGKILL)
    await tree.wait()
    assert not alive([daemon])
