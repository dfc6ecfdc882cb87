"""Any cut of the weights is matched to any other, element by element."""

import random

import numpy as np
import pytest

from uniorch.core.data_plane.transfers import part_edges
from uniorch.train.parallel.buckets import Piece, ShardSpec, make_buckets
from uniorch.train.recovery.matching import Holdings, Pieces

SHAPES = {"gain": (), "empty": (0, 3), "table": (13, 6), "layers.0.bias": (24,), "layers.1.experts": (3, 12, 5)}
CUT_DIMS = {"table": 1, "layers.0.bias": 0, "layers.1.experts": 1}


def partition(draw):
    """Each rank's own pieces, as the trainer cuts them for replicas of several tensor degrees and unequal shares."""
    specs = []
    for degree in draw.choices((1, 2, 3), k=draw.randint(1, 3)):
        for tensor_rank in range(degree):
            specs.append([])
            for order, (name, shape) in enumerate(SHAPES.items()):
                dim = CUT_DIMS.get(name) if degree > 1 else None
                spans = () if dim is None else (tuple(shape[dim] * (tensor_rank + at) // degree for at in (0, 1)),)
                specs[-1].append(ShardSpec(name, order, shape, dim, spans))
    owned = [[] for _ in specs]
    for bucket in make_buckets(specs, [1] * len(specs)):
        edges = part_edges(bucket.elements, [draw.choice((0.01, 1, 1, 3)) for _ in bucket.roles])
        for index, rank in enumerate(bucket.roles):
            owned[rank] += bucket.between(edges[index], edges[index + 1])
    return owned


def counted(pieces):
    counts = {name: np.zeros(shape, int) for name, shape in SHAPES.items()}
    for piece in pieces:
        counts[piece.name][piece.slices] += 1
    return counts


def lies_within(inner, outer):
    pairs = zip(inner.slices, outer.slices, strict=True)
    return inner.name == outer.name and all(b.start <= a.start and a.stop <= b.stop for a, b in pairs)


@pytest.mark.parametrize("first_seed", [0, 1000])
def test_every_wanted_element_comes_once_from_the_nearest_copy(first_seed):
    outcomes = set()
    for seed in range(first_seed, first_seed + 100):
        draw = random.Random(seed)
        old, new = partition(draw), partition(draw)
        mirrors = [draw.randrange(len(old)) for _ in old]
        held = [
            own + [each for at, to in enumerate(mirrors) if to == rank for each in old[at]]
            for rank, own in enumerate(old)
        ]
        held = [each for each in held if draw.random() < 0.8]
        held += [[] for _ in range(len(new) - len(held))]
        draw.shuffle(held)
        new += [[] for _ in range(len(held) - len(new))]
        nodes = draw.choices("ab", k=len(held))
        holdings = Holdings(list(map(Pieces, nodes, held)))

        everywhere = counted(piece for pieces in held for piece in pieces)
        lost = next((name for name, counts in everywhere.items() if not counts.all()), "")
        assert holdings.first_incomplete(SHAPES) == lost, seed
        outcomes.add(bool(lost))
        if lost:
            continue

        most = draw.choice((7, 50, 1000))
        messages = holdings.messages(list(map(Pieces, nodes, new)), most)
        for message in messages:
            source, target = message.source, message.target
            assert source == target or 0 < sum(move.block.elements for move in message.moves) <= most, seed
            nearer = [target] if source != target else []
            nearer += [rank for rank, node in enumerate(nodes) if nodes[source] != node == nodes[target]]
            at_hand = counted(piece for rank in nearer for piece in held[rank])
            for block, origin, place in message.moves:
                assert origin in held[source] and place in new[target], seed
                assert lies_within(block, origin) and lies_within(block, place), seed
                assert not at_hand[block.name][block.slices].any(), seed
        for rank, wanted in enumerate(new):
            arrived = counted(move.block for each in messages if each.target == rank for move in each.moves)
            np.testing.assert_equal(arrived, counted(wanted), err_msg=str(seed))
    assert outcomes == {False, True}


def test_two_copies_share_the_sending():
    pieces = [Piece.whole(f"weight{index}", (4, 4)) for index in range(6)]
    holdings = Holdings([Pieces("a", pieces), Pieces("a", pieces), Pieces("a", [])])
    messages = holdings.messages([Pieces("a", []), Pieces("a", []), Pieces("a", pieces)], 100)
    assert sorted((each.source, len(each.moves)) for each in messages) == [(0, 3), (1, 3)]
