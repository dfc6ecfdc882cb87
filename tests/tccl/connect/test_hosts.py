"""C6, C7 and C8: addresses between real network namespaces, and what happens to /dev/shm."""

import ctypes
import functools
import logging
import os
import shutil
import subprocess
import time

import pytest
import torch
import torch.distributed as dist

import uniorch.tccl.torch as tccl
from benchmarks.rigs import namespaces
from tests.needs import need, need_root
from tests.support.ranks import PROCESSES
from tests.tccl.job import Job, attempt, receive, summed
from uniorch.builtin.transports import shm
from uniorch.core.host import network
from uniorch.tccl.errors import SettingError

CLONE_NEWNET = 0x40000000


@pytest.fixture(scope="module")
def hosts():
    """Joined at 100 Mbit/s. Each also has a second, fast wire, and before both an interface that leads nowhere."""
    need(namespaces.available(), "needs root and iproute2")
    with namespaces.two_hosts(megabits_per_second=100) as (first, second):
        first.run(f"ip link add fast type veth peer name fast netns {second.namespace}")
        for index, host in enumerate((first, second), 1):
            host.run("ip link add aaa type bridge")
            for interface, address in (("aaa", "10.1.0.1"), ("fast", f"10.78.0.{index}")):
                host.run(f"ip address add {address}/24 dev {interface}")
                host.run(f"ip link set {interface} up")
        yield first, second


def enter(hosts, interface, rank):
    with open(f"/run/netns/{hosts[rank % 2].namespace}") as namespace:  # noqa: PTH123
        assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
    os.environ[network.INTERFACE_SETTING] = interface


def look_around(rank):
    dist.barrier()
    before = tccl.status()
    assert summed(250_000)
    dist.barrier()
    status = tccl.status()
    far = [peer for peer, name in status.transports.items() if name == "tcp"]
    crossed_bytes = sum(status.bytes_sent_to.get(peer, 0) - before.bytes_sent_to.get(peer, 0) for peer in far)
    crossed_bytes += status.counters.get("bytes_saved", 0) - before.counters.get("bytes_saved", 0)
    return status.topology, status.transports, crossed_bytes, status.counters.get("bytes_saved", 0)


def test_c6_ranks_use_the_interface_that_reaches_the_head_measure_it_and_cross_it_once(hosts):
    results = Job(4, prepare=functools.partial(enter, hosts, ""), head=hosts[0].address).run(look_around)
    topology, transports, _, saved_bytes = results[0]
    assert all(result[0] == topology for result in results)
    assert [rank.address for rank in topology.ranks] == [host.address for host in hosts] * 2
    assert transports == {1: "tcp", 2: "shm", 3: "tcp"}
    assert topology.ring == (0, 2, 1, 3)
    assert 2e6 < topology.links[0].bytes_per_second < 25e6 and saved_bytes > 0
    # Each host sends the tensor's megabyte once, and its two ranks share that work.
    assert [result[2] for result in results] == pytest.approx([500_000] * 4, rel=0.05)


def test_c6_one_setting_overrides_the_interface(hosts):
    results = Job(2, prepare=functools.partial(enter, hosts, "fast"), head=hosts[0].address).run(look_around)
    assert [rank.address for rank in results[0][0].ranks] == ["10.78.0.1", "10.78.0.2"]


def test_c6_a_wrong_interface_fails_the_start_and_names_the_setting(hosts):
    job = Job(2, prepare=functools.partial(enter, hosts, "aaa"), head=hosts[0].address)
    for failure in job.outcomes(look_around):
        assert "rank 0 cannot use its link to rank 1" in failure.message
        assert network.INTERFACE_SETTING in failure.message


def lose_the_connection_silently(rank):
    assert summed()
    if rank == 0:
        connection = dist.group.WORLD.context.engine.peers[1].link._socket
        theirs, port = connection.getpeername()[1], connection.getsockname()[1]
        rules = "add table inet hole; add chain inet hole in { type filter hook input priority 0; }; "
        rules += f"add rule inet hole in tcp sport {theirs} tcp dport {port} drop"
        subprocess.run(["nft", rules], check=True)
    return summed() and summed(), tccl.status().counters["reconnections"]


def test_a_connection_that_goes_silent_is_replaced_within_the_deadline(hosts):
    need(shutil.which("nft"), "needs nftables")
    job = Job(2, prepare=functools.partial(enter, hosts, ""), head=hosts[0].address, timeout_seconds=16)
    assert job.run(lose_the_connection_silently) == [(True, 1)] * 2


def lose_the_wire(rank):
    assert summed()
    dist.barrier()
    if rank == 0:
        subprocess.run(["ip", "link", "set", "fast", "down"], check=True)
    return attempt(summed)


def test_a_cut_wire_fails_a_call_long_before_its_deadline(hosts):
    job = Job(2, {"cut_seconds": "1"}, prepare=functools.partial(enter, hosts, "fast"), head=hosts[0].address)
    try:
        failures = job.outcomes(lose_the_wire)
    finally:
        hosts[0].run("ip link set fast up")
    for rank, failure in enumerate(failures):
        assert f"rank {1 - rank} is cut off from rank {rank}" in failure.message and failure.seconds < 60


def resolve_the_head_to_loopback(hosts, rank):
    enter(hosts, "", rank)
    find = network.advertised_address
    if rank == 0:
        network.advertised_address = lambda host: find("127.0.1.1" if host == hosts[0].address else host)


def test_c6_a_head_whose_name_is_loopback_there_is_still_reached(hosts):
    job = Job(2, prepare=functools.partial(resolve_the_head_to_loopback, hosts), head=hosts[0].address)
    assert job.run(look_around)[1][0].ranks[0].address == hosts[0].address


def test_c6_the_setting_takes_a_name_or_an_address_and_refuses_the_rest(monkeypatch):
    monkeypatch.delenv(network.INTERFACE_SETTING, raising=False)
    assert network.advertised_address("localhost") == "127.0.0.1"
    monkeypatch.setenv(network.INTERFACE_SETTING, "127.0.0.1")
    assert network.advertised_address("unused") == "127.0.0.1"
    monkeypatch.setenv(network.INTERFACE_SETTING, "nonesuch0")
    with pytest.raises(SettingError, match="UNIORCH_INTERFACE=nonesuch0"):
        network.advertised_address("localhost")


@pytest.fixture
def small_shm(tmp_path):
    """A /dev/shm of 64 MB, as in a container."""
    need_root()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", tmp_path], check=True)
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


warnings = []


def use_folder(folder, rank):
    shm.FOLDER = str(folder)
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("uniorch").addHandler(handler)


def sum_more_than_fits(rank):
    assert summed(20_000_000)
    return set(tccl.status().transports.values()), warnings


def test_c7_a_container_s_shm_is_enough_for_any_tensor(small_shm):
    assert Job(3, prepare=functools.partial(use_folder, small_shm)).run(sum_more_than_fits) == [({"shm"}, [])] * 3


def test_c7_a_full_shm_means_tcp_and_one_warning(small_shm):
    (small_shm / "someone else's").write_bytes(bytes(63 << 20))
    results = Job(3, prepare=functools.partial(use_folder, small_shm)).run(sum_more_than_fits)
    assert [transports for transports, _ in results] == [{"tcp"}] * 3
    (warning,) = [warning for _, found in results for warning in found]
    assert "falls back to TCP" in warning and "--shm-size" in warning
    forced = Job(2, {"transport": "shm"}, prepare=functools.partial(use_folder, small_shm))
    assert all("--shm-size" in failure.message for failure in forced.outcomes(sum_more_than_fits))


def fill_and_sum(rank, folder):
    dist.barrier()
    if rank == 0:
        (folder / "someone else's").write_bytes(bytes(shutil.disk_usage(folder).free - (600 << 10)))
    dist.barrier()
    return sum_more_than_fits(rank)


def test_c7_a_shm_that_fills_up_later_means_sockets_and_one_warning(small_shm):
    results = Job(3, prepare=functools.partial(use_folder, small_shm)).run(fill_and_sum, small_shm)
    (warning,) = [warning for _, found in results for warning in found]
    assert "falls back to sockets" in warning and "--shm-size" in warning


def sum_when_told(rank, ready, go):
    assert summed()
    ready.wait()
    go.wait()
    return summed()


def sum_for_ever(rank, running):
    tensor = torch.zeros(1_000_000)
    while True:
        dist.all_reduce(tensor)
        running.set()


def settled_usage(folder, expected):
    deadline = time.monotonic() + 30
    while not expected(used := shutil.disk_usage(folder).used) and time.monotonic() < deadline:
        time.sleep(0.005)
    return used


def test_c8_twenty_kills_leave_nothing_and_spare_another_job(small_shm):
    job, go = Job(2, prepare=functools.partial(use_folder, small_shm)), PROCESSES.Event()
    ready = PROCESSES.Barrier(3)
    with job.start(sum_when_told, ready, go) as survivors:
        ready.wait(120)
        theirs = shutil.disk_usage(small_shm).used
        assert 0 < theirs <= 8 << 20
        for turn in range(20):
            running = PROCESSES.Event()
            with job.start(sum_for_ever, running):  # Leaving the block sends SIGKILL.
                assert settled_usage(small_shm, lambda used: used > theirs) > theirs
                if turn % 2:  # The others die while they are still connecting.
                    assert running.wait(60)
            assert settled_usage(small_shm, lambda used: used == theirs) == theirs
        go.set()
        assert [receive(pipe) for _, pipe in survivors] == [True, True]
    assert settled_usage(small_shm, lambda used: not used) == 0
    assert not list(small_shm.iterdir())
