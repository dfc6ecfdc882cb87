"""What all ranks tell each other from host to host, so that no device waits for it or is waited for.

An attempt's world is the plan's ranks, and after them the leavers, which go once they have handed over their state.
Unless a function says otherwise, it is collective among the plan's ranks.
"""

from __future__ import annotations

import pickle
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from uniorch.tccl.torch import HostOnly
from uniorch.train.parallel.interruption import check_attempt
from uniorch.train.private_api import new_group_of_members

T = TypeVar("T")

_ROUND_SECONDS, _CHECK_SECONDS = 5.0, 0.05


@dataclass
class _Groups:
    """Of one world."""

    world: Any = None
    leavers: int = 0
    by_purpose: dict[tuple[str, int], Any] = field(default_factory=dict)


_groups = _Groups()
_working = threading.Lock()


def set_leavers(count: int) -> None:
    """Says that the last ``count`` ranks of the world are outside the plan."""
    _current().leavers = count


def forget_groups() -> None:
    """For a world that is destroyed."""
    global _groups
    _groups = _Groups()


def host_group() -> Any:
    """The plan's ranks, without their native libraries. Collective the first time."""
    return _first_ranks("host", dist.get_world_size() - _current().leavers, pg_options=HostOnly())


def members_group() -> Any:
    """The plan's ranks and the leavers, without their native libraries. Collective among those the first time."""
    return _first_ranks("host", dist.get_world_size(), pg_options=HostOnly())


def device_group() -> Any:
    """The plan's ranks, with their native libraries. Collective the first time."""
    leavers = _current().leavers
    return _first_ranks("devices", dist.get_world_size() - leavers) if leavers else dist.group.WORLD


def _current() -> _Groups:
    global _groups
    if _groups.world is not dist.group.WORLD:
        _groups = _Groups(dist.group.WORLD)
    return _groups


def _first_ranks(purpose: str, count: int, **options: Any) -> Any:
    made = _current().by_purpose
    if (purpose, count) not in made:
        is_tccl = dist.get_backend() == "tccl"
        made[purpose, count] = (
            new_group_of_members(purpose, list(range(count)), **options) if is_tccl else dist.group.WORLD
        )
    return made[purpose, count]


def to_first_rank(value: T, group: Any = None) -> list[T]:
    """Rank 0 gets every rank's value, and the others an empty list.

    Torch's ``gather_object`` would tell every rank the size of every value.
    """
    group = group or host_group()
    pickled, first = pickle.dumps(value), dist.get_rank() == 0
    longest = torch.tensor([len(pickled)])
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    padded = torch.frombuffer(bytearray(pickled.ljust(int(longest))), dtype=torch.uint8)
    places = [torch.empty_like(padded) for _ in range(group.size() if first else 0)]
    dist.gather(padded, places or None, 0, group)
    return [pickle.loads(place.numpy().tobytes()) for place in places]


def from_first_rank(value: T, group: Any = None) -> T:
    """All get rank 0's value."""
    slot = [value]
    dist.broadcast_object_list(slot, 0, group or host_group())
    return slot[0]


def on_first_rank(work: Callable[[], T], group: Any = None) -> T:
    """Rank 0 does ``work`` and all get its result, however long it takes.

    If the attempt ends meanwhile, the work is left to finish by itself, and the next waits for it.
    """
    pending = in_background(work) if dist.get_rank() == 0 else None
    while True:
        done = [pending.result()] if pending and ends_soon(pending) else []
        if results := from_first_rank(done, group):
            return results[0]


def in_background(work: Callable[[], T]) -> futures.Future[T]:
    """Not collective. One piece of work runs at a time, on a thread that nobody has to wait for."""
    outcome: futures.Future[T] = futures.Future()

    def run() -> None:
        with _working:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

    threading.Thread(target=run, name="background", daemon=True).start()
    return outcome


def ends_soon(pending: futures.Future[Any]) -> bool:
    """Not collective. Waits no longer than the peers may go without a word, and raises if the attempt is superseded."""
    for _ in range(round(_ROUND_SECONDS / _CHECK_SECONDS)):
        if futures.wait([pending], timeout=_CHECK_SECONDS).done:
            return True
        check_attempt()
    return False


def holds_everywhere(claims: Sequence[bool]) -> list[bool]:
    """For each claim, whether it is true on every rank."""
    flags = torch.tensor(claims, dtype=torch.int32)
    dist.all_reduce(flags, dist.ReduceOp.MIN, host_group())
    return flags.bool().tolist()
