"""The TCCL service's gRPC face."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any

from uniorch.rpc.channels import AgentAccess, Peers
from uniorch.rpc.convert import from_message, to_message
from uniorch.rpc.server import serving
from uniorch.rpc.state import StateFolder
from uniorch.tccl.service.links import LinkTable
from uniorch.tccl.service.rank_tables import DEFAULT_STALL_SECONDS, RankTables
from uniorch.tccl.topology import Rank
from uniorch.v1 import tccl_pb2 as pb
from uniorch.v1 import tccl_pb2_grpc


class TcclServicer(tccl_pb2_grpc.TcclServiceServicer):
    def __init__(self, rank_tables: RankTables, links: LinkTable) -> None:
        self._rank_tables, self._links = rank_tables, links

    async def MeasureLinks(self, request: pb.MeasureLinksRequest, context: Any) -> pb.MeasureLinksResponse:
        agents = {host.name: from_message(host.agent, AgentAccess) for host in request.hosts}
        links = await self._links.measure(agents, refresh=request.refresh)
        return to_message({"links": links}, pb.MeasureLinksResponse)

    async def CreateCommunicator(self, request: pb.CreateCommunicatorRequest, context: Any) -> pb.Communicator:
        ranks = [from_message(rank, Rank) for rank in request.ranks]
        links = self._links.among({rank.host for rank in ranks})
        table = self._rank_tables.create(request.job_id, request.attempt, ranks, links)
        if request.running:
            self._rank_tables.beat(request.job_id, request.attempt, range(len(ranks)))
        return to_message(table, pb.Communicator)

    async def DeleteCommunicator(self, request: pb.CommunicatorRef, context: Any) -> pb.DeleteCommunicatorResponse:
        self._rank_tables.delete(request.job_id, request.attempt)
        return pb.DeleteCommunicatorResponse()

    async def ReportHeartbeats(self, request: pb.ReportHeartbeatsRequest, context: Any) -> pb.ReportHeartbeatsResponse:
        deadlocked = self._rank_tables.beat(request.job_id, request.attempt, request.ranks, request.overdue_ranks)
        return pb.ReportHeartbeatsResponse(deadlocked=deadlocked)

    async def WatchHealth(self, request: pb.CommunicatorRef, context: Any) -> AsyncIterator[pb.Health]:
        async for stalled in self._rank_tables.watch(request.job_id, request.attempt):
            yield pb.Health(stalled_ranks=stalled, deadline_seconds=self._rank_tables.stall_seconds)


@asynccontextmanager
async def serve_tccl(
    state: StateFolder, listen: str, stall_seconds: float = DEFAULT_STALL_SECONDS
) -> AsyncIterator[str]:
    with state.exclusive("tccl"):
        async with aclosing(Peers(state)) as peers:
            servicer = TcclServicer(RankTables(stall_seconds), LinkTable(peers))
            register = partial(tccl_pb2_grpc.add_TcclServiceServicer_to_server, servicer)
            async with serving(listen, state, ["uniorch.v1.TcclService"], register) as address:
                with state.announced("tccl", address):
                    yield address
