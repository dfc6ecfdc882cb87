"""Has the agents measure their devices, and tries again where that fails."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Mapping

from uniorch.core.cluster import Node
from uniorch.core.errors import UniOrchError
from uniorch.hhem.state.member import Member
from uniorch.rpc.channels import SLOW_CALL_SECONDS, Peer
from uniorch.rpc.convert import from_message
from uniorch.rpc.tasks import spawn
from uniorch.v1 import hal_pb2

# Each pause before another try is twice the last.
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 2.0, 60.0
# A caller waits this long for new nodes, if it has others to go on with.
PATIENCE_SECONDS = 60.0


class Profiler:
    """``on_result`` is told of a member's node as it was measured, or of the trouble with that."""

    def __init__(
        self,
        members: Mapping[str, Member],
        agent: Callable[[str], Peer],
        on_result: Callable[[Member, Node, str], None],
    ) -> None:
        self._members, self._agent, self._on_result = members, agent, on_result
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def start(self, *, only_retries: bool = False) -> None:
        self._tasks = {address: task for address, task in self._tasks.items() if not task.done()}
        for member in self._due():
            if (address := member.node.data_address) not in self._tasks and (member.trouble or not only_retries):
                self._tasks[address] = spawn(self._measure_machine(address))

    async def finish(self, *, has_others: bool) -> None:
        """A node that has failed at this, or is slow at it, does not hold up a caller that ``has_others``."""
        self.start()
        waited_for = {each.node.data_address for each in self._due() if not (has_others and each.trouble)}
        if tasks := [self._tasks[address] for address in waited_for]:
            await asyncio.wait(tasks, timeout=PATIENCE_SECONDS if has_others else None)

    async def aclose(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    def _due(self) -> list[Member]:
        return [member for member in self._members.values() if member.needs_profile and member.up]

    async def _measure_machine(self, address: str) -> None:
        """Agents on one machine go one after another, so as not to disturb each other."""
        while member := next((each for each in self._due() if each.node.data_address == address), None):
            try:
                agent, request = self._agent(member.node.name), hal_pb2.ProfileDevicesRequest()
                node = from_message(await agent.ProfileDevices(request, SLOW_CALL_SECONDS), Node)
            except UniOrchError as error:
                pause_seconds = min(FIRST_PAUSE_SECONDS * 2 ** min(10, member.profile_failures), LONGEST_PAUSE_SECONDS)
                member.profile_at = time.monotonic() + pause_seconds
                member.profile_failures += 1
                self._on_result(member, member.node, str(error))
            else:
                member.profile_at, member.profile_failures = math.inf, 0
                self._on_result(member, node, "")
