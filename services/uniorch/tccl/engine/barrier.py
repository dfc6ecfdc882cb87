"""The barrier: direct among a few ranks, and by dissemination among more. Its messages carry only their stamps."""

from __future__ import annotations

from uniorch.tccl.engine.call import Call, Steps
from uniorch.tccl.engine.group import BARRIER_LANE
from uniorch.tccl.engine.peer import NOTHING

DIRECT_BARRIER_MAX_RANKS = 4


def barrier(call: Call) -> Steps:
    """Ends once every member is known to be in the same call."""
    group = call.group
    key = group.keys[BARRIER_LANE]
    if group.size <= DIRECT_BARRIER_MAX_RANKS:
        for other in group.peers:
            yield from call.send(other, key, NOTHING)
        for other in group.peers:
            yield from call.receive(other, key, NOTHING)
        return
    for doubling in range((group.size - 1).bit_length()):
        yield from call.send((group.rank + 2**doubling) % group.size, key, NOTHING)
        yield from call.receive((group.rank - 2**doubling) % group.size, key, NOTHING)
