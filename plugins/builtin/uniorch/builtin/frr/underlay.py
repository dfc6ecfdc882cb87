"""Looks at what the host already has, and refuses a plan that it cannot carry or that would collide with it."""

from __future__ import annotations

import errno
import socket
from collections.abc import Collection

from uniorch.builtin.frr.commands import listing
from uniorch.core.errors import UniOrchError
from uniorch.core.fabric import NodePlan
from uniorch.core.host.namespaces import Namespace

_IP_MTU = 14


def check_privileges() -> None:
    try:
        Namespace().close()
    except OSError as error:
        raise UniOrchError(
            f"its agent cannot make a network namespace ({error.strerror}); run it as root, and in a container with "
            "the capabilities NET_ADMIN, NET_RAW and SYS_ADMIN"
        ) from None


def check_paths(plan: NodePlan) -> None:
    """Sends nothing: a datagram socket only looks its route up when it connects."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.bind((plan.address, 0))
        except OSError:
            raise UniOrchError(
                f"{plan.address} is not one of its addresses; correct the fabric file, or add the address to the node"
            ) from None
        for vtep in plan.vteps:
            # A leaf without a route may just be down, and the sessions will show it.
            if not probe.connect_ex((vtep, plan.vxlan_port)):
                mtu = probe.getsockopt(socket.IPPROTO_IP, _IP_MTU)
                if mtu < plan.mtu:
                    raise UniOrchError(
                        f"its route to {vtep} has an MTU of {mtu}; raise that to {plan.mtu}, or lower mtu"
                    )


def check_bgp_port(plan: NodePlan) -> None:
    """FRR would share the port silently with another FRR, and take its calls."""
    if _in_use(socket.SOCK_STREAM, plan.address, plan.bgp_port):
        raise UniOrchError(f"another program listens on TCP port {plan.bgp_port}; choose another bgp_port")


def check_vxlans(plan: NodePlan, new_vnis: Collection[int], *, port_is_ours: bool) -> None:
    """VXLAN devices share their UDP port, as long as their VNIs differ and none of them takes every VNI."""
    if not new_vnis:
        return
    for link in listing(None, "ip", "link", "show", "type", "vxlan"):
        vxlan = link["linkinfo"]["info_data"]
        if vxlan.get("port") != plan.vxlan_port:
            continue
        if vxlan.get("external"):
            raise UniOrchError(f"its device {link['ifname']} takes all of UDP port {plan.vxlan_port}; set vxlan_port")
        if vxlan.get("id") in new_vnis:
            raise UniOrchError(f"its device {link['ifname']} already has VNI {vxlan['id']}; choose another first_vni")
        port_is_ours = True
    if not port_is_ours and _in_use(socket.SOCK_DGRAM, "0.0.0.0", plan.vxlan_port):
        raise UniOrchError(f"another program uses UDP port {plan.vxlan_port}; choose another vxlan_port")


def _in_use(kind: int, address: str, port: int) -> bool:
    with socket.socket(socket.AF_INET, kind) as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, kind == socket.SOCK_STREAM)
        try:
            trial.bind((address, port))
        except OSError as error:
            return error.errno == errno.EADDRINUSE
    return False
