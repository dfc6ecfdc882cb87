"""The services as separate processes on loopback, for the benchmarks that time them."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil


@contextmanager
def service(name, state, *options):
    command = [Path(sys.executable).with_name("uniorch"), "serve", name, "--state", state.path, *options]
    quiet = subprocess.DEVNULL
    with subprocess.Popen([*command, "--listen", "127.0.0.1:0"], stdout=quiet, stderr=quiet) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            process.terminate()
