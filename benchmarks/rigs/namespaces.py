"""Two hosts on one machine: network namespaces joined by a veth pair, which may be slowed down."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str
    interface: str = "wire"

    def command(self, *words: str) -> list[str]:
        return ["ip", "netns", "exec", self.namespace, *words]

    def run(self, line: str) -> None:
        subprocess.run(self.command(*line.split()), check=True)


def available() -> bool:
    return os.geteuid() == 0 and bool(shutil.which("ip") and shutil.which("tc"))


@contextlib.contextmanager
def two_hosts(megabits_per_second: int | None = None) -> Iterator[tuple[Host, Host]]:
    first, second = hosts = tuple(Host(f"tccl-{os.getpid()}-{i}", f"10.77.0.{i + 1}") for i in range(2))
    with contextlib.ExitStack() as cleanup:
        for host in hosts:
            subprocess.run(["ip", "netns", "add", host.namespace], check=True)
            cleanup.callback(subprocess.run, ["ip", "netns", "delete", host.namespace], check=True)
        first.run(f"ip link add {first.interface} type veth peer name {second.interface} netns {second.namespace}")
        for host in hosts:
            host.run(f"ip address add {host.address}/24 dev {host.interface}")
            host.run(f"ip link set {host.interface} up")
            host.run("ip link set lo up")
            if megabits_per_second:
                shaper = f"tbf rate {megabits_per_second}mbit burst 128kb latency 50ms"
                host.run(f"tc qdisc add dev {host.interface} root {shaper}")
        yield first, second
