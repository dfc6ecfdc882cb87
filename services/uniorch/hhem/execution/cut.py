"""The choice of one side of a cut network, from whom the ranks blame."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from uniorch.core.cluster import Device
from uniorch.core.worker_protocol import Failure


def cut_off_nodes(members: Sequence[Device], mirrors: Sequence[int], failures: Iterable[Failure]) -> set[str]:
    """The nodes to give up, so that none of the others blames another of them.

    The side that goes on has the whole state if any does, then a rank that has spoken, and then the most ranks.
    """
    node_of = {device.id: device.node for device in members}
    apart: dict[str, set[str]] = defaultdict(set)
    spoken = set()
    for failure in failures:
        if own := node_of.get(failure.device):
            spoken.add(own)
            for other in {members[rank].node for rank in failure.blamed if 0 <= rank < len(members)} - {own}:
                apart[own].add(other)
                apart[other].add(own)
    nodes = list(dict.fromkeys(node_of.values()))

    def merit(side: set[str]) -> tuple[bool, bool, int]:
        whole = all(members[rank].node in side or members[mirror].node in side for rank, mirror in enumerate(mirrors))
        return whole, bool(side & spoken), sum(device.node in side for device in members)

    sides = [_side_of(node, nodes, apart) for node in nodes if node in apart]
    return set(nodes) - max(sides, key=merit) if sides else set()


def _side_of(anchor: str, nodes: Sequence[str], apart: dict[str, set[str]]) -> set[str]:
    """The anchor, then those who blame what its side blames, and then all others that have no quarrel with it."""
    side, blamed, joining = set[str](), set[str](), [anchor]
    rest = iter(nodes)
    while (node := joining.pop() if joining else next(rest, None)) is not None:
        if node not in side and node not in blamed:
            side.add(node)
            for other in sorted(apart.get(node, set()) - blamed):
                blamed.add(other)
                joining += sorted(apart[other])
    return side
