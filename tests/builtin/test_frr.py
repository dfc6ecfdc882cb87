"""The frr driver on real FRR and VXLAN, each node in a network namespace."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

from tests.hhem.fabric.lab import ADDRESSES, DESCRIPTION, LEAVES, connect, reaches, run_in, spine_and_leaves
from tests.support.commands import alive, wait_for
from uniorch.builtin.frr.daemon import Daemon
from uniorch.builtin.frr.driver import FrrDriver
from uniorch.core.errors import UniOrchError
from uniorch.core.fabric.file import FabricFile
from uniorch.hal.overlays import listen_in
from uniorch.hhem.fabric.layout import Layout
from uniorch.hhem.fabric.nodes import shortfall


class Site:
    """Each host's driver, called as its agent would."""

    def __init__(self, hosts):
        self.hosts, self.drivers, self.layout = hosts, {name: FrrDriver() for name in hosts}, Layout()

    def describe(self, **changes):
        self.layout = self.layout.changed_to(FabricFile(**{**DESCRIPTION, **changes}))

    def program(self, name, *, dry_run=False):
        return self.hosts[name].call(self.drivers[name].program, self.layout.plan(name), dry_run=dry_run)

    def inspect(self, name):
        return self.hosts[name].call(self.drivers[name].inspect, routes=True)

    def converge(self):
        changes = {name: self.program(name) for name in self.layout.agents}
        for name in self.layout.agents:
            wait_for(lambda name=name: not shortfall(self.layout.plan(name), self.inspect(name)), 60)
        return changes

    def clear(self):
        return [
            line for name, each in self.drivers.items() for line in self.hosts[name].call(each.clear, dry_run=False)
        ]

    def listener(self, team, leaf="leaf2"):
        return listen_in(self.drivers[leaf].namespace(team), self.layout.overlay(team, leaf).address)

    def await_traffic(self, team):
        with self.listener(team) as server:
            wait_for(lambda: reaches(self.drivers["leaf1"].namespace(team), server.getsockname()), 60)

    def daemon(self, leaf, name):
        wanted = f"--pid_file {self.drivers[leaf]._router._folder}/{name}.pid"
        return next(each for each in daemons() if wanted in " ".join(each.cmdline()))


def daemons():
    return [child for child in alive(psutil.Process().children()) if child.name() in ("zebra", "bgpd")]


def vtysh(folder, *commands):
    words = [word for command in commands for word in ("-c", command)]
    own = ["--vty_socket", folder, "--config_dir", folder, "--histfile", os.devnull]
    return subprocess.check_output(["vtysh", *own, *words], text=True)


@pytest.fixture
def site():
    with spine_and_leaves() as hosts:
        site = Site(hosts)
        site.describe()
        yield site
        site.clear()


@contextmanager
def hosts_own_frr(host, *commands):
    """An FRR that is none of the driver's: zebra and bgpd both in the host's namespace, on BGP's usual port."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/run")))
        shutil.chown(folder, "frr", "frr")
        (folder / "vtysh.conf").touch()
        for name in ("zebra", "bgpd"):
            stack.callback(host.call(Daemon, name, folder, [], None).stop)
        vtysh(folder, "configure terminal", *commands)
        yield folder


def test_overlays_carry_full_frames_are_apart_and_leave_the_hosts_as_they_were(site):
    leaf1 = site.hosts["leaf1"]
    for line in (
        "ip link add br10000 type bridge",
        f"ip link add vxlan10000 master br10000 up type vxlan id 77 local {leaf1.address} dstport 4789 nolearning",
        "nft add table ip own",
    ):
        leaf1.run(line)
    with hosts_own_frr(leaf1, "router bgp 64999", "address-family l2vpn evpn", "advertise-all-vni") as own:
        leaf1.run("ip route add 192.0.2.0/24 via 10.1.0.0 proto bgp")  # A second zebra here would sweep this away.

        def hosts():
            networks = "".join(host.network() for host in site.hosts.values())
            return networks + vtysh(own, "show running-config", "show evpn vni")

        wait_for(lambda: "vxlan10000" in vtysh(own, "show evpn vni"))
        before, foreign = hosts(), daemons()
        planned = {name: site.program(name, dry_run=True) for name in ADDRESSES}
        assert daemons() == foreign and site.drivers["leaf1"].namespace("red") is None
        made = site.converge()
        assert {name: len(lines) for name, lines in made.items()} == {name: len(planned[name]) for name in ADDRESSES}
        assert [site.program(name) for name in ADDRESSES] == [[], [], []]

        red, blue = (site.drivers["leaf1"].namespace(team) for team in ("red", "blue"))
        with site.listener("red") as server, connect(red, server.getsockname(), 20) as client:
            assert client.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG) == 8950 - 52
            client.sendall(b"x" * 8898)
            with server.accept()[0] as accepted:
                assert len(accepted.recv(8898, socket.MSG_WAITALL)) == 8898
            # Not only for want of a route: blue gives itself an address in red's subnet.
            run_in(blue, "ip address add 10.200.0.99/24 dev overlay0")
            with site.listener("red", "leaf1") as nearby:
                targets = (server.getsockname(), nearby.getsockname())
                assert not any(reaches(source, target) for source in (blue, leaf1.path) for target in targets)
        assert not reaches(red, (ADDRESSES["spine"], 179))
        routes = site.inspect("spine").routes
        assert {(each.vni, each.vtep) for each in routes if each.evpn_type == 3} == {
            (vni, ADDRESSES[leaf]) for vni in (10000, 10001) for leaf in LEAVES
        }
        wait_for(lambda: "02:00:0a:c8:00:02" in {each.mac for each in site.inspect("leaf1").routes}, 20)
        assert hosts() == before

        folders = [Path(each.cwd()) for each in daemons() if each not in foreign]
        assert site.clear() and not site.clear()
        assert hosts() == before and daemons() == foreign
        assert not any(folder.exists() for folder in folders)
        assert ":4789" not in run_in(site.hosts["leaf2"].path, "ss -uan")


def test_the_daemons_have_a_pathspace_of_their_own_and_leave_nothing_in_the_hosts_folders(site):
    """From FRR 10 on, zebra joins whichever mgmtd has its socket in its pathspace."""

    def files():
        return {path for folder in ("/run/frr", "/var/lib/frr") for path in Path(folder).glob("*")}

    before = files()
    site.program("leaf1")
    (folder,) = (path for path in files() - before if path == site.drivers["leaf1"]._router._folder)
    for name in ("zebra", "bgpd"):
        words = site.daemon("leaf1", name).cmdline()
        assert words[words.index("--pathspace") + 1] == folder.name
    site.clear()
    assert not [path for path in files() - before if not path.name.startswith("uniorch-") or path.name == folder.name]


def test_drift_is_repaired_and_changes_leave_the_rest_running(site):
    site.converge()
    switch, red = site.drivers["leaf2"]._switch.space.path, site.drivers["leaf2"].namespace("red")
    running = daemons()
    for namespace, line in (
        (switch, "ip link delete vxlan10000"),
        (switch, "ip link delete br10000"),
        (switch, "ip link set port10000 master br10001"),
        (switch, "ip route delete 0.0.0.0/1"),
        (red, "ip link delete overlay0"),
        (red, "ip link set overlay0 down mtu 1500"),
        (red, "ip address flush dev overlay0"),
        (red, "ip route flush dev overlay0"),
    ):
        run_in(namespace, line)
        assert site.program("leaf2") and not site.program("leaf2"), line
    site.await_traffic("red")

    site.describe(teams=["green", "red"])
    assert not any("10000" in line for lines in site.converge().values() for line in lines)
    assert site.drivers["leaf2"].namespace("blue") is None and "10001" not in run_in(switch, "ip link")
    site.await_traffic("green")
    site.describe(teams=["green", "red"], leaves=DESCRIPTION["leaves"][:1])
    assert "frr:  no neighbor 10.0.0.12" in site.program("spine")
    wait_for(lambda: not site.inspect("leaf2").sessions[0].established)
    site.describe(teams=["green", "red"])
    site.converge()
    assert daemons() == running and site.drivers["leaf2"].namespace("red") == red

    zebra = site.daemon("leaf1", "zebra")
    zebra.kill()
    wait_for(lambda: not alive([zebra]))
    shutdown = ("configure terminal", "router bgp 65000", f"neighbor {ADDRESSES['spine']} shutdown")
    vtysh(site.daemon("leaf2", "bgpd").cwd(), *shutdown)
    repairs = site.converge()
    assert "one of them has ended" in repairs["leaf1"][0] and "config was changed" in repairs["leaf2"][0]
    site.await_traffic("red")


def test_two_nodes_can_each_be_spine_and_leaf(site):
    site.describe(spines=DESCRIPTION["leaves"], bgp_port=1179, vxlan_port=4790, asn=4_200_000_000, first_vni=16_000_000)
    site.converge()
    site.await_traffic("blue")
    assert {route.vni for route in site.inspect("leaf1").routes} == {16_000_000, 16_000_001}


def test_what_would_collide_or_not_fit_is_refused_before_any_change(site):
    def refused(name, message, **changes):
        site.describe(**changes)
        with pytest.raises(UniOrchError, match=message):
            site.program(name)
        assert not site.hosts[name].call(site.drivers[name].clear, dry_run=True)

    refused("leaf1", "has an MTU of 9000; raise that to 9216", mtu=9216)
    refused("leaf1", "10.0.0.99 is not one of its addresses", leaves=[{"name": "leaf1", "address": "10.0.0.99"}])
    refused("leaf1", "the frr driver has none", driver_options={"user": "admin"})
    site.hosts["leaf1"].run("ip link add theirs type vxlan id 10001 dstport 4789")
    refused("leaf1", "theirs already has VNI 10001")
    with site.hosts["leaf2"].call(socket.socket, socket.AF_INET, socket.SOCK_DGRAM) as other:
        other.bind(("0.0.0.0", 4789))
        refused("leaf2", "another program uses UDP port 4789")
    with site.hosts["spine"].call(socket.create_server, ("0.0.0.0", 179), reuse_port=True):
        refused("spine", "choose another bgp_port")
