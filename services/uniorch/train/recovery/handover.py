"""Carries the training state from one attempt to the next, as a checkpoint that lies in the members' memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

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


@dataclass
class _Parked:
    """A settled state in host memory, and the last attempt in which this member was known to be up to date."""

    settled: Settled
    attempt: int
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
        offers = to_first_rank(self._offer(oldest_attempt), members_group())
        newest = from_first_rank(
            max(filter(None, offers), key=lambda offer: offer.last.version, default=None), members_group()
        )
        if newest is None:
            return None
        self._park(newest)
        own = Pieces(self._parked.node, list(self._parked.blocks)) if self._parked else Pieces("", [])
        held = to_first_rank(own, members_group())
        self._holdings = Holdings(held) if held else None
        missing = from_first_rank(
            self._holdings.first_incomplete(newest.shapes) if self._holdings else "", members_group()
        )
        if missing:
            self.drop()
            return replace(newest, missing=missing)
        self._settled = newest
        return newest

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

    def _offer(self, oldest_attempt: int) -> Settled | None:
        if self._live:
            self._live.update_mirrored()
        live = self._live
        if live and live.last and live.attempt >= oldest_attempt:
            return Settled(live.last, live.own.updates, live.shapes)
        self._live = None
        if self._parked and self._parked.attempt < oldest_attempt:
            self._parked = None
        return self._parked.settled if self._parked else None

    def _park(self, newest: Settled) -> None:
        """Keeps of ``newest`` all that this member has or can roll forward to, and lets go of everything else."""
        version, live = newest.last.version, self._live
        if self._parked and self._parked.settled.last.version != version:
            self._parked = None
        if live and live.prepared == version:
            live.commit(newest.last)
            live.update_mirrored()
        if live and live.last and live.last.version == version:
            blocks = self._parked.blocks if self._parked else {}
            blocks |= {piece: tensors for piece, tensors in live.on_host() if piece not in blocks}
            self._parked = _Parked(newest, live.attempt, live.node, blocks)
        self._live = None
