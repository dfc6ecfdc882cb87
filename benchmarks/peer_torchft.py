"""The peer of the recovery benchmark: two replicas under torchft, each of which is started again when it dies.

torchft listens on every interface, so this must run in a network namespace of its own.
"""

import json
import os
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

REPLICAS = 2
# torchft's own default is 5 s. Its heartbeats come every 0.1 s.
HEARTBEAT_TIMEOUT_MS = 1000
MICROBATCH_SIZE = 4


def replica(job, output, index, lighthouse):
    import torch
    import torchft
    from transformers import AutoModelForCausalLM

    rows = torch.tensor([json.loads(line)["input_ids"] for line in Path(job["data"]).read_text().splitlines()])
    batches = rows.split(job["global_batch_size"])
    model = AutoModelForCausalLM.from_pretrained(job["model"]).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.0, fused=True)
    gradients = torch.zeros(model.num_parameters())
    sizes = [each.numel() for each in model.parameters()]
    for parameter, gradient in zip(model.parameters(), gradients.split(sizes), strict=True):
        parameter.grad = gradient.view_as(parameter)
    store = torch.distributed.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timedelta(seconds=30)),
        load_state_dict=lambda state: (model.load_state_dict(state[0]), optimizer.load_state_dict(state[1])),
        state_dict=lambda: (model.state_dict(), optimizer.state_dict()),
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr="localhost",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=f"replica{index}",
    )
    previous = time.perf_counter()
    while True:
        manager.start_quorum()
        gradients.zero_()
        own = batches[manager.current_step() % len(batches)].chunk(REPLICAS)[index]
        for ids in own.split(MICROBATCH_SIZE):
            (model(input_ids=ids, labels=ids, use_cache=False).loss * len(ids) / len(own)).backward()
        manager.allreduce(gradients).wait()
        if not manager.should_commit():
            continue
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        started, previous, present = previous, time.perf_counter(), manager.num_participants()
        if manager.participating_rank() == 0:
            row = {"step": manager.current_step(), "step_seconds": previous - started, "samples": [len(own)] * present}
            with (output / "metrics.jsonl").open("a") as metrics:
                print(json.dumps({**row, "input_tokens": own.numel() * present}), file=metrics)


def launch(job_file, output):
    """Until it is killed."""
    from torchft.coordination import LighthouseServer

    lighthouse = LighthouseServer("localhost:0", 1, 100, 10, HEARTBEAT_TIMEOUT_MS)
    workers = [None] * REPLICAS
    while True:
        for index, worker in enumerate(workers):
            if worker is None or worker.poll() is not None:
                command = [sys.executable, __file__, job_file, output, str(index), lighthouse.address()]
                workers[index] = subprocess.Popen(command)
                status = {"workers": [{"pid": each.pid} for each in workers if each]}
                (Path(output) / "status.json").write_text(json.dumps(status))
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)


if __name__ == "__main__":
    job_file, output, *place = sys.argv[1:]
    if place:
        replica(json.loads(Path(job_file).read_text()), Path(output), int(place[0]), place[1])
    else:
        launch(job_file, output)
