"""The fabric's face in the head. The rest is loaded only once there is a fabric, so that other heads start sooner."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import grpc

from uniorch.core.errors import InputError
from uniorch.core.formats.schema import describe_problem, validate
from uniorch.rpc.convert import to_dict, to_message
from uniorch.v1 import fabric_pb2 as pb
from uniorch.v1 import fabric_pb2_grpc

if TYPE_CHECKING:
    from uniorch.hhem.fabric.controller import Controller
    from uniorch.hhem.fabric.nodes import Agents

FILE_NAME = "fabric.json"


class Fabric(fabric_pb2_grpc.FabricServiceServicer):
    def __init__(self, state_path: Path, fleet: Agents, busy_teams: Callable[[], Collection[str]]) -> None:
        self._path, self._fleet, self._busy_teams = state_path / FILE_NAME, fleet, busy_teams
        self._controller: Controller | None = None
        self._wanted = asyncio.Event()
        if self._path.exists():
            self._loaded()

    def register(self, server: grpc.aio.Server) -> None:
        fabric_pb2_grpc.add_FabricServiceServicer_to_server(self, server)

    async def run(self) -> None:
        await self._wanted.wait()
        await self._loaded().run()

    def leaves(self) -> frozenset[str]:
        return frozenset(self._controller.layout.leaves if self._controller else ())

    def teams(self) -> frozenset[str]:
        """Those that run only on the leaves."""
        return frozenset(self._controller.layout.networks if self._controller else ())

    def addresses(self, team: str, node_names: Collection[str]) -> Mapping[str, str] | None:
        """The team's overlay address on each node. None for a team that uses the ordinary network."""
        return self._controller.addresses(team, node_names) if self._controller else None

    async def prepare(self, team: str, node_names: Collection[str]) -> Mapping[str, str] | None:
        """As ``addresses``, once the team's overlay joins these nodes. One of them may have just restarted."""
        if self.addresses(team, node_names):
            await self._loaded().connect(team, node_names)
        return self.addresses(team, node_names)

    async def ApplyFabric(self, request: pb.ApplyFabricRequest, context: Any) -> pb.FabricStatus:
        from uniorch.core.fabric.file import FabricFile

        fields = to_dict(request.spec, keep_empty_lists=False)
        spec = validate(FabricFile, fields, lambda *problem: InputError(f"fabric: {describe_problem(*problem)}"))
        status = await self._loaded().change(spec, dry_run=request.dry_run, force=request.force)
        return to_message(status, pb.FabricStatus)

    async def DeleteFabric(self, request: pb.DeleteFabricRequest, context: Any) -> pb.FabricStatus:
        status = await self._loaded().change(None, dry_run=request.dry_run, force=request.force)
        return to_message(status, pb.FabricStatus)

    async def GetFabric(self, request: pb.GetFabricRequest, context: Any) -> pb.FabricStatus:
        return to_message(await self._loaded().inspect(request.routes_of), pb.FabricStatus)

    def _loaded(self) -> Controller:
        from uniorch.hhem.fabric.controller import Controller

        self._controller = self._controller or Controller(self._path, self._fleet, self._busy_teams)
        self._wanted.set()
        return self._controller
