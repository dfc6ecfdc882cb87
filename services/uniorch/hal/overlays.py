"""This node's part of the fabric: hands the head's plans to a driver, and tells where a team's workers run."""

from __future__ import annotations

import asyncio
import logging
import socket
import threading
from dataclasses import replace
from ipaddress import ip_address
from typing import TYPE_CHECKING, Any

import grpc

from uniorch.core.errors import InputError, UniOrchError, suggest
from uniorch.core.host.namespaces import OVERLAY_INTERFACE, inside
from uniorch.core.host.network import INTERFACE_SETTING, listen
from uniorch.core.host.plugin_loader import Plugins
from uniorch.rpc.convert import from_message, to_message
from uniorch.v1 import fabric_pb2 as pb
from uniorch.v1 import fabric_pb2_grpc

if TYPE_CHECKING:  # Most agents never need these, and start sooner without them.
    from uniorch.core.fabric import FabricDriver, NodePlan, NodeReport, Overlay

log = logging.getLogger(__name__)


class Overlays(fabric_pb2_grpc.FabricAgentServiceServicer):
    """The teams' networks on this node.

    It stores nothing: the overlays end with the agent, and the head has them rebuilt when the agent is back.
    """

    def __init__(self, node_name: str, plugins: Plugins) -> None:
        self._node, self._plugins = node_name, plugins
        self._driver: FabricDriver | None = None
        self._overlays: tuple[Overlay, ...] = ()
        # Not asyncio's, since a thread goes on when its caller hangs up.
        self._busy = threading.Lock()
        self._closed = False

    def register(self, server: grpc.aio.Server) -> None:
        fabric_pb2_grpc.add_FabricAgentServiceServicer_to_server(self, server)

    def namespace(self, team: str, address: str) -> str | None:
        """The network namespace in which the team's workers reach ``address``. None for an ordinary address."""
        for overlay in self._overlays:
            if _holds(overlay, address):
                if overlay.team == team and self._driver and (path := self._driver.namespace(team)):
                    return path
                raise UniOrchError(
                    f"node '{self._node}' has no overlay of team '{team}' with {address}; see 'uniorch fabric status'"
                )
        return None

    async def aclose(self) -> None:
        self._closed = True
        if self._driver:
            try:
                await asyncio.to_thread(self._program, None, dry_run=False)
            except UniOrchError as error:
                log.warning("node '%s' could not remove its part of the fabric: %s", self._node, error)

    async def ProgramNode(self, request: pb.ProgramNodeRequest, context: Any) -> pb.FabricNode:
        from uniorch.core.fabric import NodePlan

        if not request.HasField("plan") and not request.clear:
            raise InputError("ProgramNodeRequest: set plan or clear")
        plan = None if request.clear else from_message(request.plan, NodePlan)
        changes = await asyncio.to_thread(self._program, plan, dry_run=request.dry_run)
        return pb.FabricNode(name=self._node, changes=changes)

    async def InspectNode(self, request: pb.InspectNodeRequest, context: Any) -> pb.FabricNode:
        def inspect() -> NodeReport | None:
            with self._busy:
                return self._driver.inspect(routes=request.routes) if self._driver else None

        report = await asyncio.to_thread(inspect)
        return to_message(replace(report, name=self._node) if report else {"name": self._node}, pb.FabricNode)

    def _program(self, plan: NodePlan | None, *, dry_run: bool) -> list[str]:
        with self._busy:
            if plan and self._closed:
                raise UniOrchError("its agent is stopping")
            driver = self._driver_named(plan.driver) if plan else None
            changes = self._driver.clear(dry_run=dry_run) if self._driver and self._driver is not driver else []
            if not dry_run:
                self._driver, self._overlays = driver, plan.overlays if plan else ()
            return changes + (driver.program(plan, dry_run=dry_run) if driver and plan else [])

    def _driver_named(self, name: str) -> FabricDriver:
        if self._driver and self._driver.name == name:
            return self._driver
        drivers = {driver.name: driver for driver in self._plugins.collect("uniorch_fabric_drivers")}
        if name not in drivers:
            remedy = f"install its plugin there, or {suggest(name, drivers)}" if drivers else "install its plugin there"
            raise InputError(f"it has no fabric driver '{name:.64}'; {remedy}")
        return drivers[name]


def listen_in(namespace: str, address: str) -> socket.socket:
    """A TCP listener on a free port of ``address``, inside that network namespace."""
    return inside(namespace, lambda: listen(address))


def worker_environment(address: str) -> dict[str, str]:
    """Points the collective libraries at the overlay. The interfaces that the agent was told of are not in there."""
    names = {f"{library}_SOCKET_IFNAME": OVERLAY_INTERFACE for library in ("GLOO", "NCCL", "HCCL")}
    return {**names, INTERFACE_SETTING: address}


def _holds(overlay: Overlay, address: str) -> bool:
    try:
        return ip_address(address) in overlay.subnet
    except ValueError:
        return False
