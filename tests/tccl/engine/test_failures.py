"""C1, C2 and C5: nothing hangs, and every error names the rank."""

import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.tccl.job import Failure, Job, attempt, group_with_deadline, on_hosts, receive, summed
from uniorch.builtin.transports.shm_link import ShmLink
from uniorch.tccl.transport import SMALL_PAYLOAD_BYTES

MANY = 400_000


def ones(count=4, dtype=torch.float32):
    return torch.ones(count, dtype=dtype)


def gather_to(root, group):
    dist.gather(ones(), [ones() for _ in range(group.size())] if group.rank() == root else None, root, group)


def exchange(count, group):
    rows = [count if other != group.rank() else 1 for other in range(group.size())]
    dist.all_to_all_single(ones(sum(rows)), ones(sum(rows)), rows, rows, group)


# What the last rank and the others call, and the words that tell the two calls apart.
MISMATCHES = [
    (lambda odd, g: dist.all_reduce(ones(), dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM, g), "op max", "op sum"),
    (lambda odd, g: dist.all_reduce(ones(5 if odd else 4), group=g), "5 x", "4 x"),
    (lambda odd, g: dist.all_reduce(ones(MANY if odd else 0), group=g), f"{MANY} x", "(0 x"),
    (
        lambda odd, g: dist.all_reduce(ones(MANY, torch.half if odd else torch.bfloat16), group=g),
        " float16",
        "bfloat16",
    ),
    (lambda odd, g: dist.broadcast(ones(), g.size() - 1 if odd else 0, g), "root 0", "broadcast"),
    (lambda odd, g: dist.broadcast(ones(MANY), 0 if odd else g.size() - 1, g), "root 0", "broadcast"),
    (lambda odd, g: dist.reduce(ones(), g.size() - 1 if odd else 0, group=g), "root 0", "reduce"),
    (lambda odd, g: gather_to(int(odd), g), "root 0", "root 1"),
    (lambda odd, g: dist.barrier(g) if odd else dist.all_reduce(ones(MANY), group=g), "barrier", "all_reduce"),
    (lambda odd, g: dist.all_reduce(ones(), group=g) if odd else dist.reduce(ones(), 0, group=g), "all_reduce", "root"),
    (lambda odd, g: exchange(3 if odd else 2, g), "all_to_all(3 x", "all_to_all(2 x"),
]


def mismatch(rank):
    odd, found = rank == dist.get_world_size() - 1, []
    for call, _, _ in MISMATCHES:
        group = group_with_deadline(60)
        found.append((attempt(call, odd, group), attempt(dist.barrier, group)))
    return found, summed()


@pytest.mark.parametrize(
    "job",
    [Job(2), Job(3, {"transport": "tcp"}), Job(4, {"library": "gloo"}), Job(5, topology=on_hosts("abcda"))],
    ids=["shm", "tcp", "gloo", "four hosts"],
)
def test_c1_mismatched_calls_raise_everywhere_and_name_both_ranks(job):
    for found, other_groups_work in job.run(mismatch):
        assert other_groups_work
        for (failure, later), (_, *words) in zip(found, MISMATCHES, strict=True):
            assert isinstance(failure, Failure), words
            assert failure.kind == later.kind == "TcclError" and failure.seconds < 10
            assert len(failure.ranks) == 2 and job.size - 1 in failure.ranks, failure
            assert all(word in failure.message for word in [*words, *(f"rank {r} called" for r in failure.ranks)]), (
                failure
            )


def send_another_type(rank):
    dist.send(ones(dtype=torch.half), 1) if rank == 0 else dist.recv(ones(dtype=torch.bfloat16), 0)


def test_c1_a_receive_of_another_type_raises_at_both_ends():
    for failure in Job(2).outcomes(send_another_type):
        assert "rank 0 called send/recv(4 x float16) but rank 1 called send/recv(4 x bfloat16)" in failure.message


def die(rank, after_fork):
    assert summed()
    if rank == 1 and after_fork and os.fork() == 0:
        time.sleep(11)
        os._exit(0)
    dist.barrier()
    if rank == 1:
        dist.all_reduce(ones(20 * MANY), async_op=True)
        os.kill(os.getpid(), signal.SIGKILL)
    return attempt(lambda: [dist.all_reduce(ones(20 * MANY)) for _ in range(2)])


@pytest.mark.parametrize(
    ("job", "after_fork"),
    [
        (Job(2), True),
        (Job(3, {"transport": "tcp"}), True),
        (Job(3, {"library": "gloo"}), False),
        (Job(5, topology=on_hosts("abcda")), False),
    ],
    ids=["shm", "tcp", "gloo", "four hosts"],
)
def test_c2_a_killed_rank_is_named_at_once_even_if_its_forked_child_lives(job, after_fork):
    for failure in job.outcomes(die, after_fork, of=[rank for rank in range(job.size) if rank != 1]):
        assert failure.ranks == (1,) and "rank 1 has exited or was killed" in failure.message
        assert failure.seconds < 10


def fork_and_go_on(rank):
    child = os.fork()
    if child == 0:
        os._exit(7 if "forked child" in attempt(dist.barrier).message else 1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), summed()


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_forked_child_is_refused_and_leaves_its_parent_s_links_alone(transport):
    assert Job(2, {"transport": transport}).run(fork_and_go_on) == [(7, True)] * 2


def stall(rank, how):
    group = group_with_deadline(3)
    assert summed(group=group)
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP) if how == "frozen" else time.sleep(60)
    return attempt(dist.all_reduce, ones(MANY), group=group)


@pytest.mark.parametrize(
    ("job", "how", "words"),
    [
        (Job(2), "frozen", "rank 1 does not answer"),
        (Job(5, topology=on_hosts("abcda")), "frozen", "rank 1 does not answer"),
        (Job(3, {"library": "gloo"}), "busy", "rank 1 is alive but has not made the matching call"),
    ],
    ids=["frozen", "frozen behind others", "busy elsewhere"],
)
def test_c2_a_stalled_rank_alone_is_named_at_the_deadline(job, how, words):
    with job.start(stall, how) as ranks:
        failures = [receive(pipe) for rank, (_, pipe) in enumerate(ranks) if rank != 1]
    assert all(failure.ranks == (1,) and words in failure.message for failure in failures), failures
    assert 2.9 < max(failure.seconds for failure in failures) < 8


def dawdle(rank):
    group = group_with_deadline(4)
    incoming = ones()
    early = dist.irecv(incoming, 1, group) if rank == 0 else None  # Its deadline starts only with the wait.
    right = []
    for _ in range(3):
        time.sleep(1.5 * rank)
        right.append(summed(group=group))
    early.wait() if rank == 0 else dist.send(ones() * 5, 0, group)
    return all(right) and (rank == 1 or incoming.tolist() == [5] * 4)


def test_c2_a_slow_rank_survives():
    with Job(2, {"transport": "tcp"}).start(dawdle) as ranks:
        (_, results), (slow, _) = ranks
        while not results.poll(0.05):
            os.kill(slow.pid, signal.SIGSTOP)
            time.sleep(0.1)
            os.kill(slow.pid, signal.SIGCONT)
        assert results.recv() is True


def leave_early(rank):
    return attempt(dist.barrier) if rank == 0 else None


def test_a_rank_that_leaves_is_told_from_one_that_died():
    assert "rank 1 has left the job" in Job(2).outcomes(leave_early)[0].message


class Alarm(Exception):
    pass


def give_up_waiting(rank):
    def ring(*_):
        raise Alarm

    tensor = ones()
    if rank == 1:
        dist.recv(ones(), 0)
        dist.all_reduce(tensor)
        return attempt(dist.barrier).message
    work = dist.all_reduce(tensor, async_op=True)
    assert "still waits for rank 1" in attempt(work.wait, timedelta(seconds=0.1)).message
    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, 0.13)
    assert attempt(work.wait).kind == "Alarm"
    dist.send(ones(), 1)
    work.wait()
    assert tensor.tolist() == [2] * 4
    dist.group.WORLD.abort()
    return attempt(dist.barrier).message


def test_a_wait_can_time_out_or_be_interrupted_and_a_group_can_be_aborted():
    assert all("rank 0 aborted" in message for message in Job(2).run(give_up_waiting))


def fail_in_a_future(rank):
    future = dist.all_reduce(ones(4 + rank), async_op=True).get_future()
    return attempt(future.wait)


def test_a_future_carries_the_error():
    assert all("mismatched calls" in failure.message for failure in Job(2).outcomes(fail_in_a_future))


def copy_zeros(rank):
    send = ShmLink.send

    def zeros(link, envelope, payload, item_bytes):
        large = len(payload) > SMALL_PAYLOAD_BYTES
        return send(link, envelope, memoryview(bytes(len(payload))) if large else payload, item_bytes)

    if rank == 2:
        ShmLink.send = zeros


def swallow_everything(rank):
    if rank == 2:
        ShmLink.send = lambda *_: True


def nothing(rank):
    return None


def test_c5_a_link_that_copies_zeros_fails_the_start():
    for failure in Job(3, prepare=copy_zeros).outcomes(nothing):
        assert "shm link from rank 2" in failure.message and "changed the values" in failure.message


def test_c5_a_link_that_hangs_fails_the_start_by_the_deadline():
    with Job(3, prepare=swallow_everything, timeout_seconds=4).start(nothing) as ranks:
        for _, pipe in ranks[:2]:
            failure = receive(pipe)
            assert "preflight" in failure.message and failure.ranks == (2,)


def never_join(rank):
    time.sleep(60 * (rank == 1))


def test_a_rank_that_never_joins_is_named():
    (failure,) = Job(2, prepare=never_join, timeout_seconds=1).outcomes(nothing, of=[0])
    assert "rank 1 did not join within 1 s" in failure.message


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (Job(2, {"transport": ["auto", "tpc"]}), "UNIORCH_TCCL_TRANSPORT=tpc is not known"),
        (Job(2, {"transport": ["shm", "tcp"]}), "UNIORCH_TCCL_TRANSPORT is shm on rank 0 but tcp on rank 1"),
        (Job(2, {"transport": "shm"}, on_hosts("ab")), "on different hosts"),
        (Job(2, {"library": "glooo"}), "did you mean 'gloo'"),
        (Job(2, {"crc": "maybe"}), "UNIORCH_TCCL_CRC=maybe"),
        (Job(2, {"bridge": "shm"}), "UNIORCH_TCCL_BRIDGE=shm"),
        (Job(2, {"secret": ["one", "another"]}), "secret"),
        (Job(2, topology=on_hosts("abc")), "3 ranks for a job of 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_setting_on_any_rank_stops_all_of_them(job, words):
    assert all(words in failure.message for failure in job.outcomes(nothing))
