"""Islands, rings and the choice of algorithm."""

import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from uniorch.core.errors import InputError
from uniorch.tccl.algorithms.ring_tree import relatives
from uniorch.tccl.topology import LinkSpeed, Rank, choose_algorithm, compression_pays, derive_topology, probe_rounds

LIBRARIES = [("", ""), ("nccl", "2.21"), ("nccl", "2.27"), ("rccl", "2.21"), ("hccl", "8")]


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.sampled_from(LIBRARIES)), min_size=1, max_size=12))
def test_c3_ranks_share_an_island_only_with_the_same_library_and_version(places):
    topology = derive_topology([Rank(rank, host, host, *library) for rank, (host, library) in enumerate(places)])
    island_of = {rank: island for island in topology.islands for rank in island.ranks}
    assert sorted(rank for island in topology.islands for rank in island.ranks) == list(range(len(places)))
    for (a, (host_a, library_a)), (b, (host_b, library_b)) in itertools.combinations(enumerate(places), 2):
        together = library_a == library_b and (library_a != ("", "") or host_a == host_b)
        assert (island_of[a] == island_of[b]) == together
        assert topology.transport(a, b) == ("shm" if host_a == host_b else "tcp")


def fleet(racks, seed):
    noise = random.Random(seed)
    ranks = [Rank(rank, str(rank % len(racks)), "") for rank in range(2 * len(racks))]
    links = [
        LinkSpeed(str(a), str(b), 1e-4, (1e10 if racks[a] == racks[b] else 1e8) * noise.uniform(0.7, 1.3))
        for a, b in itertools.combinations(range(len(racks)), 2)
    ]
    return derive_topology(ranks, links)


@given(st.lists(st.sampled_from("xyz"), min_size=2, max_size=14))
def test_the_ring_enters_each_rack_and_host_once_whatever_the_noise(racks):
    ring = fleet(racks, seed=0).ring
    hosts = [rank % len(racks) for rank in ring]
    assert sorted(ring) == list(range(2 * len(racks)))
    assert sum(hosts[i - 1] != hosts[i] for i in range(len(ring))) == len(racks)
    crossings = sum(racks[hosts[i - 1]] != racks[hosts[i]] for i in range(len(ring)))
    assert crossings == (len(set(racks)) if len(set(racks)) > 1 else 0)
    assert fleet(racks, seed=1).ring == ring


def test_the_algorithm_follows_the_size():
    assert [choose_algorithm(size, 8) for size in (4 << 10, 128 << 10, 4 << 20)] == ["direct", "tree", "ring"]
    assert choose_algorithm(4, 100) == "tree"
    assert compression_pays(200e6 / 8) and not compression_pays(10e9 / 8)


@given(st.sampled_from(["direct", "tree", "ring"]), st.integers(1, 40), st.integers(0, 39))
def test_every_pattern_reaches_each_party_once(algorithm, count, root):
    reached = [root % count]
    assert relatives(algorithm, count, reached[0], reached[0])[0] is None
    for place in reached:
        for child in relatives(algorithm, count, reached[0], place)[1]:
            assert relatives(algorithm, count, reached[0], child)[0] == place
            reached.append(child)
    assert sorted(reached) == list(range(count))


@given(st.integers(1, 20))
def test_probes_cover_every_pair_and_never_share_a_host(count):
    rounds = probe_rounds(count)
    assert sorted(itertools.chain(*rounds)) == list(itertools.combinations(range(count), 2))
    assert all(len(set(itertools.chain(*pairs))) == 2 * len(pairs) for pairs in rounds)


def test_gaps_in_the_ranks_and_impossible_links_are_refused():
    with pytest.raises(InputError, match="without gaps"):
        derive_topology([Rank(1, "a", "")])
    with pytest.raises(InputError, match="positive bandwidth"):
        derive_topology([Rank(0, "a", "")], [LinkSpeed("a", "b", 0, 0)])
