"""What ``uniorch fabric`` prints."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from uniorch.cli.output.terminal import make_console, make_table, printable
from uniorch.core.fabric import FabricStatus

_ROUTE_TYPES = {2: "2 (MAC)", 3: "3 (leaf)"}

log = logging.getLogger(__name__)


def print_changes(status: FabricStatus, *, dry_run: bool) -> None:
    """A dry run lists every change, and a real one counts them."""
    for node in status.nodes:
        count = len(node.changes)
        done = (
            f"{count} change{'s' if count > 1 else ''}{' to make' if dry_run else ''}" if count else "nothing to change"
        )
        print(printable(f"{node.name}: {node.problem or done}"))
        if dry_run:
            for change in node.changes:
                print(f"    {printable(change)}")


def print_networks(status: FabricStatus) -> None:
    rows = [(each.team, each.subnet, each.vni, each.mtu) for each in status.networks]
    _print_table(("team", "subnet", "VNI", "MTU"), rows, 2)


def print_status(status: FabricStatus) -> None:
    if not status.nodes:
        print("There is no fabric. Make one with 'uniorch fabric apply FILE'.")
        return
    _print_table(("node", "state"), [(node.name, node.problem or "ready") for node in status.nodes], 2)
    print_networks(status)
    sessions = [
        (node.name, each.neighbor, each.address, each.state, f"{each.seconds:.0f}", each.routes_received)
        for node in status.nodes
        for each in node.sessions
    ]
    _print_table(("node", "BGP neighbor", "address", "state", "for seconds", "routes received"), sessions, 4)
    attachments = [
        (node.name, each.team, each.address, each.namespace) for node in status.nodes for each in node.attachments
    ]
    _print_table(("node", "team", "address", "namespace"), attachments, 4)


def warn_of_outside_nodes(status: FabricStatus) -> None:
    if status.outside:
        log.warning(
            "these nodes have devices but are no leaves, so the listed teams cannot use them: %s; add them as leaves",
            printable(", ".join(status.outside)),
        )


def print_routes(status: FabricStatus) -> None:
    teams = {network.vni: network.team for network in status.networks}
    for node in status.nodes:
        print(printable(f"{node.name}: {len(node.routes)} EVPN routes{f'; {node.problem}' if node.problem else ''}"))
        rows = [
            (teams.get(each.vni, ""), each.vni, _ROUTE_TYPES.get(each.evpn_type, each.evpn_type), each.mac, each.vtep)
            for each in node.routes
        ]
        _print_table(("team", "VNI", "type", "MAC", "leaf"), rows, 5)


def _print_table(headers: Sequence[str], rows: Sequence[Sequence[object]], left_columns: int) -> None:
    if rows:
        make_console().print(make_table(headers, rows, left_columns=left_columns), "")
