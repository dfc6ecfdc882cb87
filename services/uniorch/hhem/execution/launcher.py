"""The start of an attempt's workers on their nodes."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from uniorch.core.cluster import Device
from uniorch.core.errors import LimitError, UnavailableError, UniOrchError
from uniorch.core.host.network import LOOPBACK
from uniorch.hhem.execution.wiring import Wiring, retry_while
from uniorch.hhem.state.entry import Entry
from uniorch.rpc.channels import SLOW_CALL_SECONDS
from uniorch.rpc.convert import to_message
from uniorch.rpc.uploads import chunk_of
from uniorch.tccl.topology import Rank
from uniorch.v1 import hal_pb2, tccl_pb2


@dataclass(frozen=True)
class Crew:
    """An attempt's workers beyond its plan, and what becomes of those of the attempt before.

    ``in_place``, they stay where they are named. The ``kept`` should be alive, and the ``replaced`` are killed first.
    """

    in_place: bool = False
    leavers: tuple[Device, ...] = ()
    standbys: tuple[Device, ...] = ()
    kept: tuple[str, ...] = ()
    replaced: tuple[str, ...] = ()


def nodes_of(devices: Iterable[Device]) -> list[str]:
    return list(dict.fromkeys(device.node for device in devices))


class Launcher:
    """The calls that start one attempt. Each is safe to repeat.

    ``request`` lacks the crew, and what the network and the agents decide. ``members`` are the devices by rank.
    """

    def __init__(
        self, wiring: Wiring, entry: Entry, request: hal_pb2.StartWorkersRequest, members: Sequence[Device]
    ) -> None:
        self._wiring, self._entry, self._request, self._members = wiring, entry, request, members
        self._nodes = nodes_of(members)
        self._addresses: dict[str, str] = {}
        self._prepared, self._preparing = False, asyncio.Lock()

    async def prepare(self) -> None:
        """Finds the addresses, and gets the communicator or sends the script's folder."""
        async with self._preparing:
            if self._prepared:
                return
            request = self._request
            self._addresses = await self._addresses_of(self._nodes)
            request.rendezvous_address = self._addresses[self._nodes[0]]
            if request.HasField("job"):
                made = await retry_while(self._entry, UnavailableError, lambda: self.communicator(running=False))
                request.communicator.CopyFrom(made)
            elif request.script.upload:
                await self._send_upload()
            self._prepared = True

    async def start_on(self, node: str, crew: Crew) -> None:
        """Rank 0's node goes first, since it chooses the port. An older agent says that it waits for a device."""
        if node not in self._addresses:
            self._addresses[node] = (await self._addresses_of([*self._nodes, node]))[node]
        request = to_message({**vars(crew), "own_address": self._addresses[node]}, hal_pb2.StartWorkersRequest)
        request.MergeFrom(self._request)
        agent = self._wiring.fleet.last_agent(node)
        answer = await retry_while(self._entry, LimitError, lambda: agent.StartWorkers(request, SLOW_CALL_SECONDS))
        if node == self._nodes[0]:
            self._request.rendezvous_port = answer.rendezvous_port

    async def communicator(self, *, running: bool) -> tccl_pb2.Communicator:
        ranks = [
            Rank(rank, device.node, self._addresses.get(device.node, ""), device.library, device.library_version)
            for rank, device in enumerate(self._members)
        ]
        request = self._request
        creation = {"job_id": request.job_id, "attempt": request.attempt, "ranks": ranks, "running": running}
        return await self._wiring.peers.tccl().CreateCommunicator(
            to_message(creation, tccl_pb2.CreateCommunicatorRequest)
        )

    async def _addresses_of(self, nodes: list[str]) -> dict[str, str]:
        fleet = self._wiring.fleet
        ordinary = {node: fleet.member(node).node.data_address if len(nodes) > 1 else LOOPBACK for node in nodes}
        return dict(await self._wiring.fabric.prepare(self._request.team, nodes) or ordinary)

    async def _send_upload(self) -> None:
        team, digest = self._request.team, self._request.script.upload
        try:
            data = await asyncio.to_thread(self._wiring.uploads.path(team, digest).read_bytes)
        except OSError as error:
            raise UniOrchError(f"the head has lost its working folder ({error.strerror}); submit it again") from None

        async def send(node: str) -> None:
            received = None
            while received is None or received < len(data):
                chunk = chunk_of(data, digest, team, received)
                received = (await self._wiring.fleet.last_agent(node).PutUpload(chunk)).received_bytes

        await asyncio.gather(*map(send, self._nodes))
