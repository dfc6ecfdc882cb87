"""One spine and two leaves as network namespaces. The spine routes between the leaves, over links with jumbo frames."""

import os
import re
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.rigs import namespaces
from tests.needs import need
from tests.support.commands import wait_for
from uniorch.core.host.namespaces import inside

ADDRESSES = {"spine": "10.0.0.1", "leaf1": "10.0.0.11", "leaf2": "10.0.0.12"}
LEAVES = ("leaf1", "leaf2")
DESCRIPTION = {
    "mtu": 9000,
    "spines": [{"name": "spine", "address": ADDRESSES["spine"]}],
    "leaves": [{"name": name, "address": ADDRESSES[name]} for name in LEAVES],
    "teams": ["red", "blue"],
}


class Host(namespaces.Host):
    @property
    def path(self):
        return f"/run/netns/{self.namespace}"

    def call(self, function, *arguments, **options):
        return inside(self.path, lambda: function(*arguments, **options))

    def network(self):
        """All that an administrator would miss, or trip over."""
        lines = ("ip -details link", "ip -4 address", "ip -4 route show table all", "ip rule", "nft list ruleset")
        return re.sub(r"_timer +\S+", "", "".join(run_in(self.path, line) for line in lines))


@contextmanager
def spine_and_leaves():
    need(namespaces.available() and Path("/usr/lib/frr/bgpd").exists(), "needs root, iproute2 and FRR")
    hosts = {name: Host(f"fabric-{os.getpid()}-{name}", address) for name, address in ADDRESSES.items()}
    with ExitStack() as cleanup:
        for host in hosts.values():
            subprocess.run(["ip", "netns", "add", host.namespace], check=True)
            cleanup.callback(subprocess.run, ["ip", "netns", "delete", host.namespace], check=True)
            host.run("ip link set lo up")
            host.run(f"ip address add {host.address}/32 dev lo")
        spine = hosts["spine"]
        spine.call(Path("/proc/sys/net/ipv4/ip_forward").write_text, "1")
        for index, name in enumerate(LEAVES):
            leaf, near, far = hosts[name], f"10.1.{index}.0", f"10.1.{index}.1"
            spine.run(f"ip link add {name} mtu 9000 type veth peer name wire mtu 9000 netns {leaf.namespace}")
            for host, device, address in ((spine, name, near), (leaf, "wire", far)):
                host.run(f"ip address add {address}/31 dev {device}")
                host.run(f"ip link set {device} up")
            spine.run(f"ip route add {leaf.address} via {far} src {spine.address}")
            leaf.run(f"ip route add 10.0.0.0/24 via {near} src {leaf.address}")
        # The kernel takes up to a second to notice a carrier.
        wait_for(lambda: not any("NO-CARRIER" in run_in(host.path, "ip link") for host in hosts.values()))
        yield hosts


def run_in(namespace, line):
    return inside(namespace, lambda: subprocess.check_output(line.split(), text=True))


def connect(namespace, address, seconds=0.5):
    """A connection from inside that namespace, or None."""
    try:
        return inside(namespace, lambda: socket.create_connection(address, seconds))
    except OSError:
        return None


def reaches(namespace, address, seconds=0.5):
    if connection := connect(namespace, address, seconds):
        connection.close()
    return connection is not None


@contextmanager
def bgp_cut(spine, leaf):
    """Resets their session and refuses a new one. All other traffic flows on."""
    spine.run("nft add table ip cut")
    spine.run("nft add chain ip cut in { type filter hook input priority 0 ; }")
    spine.run(f"nft add rule ip cut in ip saddr {leaf.address} tcp dport 179 reject with tcp reset")
    try:
        yield
    finally:
        spine.run("nft delete table ip cut")
