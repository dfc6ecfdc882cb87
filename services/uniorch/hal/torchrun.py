"""The command line that starts a node's ranks of a script."""

from __future__ import annotations

import socket
import sys
from pathlib import Path


def torchrun_command(
    module: str,
    workers: int,
    address: str,
    port: int,
    store: socket.socket | None,
    folder: Path,
    *,
    nodes: int = 1,
    node_rank: int = 0,
    python: str = sys.executable,
) -> list[str]:
    """The ranks meet at ``address`` and ``port``. The first node passes the ``store`` socket that listens there."""
    return [
        *(python, "-m", "uniorch.train.torchrun", str(store.fileno() if store else -1)),
        f"--nnodes={nodes}",
        f"--node-rank={node_rank}",
        f"--nproc-per-node={workers}",
        f"--master-addr={address}",
        f"--master-port={port}",
        f"--log-dir={folder}",
        "--max-restarts=0",
        *("--module", module),
    ]
