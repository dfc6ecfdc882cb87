"""Runs a benchmark in namespaces of its own, so that no port, mount or process of it is seen outside or outlives it."""

import os
import socket
import subprocess
import sys

from benchmarks.rigs import namespaces

MARK = "UNIORCH_BENCHMARK_ENCLOSED"
UNSHARE = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
# As the first process of its namespace, the shell collects the orphans.
REAPER = ["bash", "-c", '"$@"; exit $?', "bash"]


def enclose():
    """Starts this program again inside, and returns only there."""
    if not namespaces.available():
        raise SystemExit("this needs root and iproute2")
    if MARK not in os.environ:
        os.execvpe(UNSHARE[0], [*UNSHARE, *REAPER, sys.executable, *sys.orig_argv[1:]], os.environ | {MARK: "1"})
    socket.sethostname("localhost")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
