"""torchrun for an agent's scripts: ``python -m uniorch.train.torchrun STORE_FD TORCHRUN_ARGUMENTS...``.

Left to itself, torchrun opens its rendezvous store on every interface, and on a port that had to be chosen before it
started. Here the store is opened first, on a socket that the agent has bound, and torchrun then shares it.
"""

from __future__ import annotations

import logging
import os
import signal
import sys
from dataclasses import replace

from uniorch.core.host.gc_freeze import gc_frozen_imports
from uniorch.core.worker_protocol import REPORTED, explain_exit
from uniorch.train.agent_link import AgentLink


def main(store_descriptor: int, arguments: list[str]) -> int:
    with gc_frozen_imports():
        import torch
        import torch.distributed as dist
        from torch.distributed import run
        from torch.distributed.elastic.multiprocessing.api import SignalException
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    logging.disable(logging.ERROR)
    options = run.parse_args(arguments)
    stores = []
    if store_descriptor >= 0:
        stores.append(
            dist.TCPStore(
                options.master_addr,
                options.master_port,
                is_master=True,
                wait_for_workers=False,
                multi_tenant=True,
                master_listen_fd=store_descriptor,
                use_libuv=torch.__version__ >= "2.8",  # In older releases that server may refuse a socket.
            )
        )
    try:
        run.run(options)
    except SignalException:
        return 1
    except ChildFailedError as error:
        link = AgentLink()
        # torchrun itself sends SIGTERM to the ranks that outlive a failed one.
        for rank, failure in sorted(error.failures.items(), key=lambda item: item[1].exitcode == -signal.SIGTERM):
            status = failure.exitcode
            secondary = status in (REPORTED, -signal.SIGTERM)
            link.send(replace(explain_exit(f"rank {rank}", status), secondary=secondary, blamed=(rank,)))
        return 1
    return 0


if __name__ == "__main__":
    os._exit(main(int(sys.argv[1]), sys.argv[2:]))  # Unloading torch in an orderly way takes half a second.
