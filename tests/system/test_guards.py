"""Stale attempts, stated limits and stored formats."""

import asyncio

import pytest

from uniorch.cli.output.terminal import printable
from uniorch.core.errors import StaleAttemptError
from uniorch.tccl.service.rank_tables import RankTables
from uniorch.tccl.topology import Rank

RANKS = [Rank(0, "a", "127.0.0.1"), Rank(1, "a", "127.0.0.1"), Rank(2, "b", "127.0.0.1")]


async def test_a_later_attempt_replaces_an_earlier_one_whose_messages_are_then_refused():
    communicators = RankTables()
    first = communicators.create("job", 1, RANKS, [])
    assert communicators.create("job", 1, RANKS, []) is first
    assert [first.topology.transport(0, other) for other in (1, 2)] == ["shm", "tcp"]
    assert communicators.create("job", 2, RANKS, []).secret != first.secret
    for stale in (lambda: communicators.beat("job", 1, [0]), lambda: communicators.delete("job", 1)):
        with pytest.raises(StaleAttemptError, match="at attempt 2, not 1"):
            stale()


async def test_only_a_rank_that_has_fallen_silent_is_stalled():
    communicators = RankTables(stall_seconds=0.05)
    communicators.create("job", 1, RANKS, [])
    communicators.beat("job", 1, [1])
    await asyncio.sleep(0.1)
    assert await anext(communicators.watch("job", 1)) == [1]


def test_control_characters_reach_the_terminal_as_text():
    assert printable("a\x1b[2Jb\x07 é") == r"a\x1b[2Jb\x07 é"
