"""The faults. Each is a context: entering it does the harm, and leaving it repairs what an operator would."""

import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import psutil

from benchmarks.campaign.fleet import NODES, Fleet, run
from benchmarks.rigs.progress import Progress
from uniorch.sdk import JobStatus


@dataclass(frozen=True)
class Scene:
    """``status`` is from just before the fault, and ``victim`` one of its workers."""

    fleet: Fleet
    progress: Progress
    status: JobStatus
    victim: Any
    draw: Any

    def beside(self, *workers):
        """All that share a node with these."""
        return [each for each in self.status.workers if each.host in {worker.host for worker in workers}]


def signal_each(processes, method):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            method(process)


@contextmanager
def kill_worker(scene):
    psutil.Process(scene.victim.pid).kill()
    yield [scene.victim]


@contextmanager
def kill_two_workers(scene):
    """The second dies during the recovery. It is not the other holder of any of the first one's state."""
    first, mirrors = scene.victim, scene.status.plan.mirrors
    unrelated = [w for w in scene.status.workers if w.rank not in (first.rank, mirrors[first.rank])]
    second = scene.draw.choice([worker for worker in unrelated if mirrors[worker.rank] != first.rank])
    psutil.Process(first.pid).kill()
    time.sleep(scene.draw.uniform(0, 0.5))
    psutil.Process(second.pid).kill()
    yield [first, second]


@contextmanager
def kill_agent(scene):
    scene.fleet.kill(scene.victim.host)
    yield scene.beside(scene.victim)
    scene.fleet.start(scene.victim.host)


@contextmanager
def freeze_worker(scene):
    (worker := psutil.Process(scene.victim.pid)).suspend()
    yield [scene.victim]
    signal_each([worker], psutil.Process.resume)


@contextmanager
def freeze_node(scene):
    agent = scene.fleet.processes[scene.victim.host]
    signal_each(everything := [agent, *agent.children(recursive=True)], psutil.Process.suspend)
    yield scene.beside(scene.victim)
    signal_each(everything, psutil.Process.resume)


@contextmanager
def hang_worker(scene):
    (request := scene.fleet.hangs / str(scene.victim.pid)).touch()
    yield [scene.victim]
    request.unlink()


@contextmanager
def cut_node_off(scene):
    run(f"ip link set to-{scene.victim.host} nomaster")
    yield scene.beside(scene.victim)
    run(f"ip link set to-{scene.victim.host} master switch")


@contextmanager
def cut_link(scene):
    """Between two nodes that both still reach the head. Either may be left out."""
    other = scene.status.workers[scene.status.plan.mirrors[scene.victim.rank]]
    inside = f"ip netns exec {scene.victim.host} nft"
    run(f"{inside} add table ip cut")
    for hook, side in (("input", "saddr"), ("output", "daddr")):
        run(f"{inside} add chain ip cut {hook} {{ type filter hook {hook} priority 0; }}")
        run(f"{inside} add rule ip cut {hook} ip {side} {NODES[other.host]} drop")
    yield scene.beside(scene.victim, other)
    run(f"{inside} delete table ip cut")


@contextmanager
def restart_head(scene):
    scene.fleet.kill("head")
    scene.fleet.start("head")
    yield []


@contextmanager
def kill_worker_without_head(scene):
    scene.fleet.kill("head")
    psutil.Process(scene.victim.pid).kill()
    scene.fleet.start("head")
    yield [scene.victim]


@contextmanager
def fill_disk(scene):
    """For long enough that a checkpoint falls due."""
    with suppress(OSError), (filler := scene.fleet.disk / "filler").open("wb", buffering=0) as file:
        while True:
            file.write(bytes(1 << 20))
    scene.progress.pass_time(12)
    filler.unlink()
    yield []


@contextmanager
def damage_checkpoint(scene):
    """A bit flips in the newest checkpoint, and then every worker dies, so that no copy lives."""
    checkpoints = scene.progress.output / "checkpoints"
    scene.progress.until(lambda: len([*checkpoints.glob("step-*")]) > 1)
    workers = [psutil.Process(worker.pid) for worker in scene.status.workers]
    signal_each(workers, psutil.Process.suspend)
    shard = scene.draw.choice(sorted(max(checkpoints.glob("step-*")).glob("*.distcp")))
    content = bytearray(shard.read_bytes())
    content[scene.draw.randrange(len(content))] ^= 1 << scene.draw.randrange(8)
    shard.write_bytes(content)
    signal_each(workers, psutil.Process.kill)
    yield scene.status.workers


# How many of a hundred faults are of each kind.
MIX = {
    kill_worker: 30,
    kill_two_workers: 12,
    kill_agent: 10,
    freeze_worker: 5,
    freeze_node: 4,
    hang_worker: 4,
    cut_node_off: 5,
    cut_link: 5,
    restart_head: 8,
    kill_worker_without_head: 5,
    fill_disk: 6,
    damage_checkpoint: 6,
}
