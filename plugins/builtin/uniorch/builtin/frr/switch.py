"""The kernel's part: a namespace that acts as this node's switch, and one for each team that is plugged into it.

    team: overlay0 ──veth── switch: port<VNI> ─ br<VNI> ─ vxlan<VNI> ── UDP socket in the host's namespace

No device, address or route is made in the host's namespace. So the host's own FRR, bridges and rules never see ours.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from ipaddress import IPv4Address
from typing import Any

from uniorch.builtin.frr.commands import Changes, listing, run
from uniorch.core.fabric import Attachment, NodePlan, Overlay
from uniorch.core.host.namespaces import OVERLAY_INTERFACE, Namespace

Link = Mapping[str, Any]

_FLOOD = "00:00:00:00:00:00"
# zebra must see a route to a neighbor or a next hop before bgpd will use it. The real ones are the host's.
_EVERYWHERE = ("0.0.0.0/1", "128.0.0.0/1")


@dataclass
class Space:
    """A namespace by its name in the list of changes. It is None until it is made, which a dry run never does."""

    label: str
    namespace: Namespace | None = None

    def create(self, changes: Changes) -> None:
        if not self.namespace and changes.note(f"{self.label}: create the network namespace"):
            self.namespace = Namespace()

    def close(self, changes: Changes) -> None:
        if self.namespace and changes.note(f"{self.label}: remove the network namespace"):
            namespace, self.namespace = self.namespace, None
            namespace.close()

    def show(self, *words: str) -> list[dict[str, Any]]:
        return listing(self.namespace, *words) if self.namespace else []

    def links(self) -> dict[str, Link]:
        return {link["ifname"]: link for link in self.show("ip", "address", "show")}

    def ip(self, changes: Changes, line: str) -> None:
        """``line`` holds only our own words, numbers and checked addresses."""
        if changes.note(f"{self.label}: ip {line}"):
            assert self.namespace is not None
            run(self.namespace, "ip", *line.split())

    @property
    def path(self) -> str:
        return self.namespace.path if self.namespace else f"<{self.label.split()[-1]}>"

    def adjust(self, changes: Changes, name: str, link: Link, **wanted: object) -> None:
        """Brings the device up with the ``wanted`` attributes, which ``ip link`` reads and sets by the same names."""
        settings = [f"{key} {value}" for key, value in wanted.items() if link.get(key) != value]
        if settings or "UP" not in link.get("flags", ()):
            self.ip(changes, " ".join(["link set", name, *settings, "up"]))

    def assign(self, changes: Changes, name: str, link: Link, address: str) -> None:
        held = [f"{a['local']}/{a['prefixlen']}" for a in link.get("addr_info", ()) if a["family"] == "inet"]
        others = [each for each in held if each != address and not each.startswith("127.")]
        for other in reversed(others):
            self.ip(changes, f"address delete {other} dev {name}")
        if others or address not in held:  # Deleting a subnet's first address takes the later ones along.
            self.ip(changes, f"address replace {address} dev {name}")

    def route(self, changes: Changes, name: str, *networks: str) -> None:
        routed = {route["dst"] for route in self.show("ip", "route", "show")}
        for network in networks:
            if network not in routed:
                self.ip(changes, f"route replace {network} dev {name}")


class Switch:
    def __init__(self) -> None:
        self.space = Space("switch")
        self.teams: dict[str, tuple[int, Space]] = {}

    def program(self, plan: NodePlan, changes: Changes) -> None:
        switch = self.space
        switch.create(changes)
        links = switch.links()
        switch.adjust(changes, "lo", links.get("lo", {}))
        switch.assign(changes, "lo", links.get("lo", {}), f"{plan.address}/32")
        switch.route(changes, "lo", *_EVERYWHERE)
        wanted = {overlay.team: overlay.vni for overlay in plan.overlays}
        staying = {team: space for team, (vni, space) in self.teams.items() if wanted.get(team) == vni}
        for team in sorted(self.teams.keys() - staying.keys()):
            self._unplug(team, links, changes)
        for overlay in plan.overlays:
            space = staying.get(overlay.team) or Space(f"team {overlay.team}")
            if not changes.dry_run:
                self.teams[overlay.team] = overlay.vni, space
            self._tunnel(plan, overlay, links, changes)
            self._plug(plan, overlay, space, links, changes)

    def clear(self, changes: Changes) -> None:
        links = self.space.links()
        for team in sorted(self.teams):
            self._unplug(team, links, changes)
        self.space.close(changes)

    def attachments(self, plan: NodePlan) -> tuple[Attachment, ...]:
        """Read from the kernel, so they show where traffic really goes."""
        entries = self.space.show("bridge", "fdb", "show")
        flooded = {(entry["ifname"], entry.get("dst")) for entry in entries if entry["mac"] == _FLOOD}
        links = self.space.links()
        return tuple(
            Attachment(
                overlay.team,
                overlay.address,
                self.teams[overlay.team][1].path,
                tuple(vtep for vtep in plan.vteps if (f"vxlan{overlay.vni}", vtep) not in flooded),
            )
            for overlay in plan.overlays
            if overlay.team in self.teams and links.get(f"port{overlay.vni}", {}).get("operstate") == "UP"
        )

    def _tunnel(self, plan: NodePlan, overlay: Overlay, links: dict[str, Link], changes: Changes) -> None:
        switch, (_, bridge, vxlan) = self.space, _devices(overlay.vni)
        if bridge not in links:
            switch.ip(changes, f"link add {bridge} type bridge")
            switch.ip(changes, f"link set {bridge} addrgenmode none arp off")  # The switch is no host of the overlay.
        wanted = {"id": overlay.vni, "local": plan.address, "port": plan.vxlan_port, "learning": False}
        found = links.get(vxlan, {}).get("linkinfo", {}).get("info_data", {})
        if any(found.get(key) != value for key, value in wanted.items()):
            if links.pop(vxlan, None):
                switch.ip(changes, f"link delete {vxlan}")
            # A VXLAN device keeps its socket in the namespace that it was made from.
            line = (
                f"link add {vxlan} netns {switch.path} type vxlan "
                f"id {overlay.vni} local {plan.address} dstport {plan.vxlan_port} nolearning"
            )
            if changes.note(f"host: ip {line}"):
                run(None, "ip", *line.split())
            switch.ip(changes, f"link set {vxlan} addrgenmode none")
        link = links.get(vxlan, {})
        switch.adjust(changes, vxlan, link, mtu=plan.overlay_mtu, master=bridge)
        if link.get("linkinfo", {}).get("info_slave_data", {}).get("learning", True):
            switch.ip(changes, f"link set {vxlan} type bridge_slave learning off")  # Remote addresses come from BGP.
        switch.adjust(changes, bridge, links.get(bridge, {}))

    def _plug(self, plan: NodePlan, overlay: Overlay, team: Space, links: dict[str, Link], changes: Changes) -> None:
        switch, (port, bridge, _) = self.space, _devices(overlay.vni)
        team.create(changes)
        own = team.links()
        if port not in links or OVERLAY_INTERFACE not in own:
            if links.pop(port, None):
                switch.ip(changes, f"link delete {port}")
            if own.pop(OVERLAY_INTERFACE, None):
                team.ip(changes, f"link delete {OVERLAY_INTERFACE}")
            switch.ip(changes, f"link add {port} type veth peer name {OVERLAY_INTERFACE} netns {team.path}")
            switch.ip(changes, f"link set {port} addrgenmode none")
        switch.adjust(changes, port, links.get(port, {}), mtu=plan.overlay_mtu, master=bridge)
        # The same after every rebuild, so that the other nodes' ARP entries stay true.
        mac = "02:00:" + IPv4Address(overlay.address).packed.hex(":")
        interface = own.get(OVERLAY_INTERFACE, {})
        team.adjust(changes, "lo", own.get("lo", {}))
        team.adjust(changes, OVERLAY_INTERFACE, interface, mtu=plan.overlay_mtu, address=mac)
        team.assign(changes, OVERLAY_INTERFACE, interface, f"{overlay.address}/{overlay.prefix_length}")
        if interface:  # A new one has just got this route with its address.
            team.route(changes, OVERLAY_INTERFACE, str(overlay.subnet))

    def _unplug(self, team: str, links: dict[str, Link], changes: Changes) -> None:
        """The devices would go with their namespaces, but only later, and not while a process is still in there."""
        vni, space = self.teams[team]
        for name in _devices(vni):
            if links.pop(name, None):
                self.space.ip(changes, f"link delete {name}")
        space.close(changes)
        if not changes.dry_run:
            del self.teams[team]


def _devices(vni: int) -> tuple[str, str, str]:
    return f"port{vni}", f"br{vni}", f"vxlan{vni}"
