"""What torchrun starts for each rank of a script: ``python -m uniorch.hal.rank RANKS_FILE``.

torchrun gives all of a node's ranks one command and one environment. This process becomes its own rank's command, in
its own vendor's interpreter and environment. It imports nothing that takes time.
"""

from __future__ import annotations

import json
import os
import signal
import socket
import sys
from contextlib import suppress

from uniorch.core.host.parentage import die_with_parent

CANNOT_RUN = 127


def main(ranks_file: str) -> int:
    die_with_parent()  # torchrun in turn dies with its keeper.
    with open(ranks_file) as file:  # noqa: PTH123
        own = json.load(file)[int(os.environ["LOCAL_RANK"])]
    with socket.socket(socket.AF_UNIX) as agent:  # A user's script does not know the agent.
        agent.connect(own["announce"])
        for kind in ("ready", "hello"):
            message = {"kind": kind, "rank": int(os.environ["RANK"]), "pid": os.getpid()}
            agent.sendall(json.dumps(message).encode() + b"\n")
        agent.recv(1)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that.
        signal.signal(number, signal.SIG_DFL)
    if cores := own.get("cores"):
        with suppress(OSError):  # The job's control group may have lost them meanwhile.
            os.sched_setaffinity(0, cores)
    try:
        os.chdir(own["folder"])
        os.execvpe(own["command"][0], own["command"], {**os.environ, "PWD": own["folder"], **own["environment"]})
    except OSError as error:
        print(f"{own['command'][0]}: {error.strerror}", file=sys.stderr)
    return CANNOT_RUN


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
