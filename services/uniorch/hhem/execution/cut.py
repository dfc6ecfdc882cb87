"""The choice of one side of a cut network, from whom the ranks blame."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from uniorch.core.cluster import Device
from uniorch.core.worker_protocol import Failure

Link = tuple[str, str]


def blamed_links(members: Sequence[Device], failures: Iterable[Failure]) -> set[Link]:
    """Each node that blames another, with that one. Ranks pass blame on, so some of these links may be sound."""
    node_of = {device.id: device.node for device in members}
    return {
        (node_of[failure.device], members[rank].node)
        for failure in failures
        if failure.device in node_of
        for rank in failure.blamed
        if 0 <= rank < len(members) and members[rank].node != node_of[failure.device]
    }


def cut_off_nodes(members: Sequence[Device], mirrors: Sequence[int], links: Collection[Link]) -> set[str]:
    """The nodes to give up, so that none of the dead ``links`` joins two of the others.

    The side that goes on has the whole state if any does, then a rank that has spoken, and then the most ranks.
    """
    apart: dict[str, set[str]] = defaultdict(set)
    for own, other in links:
        apart[own].add(other)
        apart[other].add(own)
    spoken = {own for own, _ in links}
    nodes = list(dict.fromkeys(device.node for device in members))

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
