"""A made-up fleet of 4,096 devices and 3,000 jobs, for the stand-in to report."""

import math
import time

from uniorch.v1 import hhem_pb2 as pb
from uniorch.v1.progress_pb2 import StepReport
from uniorch.v1.tccl_pb2 import Link

MARKUP = "<img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>$(id)`id`&amp;"
CHIPS = [("h100", "nvidia"), ("ascend-910b3", "ascend"), ("mi300x", "rocm"), ("dcu-k100-ai", "rocm")]


def fill(hhem):
    for number in range(512):
        chip, backend = CHIPS[number // 128]
        ids, held = [f"node-{number}/{index}" for index in range(8)], number % 9
        node = pb.NodeStatus(name=f"node-{number}", state="STATE_READY")
        for index, device in enumerate(ids):
            node.devices.add(id=device, chip=chip, backend=backend, memory_bytes=64 << 30, load=0.9 * (index < held))
        node.holders.extend(pb.Holder(device=device, team="vision", job_id="job-0") for device in ids[:held])
        hhem.nodes.append(node)
        for step in (1, 2, 16, 128):
            peer, speed = f"node-{(number + step) % 512}", 1e9 if number == 300 else 25e9
            hhem.links.append(Link(host_a=node.name, host_b=peer, bytes_per_second=speed, latency_seconds=2e-5))
    hhem.nodes[77].devices[3].problem = hhem.nodes[200].reason = MARKUP
    hhem.nodes[200].state = pb.NodeStatus.STATE_DRAINING
    hhem.nodes[400].state = pb.NodeStatus.STATE_DOWN

    for number in range(3000):
        job = pb.JobStatus(id=f"job-{number}", name=f"sweep-{number}", team="vision", user="ann", steps=1000)
        job.submitted_at = time.time() - 4000 + number
        if number < 200:
            job.MergeFrom(pb.JobStatus(state="STATE_RUNNING", step=300, started_at=job.submitted_at, devices=["a/0"]))
        else:
            job.MergeFrom(pb.JobStatus(state="STATE_QUEUED", reason="needs 8 h100, and 3 are free"))
        hhem.jobs.append(job)
    hhem.jobs[0].name = hhem.jobs[200].reason = hhem.jobs[0].error = MARKUP
    hhem.jobs[0].interruptions.add(cause=MARKUP, step=7, action="went on", seconds=0.4)
    hhem.problems = [pb.Problem(kind="disk", text="its disk is nearly full")]
    for number in range(64):
        stages = [{"layers": 16, "devices": [f"node-{number}/{2 * k + i}" for i in range(2)]} for k in range(4)]
        hhem.jobs[0].plan.replicas.add(samples=8, stages=stages)
    hhem.steps = [
        StepReport(step=step, loss=math.nan if step == 9 else 2 + 40 / (step + 5), step_seconds=1 + step % 7 / 50)
        for step in range(1, 301)
    ]
