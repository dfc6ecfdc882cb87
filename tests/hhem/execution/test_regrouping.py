"""The head's pure decisions in a recovery: which side of a cut goes on, and when a device gets another worker."""

import math
import random
from types import SimpleNamespace

from uniorch.core.cluster import Device
from uniorch.core.plan import Plan
from uniorch.core.worker_protocol import Failure
from uniorch.hhem.execution.cut import blamed_links, cut_off_nodes
from uniorch.hhem.execution.health import Health
from uniorch.hhem.execution.training.roster import PROVEN_STEPS, Roster


def devices(*names):
    return tuple(Device("cpu", 1 << 30, name) for name in names)


def blames(device, *ranks):
    return Failure("cut off", secondary=True, device=device, blamed=ranks)


def given_up(members, mirrors, failures):
    return cut_off_nodes(members, mirrors, blamed_links(members, failures))


async def test_blame_that_was_only_passed_on_does_not_cost_both_ends_of_a_link():
    members, mirrors = devices("a/0", "b/0", "c/0", "d/0"), (1, 0, 3, 2)
    failures = [blames("a/0", 2, 3), blames("b/0", 2, 3), blames("c/0", 3), blames("d/0", 2)]

    async def reaches(name, other, _seconds):
        return {name, other} != {"c", "d"}

    health = Health(SimpleNamespace(fleet=SimpleNamespace(reaches=reaches)), None, members)
    dead = await health.dead_among(blamed_links(members, failures))
    assert cut_off_nodes(members, mirrors, dead) in ({"c"}, {"d"})


def test_exactly_one_side_of_any_cut_goes_on():
    draw = random.Random(0)
    for _ in range(300):
        nodes = "abcdef"[: draw.randint(2, 6)]
        members = devices(*(f"{node}/{index}" for node in nodes for index in range(draw.randint(1, 3))))
        near = set(draw.sample(nodes, draw.randint(1, len(nodes) - 1)))
        failures = [
            blames(
                device.id, *(rank for rank, far in enumerate(members) if (far.node in near) != (device.node in near))
            )
            for device in members
        ]
        assert given_up(members, (), failures) in (near, set(nodes) - near)


def test_the_side_with_the_whole_state_goes_on_before_the_larger_one():
    members = devices("a/0", "a/1", "a/2", "b/0", "c/0")
    failures = [blames("a/0", 3), blames("b/0", 0), blames("c/0", 0)]
    assert given_up(members, (), failures) == {"b", "c"}
    assert given_up(members, (3, 3, 4, 4, 3), failures) == {"a"}
    assert given_up(members, (), [blames("a/0", 1)]) == set()
    # A node that is blamed and says nothing may be dead.
    assert given_up(members[:4], (3, 3, 3, 0), [blames("b/0", 0)]) == {"a"}


def test_a_device_that_keeps_failing_waits_ever_longer_and_is_left_out_but_one_that_serves_is_not():
    roster, plan = Roster(), Plan((), devices("a/0", "a/1"))
    waits = [roster.strike("a/2", 0.0) for _ in range(5)]
    assert waits == [0, 1, 4, 16, math.inf]
    assert roster.left_out == {"a/2"}
    assert roster.standbys(plan, devices("a/2"), 1e9) == ()
    for now in range(50):
        roster.holders = set(plan.ranks)
        roster.settle(plan, now)
        roster.steps += PROVEN_STEPS
        assert roster.strike("a/1", now) == 0


def test_survivors_outside_the_next_plan_hand_over_and_a_failed_worker_is_never_kept():
    roster, everyone = Roster(), devices("a/0", "a/1", "b/0", "b/1")
    roster.holders = {device.id for device in everyone}
    roster.strike("b/1", 0.0)
    crew = roster.crew(smaller := Plan((), everyone[:2]), everyone, everyone[:3], 0.0)
    assert (crew.kept, crew.leavers, crew.standbys, crew.replaced) == (("a/0", "a/1"), *[everyone[2:3]] * 2, ())
    roster.settle(smaller, 0.0)
    assert (roster.holders, roster.starting) == ({"a/0", "a/1"}, {"b/0"})
    crew = roster.crew(Plan((), everyone), everyone[:2], everyone, 0.0)
    assert (crew.kept, crew.replaced) == (("a/0", "a/1"), ("b/1",))
