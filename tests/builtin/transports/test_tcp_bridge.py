"""The TCP bridge under damage: never a wrong sum."""

import functools
import socket
import time
from collections import Counter

import psutil
import pytest
import torch
import torch.distributed as dist

import uniorch.tccl.torch as tccl
from tests.builtin.transports.proxy import Proxy
from tests.tccl.job import Job, attempt, group_with_deadline, on_hosts, summed
from uniorch.tccl.connect import handshake, probe
from uniorch.tccl.errors import TcclError

proxies = []


def through_proxy(harm, every_bytes, rank):
    proxies.append(Proxy(harm, every_bytes))
    socket.create_connection = proxies[0].create_connection


def many_sums(rank, count, repeats):
    assert all(summed(count) for _ in range(repeats))
    for root in range(dist.get_world_size()):
        tensor = torch.arange(count) * (rank == root)
        dist.broadcast(tensor, root)
        assert torch.equal(tensor, torch.arange(count))
        tensor.zero_()  # A frame that is sent again must not read memory that the caller has got back.
    return Counter(tccl.status().counters, harmed=proxies[0].done)


@pytest.mark.parametrize(
    ("harm", "settings", "every_bytes", "count", "repeats"),
    [
        ("flip", {}, 2_000_000, 1_000_000, 8),
        ("flip", {}, 40_000, 5, 1500),
        ("flip", {"compression": "on"}, 300_000, 500_000, 8),
        ("cut", {"crc": "off"}, 2_000_000, 1_000_000, 8),
    ],
    ids=["flipped payloads", "flipped headers", "flipped zstd", "dropped connections"],
)
def test_sums_stay_right_through_a_harmful_proxy(harm, settings, every_bytes, count, repeats):
    job = Job(3, {"transport": "tcp", **settings}, prepare=functools.partial(through_proxy, harm, every_bytes))
    counters = sum(job.run(many_sums, count, repeats), Counter())
    assert counters["harmed"] >= 5 and counters["reconnections"] >= 5 and counters["frames_resent"] > 0
    assert (counters["corrupt_frames"] > 0) == (harm == "flip")


def many_averages(rank):
    size = dist.get_world_size()
    for count in [30_000, 1_000_000] * 6:
        tensor = torch.arange(count).float() * size + rank * size
        dist.all_reduce(tensor, dist.ReduceOp.AVG)
        assert torch.equal(tensor, torch.arange(count).float() * size + sum(range(size)))
    return proxies[0].done


def test_averages_stay_right_when_the_tree_s_and_the_ring_s_frames_are_sent_again():
    job = Job(4, topology=on_hosts("abcd"), prepare=functools.partial(through_proxy, "flip", 700_000))
    assert sum(job.run(many_averages)) >= 5


def hopeless(rank):
    group = group_with_deadline(2)
    proxies[0].every_bytes, proxies[0].left = 5_000, 10**9
    return attempt(lambda: [summed(3_000_000, group) for _ in range(20)])


def test_a_link_that_damages_every_frame_fails_by_the_deadline_and_says_so():
    job = Job(2, {"transport": "tcp"}, prepare=functools.partial(through_proxy, "flip", 3_000_000))
    messages = [failure.message for failure in job.outcomes(hopeless)]
    assert all("made no progress" in message for message in messages), messages
    assert any("corrupt frames" in message for message in messages), messages


def meet_strangers(rank):
    listening = [each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN]
    assert [address.ip for address in listening] == ["127.0.0.1"]
    with socket.create_connection(listening[0]) as silent, socket.create_connection(listening[0]) as noisy:
        noisy.sendall(b"GET / HTTP/1.1\r\n" * 8)
        with socket.create_connection(listening[0]) as guessing, pytest.raises(handshake.HandshakeError):
            handshake.introduce(guessing, b"a guess", 1 - rank, time.monotonic() + 30)
        assert summed() and silent.fileno() > 0
    return tccl.status().counters.get("reconnections", 0)


def test_it_listens_on_loopback_only_and_strangers_disturb_nothing():
    assert Job(2, {"transport": "tcp"}).run(meet_strangers) == [0, 0]


def gradients_saved(rank):
    parts = [torch.randn(500_000, generator=torch.Generator().manual_seed(seed)).bfloat16() for seed in (0, 1)]
    tensor = parts[rank].clone()
    dist.all_reduce(tensor)
    assert torch.equal(tensor, parts[0] + parts[1])
    return tccl.status().counters.get("bytes_saved", 0) / tensor.nbytes


def test_compression_is_lossless_and_switches_on_only_on_a_slow_link():
    assert min(Job(2, topology=on_hosts("ab", 25e6)).run(gradients_saved)) > 0.25
    assert max(Job(2, topology=on_hosts("ab", 1.25e9)).run(gradients_saved)) == 0


def test_a_probe_measures_a_link_and_needs_the_secret():
    with probe.ProbeServer("127.0.0.1", b"secret") as server:
        latency_seconds, bytes_per_second = probe.measure_link("127.0.0.1", server.port, b"secret", 60)
        assert 0 < latency_seconds < 1 and bytes_per_second > 1e5
        with pytest.raises(TcclError, match="secret"):
            probe.measure_link("127.0.0.1", server.port, b"another", 60)


@pytest.mark.parametrize(
    ("harm", "timeout_seconds", "words"), [("flip", 60, "changed the bytes"), ("stall", 1, "did not pass its check")]
)
def test_c5_a_probe_finds_a_link_that_garbles_or_hangs(monkeypatch, harm, timeout_seconds, words):
    monkeypatch.setattr(socket, "create_connection", Proxy(harm, 30_000).create_connection)
    with probe.ProbeServer("127.0.0.1", b"secret") as server, pytest.raises(TcclError, match=words):
        probe.measure_link("127.0.0.1", server.port, b"secret", timeout_seconds)


def test_another_protocol_version_is_refused_by_name(monkeypatch):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        with monkeypatch.context() as patch:
            patch.setattr(handshake, "PROTOCOL_VERSION", 99)
            theirs.sendall(handshake._greeting(1))
        with pytest.raises(handshake.HandshakeError, match="protocol 99"):
            handshake.introduce(ours, b"secret", 0, time.monotonic() + 30)
