from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from uniorch.train.parallel.buckets import ShardSpec, make_buckets


@st.composite
def holdings(draw):
    """Replicas that each cut the same weights by a degree of their own."""
    weights = draw(
        st.lists(st.tuples(st.integers(1, 12), st.integers(0, 1), st.integers(1, 3)), min_size=1, max_size=4)
    )
    ranks = []
    for degree in draw(st.lists(st.sampled_from([1, 2, 3, 4]), min_size=1, max_size=3)):
        for rank in range(degree):
            held = []
            for order, (size, dim, fused) in enumerate(weights):
                width = 12 * size
                shape = (width * fused, 50) if dim == 0 else (50, width * fused)
                starts = [part * width + rank * width // degree for part in range(fused)]
                spans = tuple((start, start + width // degree) for start in starts)
                held.append(ShardSpec(f"w{order}", order, shape, *((dim, spans) if degree > 1 else ())))
            ranks.append(held)
    return ranks


@given(holdings())
def test_every_element_has_one_owner_and_is_summed_over_exactly_its_holders(ranks):
    covered = {holding.name: np.zeros(holding.shape, int) for holding in ranks[0]}
    for bucket in make_buckets(ranks, [1.0 + rank for rank in range(len(ranks))]):
        assert bucket.owner in bucket.holders
        for piece in bucket.pieces:
            covered[piece.name][tuple(slice(o, o + s) for o, s in zip(piece.offsets, piece.sizes, strict=True))] += 1
            for rank, held in enumerate(ranks):
                [holding] = [each for each in held if each.name == piece.name]
                dim = holding.dim or 0
                for edge in (piece.offsets[dim], piece.offsets[dim] + piece.sizes[dim] - 1):
                    assert (holding.local_start(edge) is not None) == (rank in bucket.holders)
    assert all((counts == 1).all() for counts in covered.values())


@given(st.lists(st.floats(0.1, 10), min_size=2, max_size=5))
def test_owners_get_their_shares(shares):
    held = [ShardSpec(f"w{order}", order, (5000 * (order + 1), 100)) for order in range(6)]
    loads = Counter()
    for bucket in make_buckets([held] * len(shares), shares):
        loads[bucket.owner] += bucket.elements
    for rank, share in enumerate(shares):
        assert abs(loads[rank] / loads.total() - share / sum(shares)) < 0.05
