"""Carries the training state from one attempt to the next, as a checkpoint that lies in the members' memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch.distributed as dist

from uniorch.core.errors import InputError
from uniorch.core.worker_protocol import StepReport
from uniorch.train.parallel.host_group import from_first_rank, members_group, to_first_rank
from uniorch.train.precision import LossScale
from uniorch.train.recovery.commit import Block, Commit, RankState, Version
from uniorch.train.recovery.delivery import MESSAGE_ELEMENTS, Blocks, deliver
from uniorch.train.recovery.matching import Holdings, Message, Pieces


class Recoverable(Protocol):
    """What a handover needs of the trainer."""

    state: RankState
    loss_scale: LossScale

    def places(self) -> list[Block]: ...

    def resume(self, updates: Mapping[str, int], last: Commit) -> None: ...

    def fill_mirrors(self) -> None: ...


@dataclass(frozen=True)
class Settled:
    """The newest step that any member has committed. ``missing`` names a tensor of which no whole copy is left."""

    last: Commit
    updates: dict[str, int]
    shapes: dict[str, tuple[int, ...]]
    missing: str = ""

    @property
    def step(self) -> int:
        return self.last.version.step

    @property
    def loss_scale(self) -> float:
        return self.last.loss_scale

    @property
    def good_steps(self) -> int:
        return self.last.good_steps

    @property
    def report(self) -> StepReport | None:
        """Without timings. None if no step has been taken since the start or since a checkpoint was loaded."""
        return self.last.report


class _Offer(NamedTuple):
    """A member's state, the ``attempt`` that it was part of last, and how often it has been ``settled`` on since.

    A member that missed either is stale, even with a later step: the others have dropped that one.
    """

    attempt: int
    settled: int
    state: Settled

    def precedence(self) -> tuple[int, int, Version]:
        return self.attempt, self.settled, self.state.last.version


@dataclass
class _Parked:
    """A settled state in host memory."""

    offer: _Offer
    node: str
    blocks: Blocks


class Handover:
    """All the state that one process holds. Each method but ``drop`` is collective among an attempt's members.

    Any of them may be interrupted. The old state stays until ``keep`` has ended, beside a new one that is complete.
    """

    def __init__(self) -> None:
        self._live: RankState | None = None
        self._parked: _Parked | None = None
        self._settled: Settled | None = None
        self._holdings: Holdings | None = None

    def settle(self, oldest_attempt: int = 0) -> Settled | None:
        """Brings all members to the newest step that one has committed. None if no member holds any state.

        A state that has not been part of ``oldest_attempt`` or a later one is dropped. So is every state if pieces are
        missing, since the members must then load a checkpoint.
        """
        self._settled = None
        members = members_group()
        offers = to_first_rank(self._offer(oldest_attempt), members)
        if not (best := from_first_rank(max(filter(None, offers), key=_Offer.precedence, default=None), members)):
            return None
        self._park(best._replace(settled=best.settled + 1))
        own = Pieces(self._parked.node, list(self._parked.blocks)) if self._parked else Pieces("", [])
        held = to_first_rank(own, members)
        self._holdings = Holdings(held) if held else None
        missing = self._holdings.first_incomplete(best.state.shapes) if self._holdings else ""
        if missing := from_first_rank(missing, members):
            self.drop()
            return replace(best.state, missing=missing)
        self._settled = best.state
        return best.state

    def load(self, trainer: Recoverable | None) -> None:
        """Gives a new trainer the settled state. A member outside the plan has no trainer, and only gives."""
        assert self._settled is not None
        if trainer and (differing := set(trainer.state.shapes.items()) ^ set(self._settled.shapes.items())):
            raise InputError(
                f"the model now differs in {min(differing)[0]} from the one that was being trained; give all nodes "
                "the same model, and resume"
            )
        places = dict(trainer.places()) if trainer else {}
        wanted = to_first_rank(Pieces(trainer.state.node if trainer else "", list(places)), members_group())
        by_rank: list[list[Message]] = [[] for _ in wanted]
        for message in self._holdings.messages(wanted, MESSAGE_ELEMENTS) if self._holdings else ():
            for rank in {message.source, message.target}:
                by_rank[rank].append(message)
        own: list[Any] = [None]
        dist.scatter_object_list(own, by_rank or None, 0, members_group())
        deliver(own[0], self._parked.blocks if self._parked else {}, places, members_group())
        if trainer:
            trainer.resume(self._settled.updates, self._settled.last)

    def keep(self, trainer: Recoverable | None, attempt: int, step: int) -> None:
        """Fills the mirrors of a trainer that has its state after ``step``, from wherever. Then the old state goes."""
        if trainer:
            trainer.fill_mirrors()
            scale = trainer.loss_scale
            loaded = Commit(Version(attempt, step), scale.value, scale.good_steps)
            trainer.state.establish(attempt, self._settled.last if self._settled else loaded)
            self._live = trainer.state
        dist.barrier(members_group())
        self._parked = self._settled = self._holdings = None

    def drop(self) -> None:
        self._live = self._parked = self._settled = self._holdings = None

    def _offer(self, oldest_attempt: int) -> _Offer | None:
        if self._parked and self._parked.offer.attempt < oldest_attempt:
            self._parked = None
        if live := self._live:
            live.wait_for_device()
            live.update_mirrored()
            if live.last and live.attempt >= oldest_attempt:
                return _Offer(live.attempt, 0, Settled(live.last, live.own.updates, live.shapes))
        self._live = None
        return self._parked.offer if self._parked else None

    def _park(self, chosen: _Offer) -> None:
        """Keeps all that this member has of the chosen state, or can roll forward to it, and lets go of the rest."""
        last = chosen.state.last
        if self._parked and self._parked.offer.state.last.version == last.version:
            self._parked.offer = chosen
        else:
            self._parked = None
        if (live := self._live) and live.prepared == last.version:
            live.commit(last)
            live.update_mirrored()
        if live and live.last and live.last.version == last.version:
            self._parked = _Parked(
                chosen, live.node, (self._parked.blocks if self._parked else {}) | dict(live.on_host())
            )
        self._live = None
