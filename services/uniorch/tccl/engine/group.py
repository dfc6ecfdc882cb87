"""What the members of one group share: who they are, how they are arranged, and how far they have come."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING

from uniorch.tccl.engine.peer import KEY, Peer
from uniorch.tccl.errors import TcclError, name_ranks
from uniorch.tccl.topology import Topology

if TYPE_CHECKING:
    from uniorch.tccl.algorithms.native import NativeIsland

MAX_LANES = 16
AGREEMENT_LANE = MAX_LANES


class Group:
    """Making one costs no communication. ``members`` holds global ranks; every other rank here is an index into it."""

    def __init__(
        self,
        context: int,
        members: Sequence[int],
        rank: int,
        peers: Mapping[int, Peer],
        topology: Topology,
        timeout_seconds: float,
    ) -> None:
        self.context = context
        self.members = tuple(members)
        self.rank = rank
        self.size = len(members)
        self.timeout_seconds = timeout_seconds
        self.peers = {index: peers[member] for index, member in enumerate(members) if index != rank}
        self.keys = [KEY.pack(context, lane) for lane in range(AGREEMENT_LANE + 1)]

        index_of = {member: index for index, member in enumerate(members)}
        found = topology.islands_of(members)
        self.islands = [sorted(index_of[member] for member in island.ranks) for island in found]
        self.island_index = {index: place for place, island in enumerate(self.islands) for index in island}
        self.island = self.islands[self.island_index[rank]]
        self.widest = max(len(island) for island in self.islands)
        self.has_library = any(island.library and len(island.ranks) > 1 for island in found)
        self.flat = not self.has_library and (len(self.islands) == 1 or self.widest == 1)
        self.native: NativeIsland | None = None
        self.queue: Hashable = context

        self.submitted = 0
        self.started = 0
        self.current_stamp = b""
        self.failure: TcclError | None = None
        self.failed_from = 0
        """The number of the first collective that the failure dooms. Earlier ones can still finish."""

    def __str__(self) -> str:
        return f"the group of {name_ranks(self.members)}"
