"""Writes checkpoints beside the training.

A thread on each rank copies its state during the next step's passes, writes that snapshot, and tells rank 0's thread,
which commits. They talk through the store, since their collectives would interleave with those of the steps.
"""

from __future__ import annotations

import json
import logging
import threading
import time
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from uniorch.core.errors import StaleAttemptError, UniOrchError
from uniorch.core.formats.units import format_bytes
from uniorch.tccl.errors import TcclError
from uniorch.train.checkpoint.clock import CheckpointClock
from uniorch.train.checkpoint.commit import commit, rotate
from uniorch.train.checkpoint.dcp import SavedPiece
from uniorch.train.checkpoint.manager import BUFFER, Manifest
from uniorch.train.checkpoint.private_api import default_store
from uniorch.train.checkpoint.shard import Shard, write_shard
from uniorch.train.checkpoint.snapshot import SideStream, Snapshot
from uniorch.train.fence import FolderLostError, HeldFolder
from uniorch.train.parallel.host_group import from_first_rank, host_group, to_first_rank
from uniorch.train.parallel.interruption import check_attempt

WRITE_PAUSES_SECONDS: tuple[float, ...] = (0.5, 2.0)
LAST_CHECKPOINT_SECONDS = 60.0
GRACE_SECONDS = 30.0
_POLL_SECONDS = 0.05

T = TypeVar("T")

log = logging.getLogger(__name__)


class _WriteError(UniOrchError):
    """A write failed on every try. Training can go on."""


@dataclass
class _Save:
    """One checkpoint on its way. The events are set in this order, also if it fails, and ``hurried`` at any time.

    released: the state may change. written: the snapshot is free. done: rank 0 has committed it, or given it up.
    """

    manifest: Manifest
    folder: Path
    last: bool
    problem: str = ""
    released: threading.Event = field(default_factory=threading.Event)
    written: threading.Event = field(default_factory=threading.Event)
    done: threading.Event = field(default_factory=threading.Event)
    hurried: threading.Event = field(default_factory=threading.Event)


class Saver:
    """The checkpoints of one attempt. Making it is collective, and all ranks must ask for the same saves.

    ``on_saved`` is called on rank 0, from another thread. ``saved_step`` is the newest checkpoint's, or 0; later than
    at the start, only rank 0 knows it. ``tick`` is called while an update waits, which is no hang.
    """

    def __init__(
        self,
        output: HeldFolder,
        keep: int,
        *,
        pieces: Callable[[], Iterable[SavedPiece]],
        on_saved: Callable[[int], None],
        clock: CheckpointClock,
        room_bytes: float,
        tick: Callable[[], None] = lambda: None,
    ) -> None:
        self._output, self._keep, self._pieces, self._on_saved, self._clock = output, keep, pieces, on_saved, clock
        self._rank, self._size = dist.get_rank(), host_group().size()
        self._store = dist.PrefixStore(output.holder.name, default_store())
        self._snapshot = Snapshot(room_bytes)
        self._saves: list[_Save] = []
        self._count = 0
        self._abandoned = threading.Event()
        self._error: BaseException | None = None
        self._told_of_memory = False
        self._tick = tick
        clocks = to_first_rank((clock.step, clock.unsaved_seconds))
        known = (max(clocks), max(output.checkpoint_steps(), default=0)) if clocks else ((0, 0.0), 0)
        (begun_step, unsaved_seconds), self.saved_step = from_first_rank(known)
        clock.set(begun_step, unsaved_seconds)
        if begun_step > self.saved_step:
            clock.make_up_for(begun_step, at_once=True)

    def __enter__(self) -> Saver:
        return self

    def __exit__(self, _kind: Any, error: BaseException | None, _trace: Any) -> None:
        """After an error of this rank's own, such as a loss that is not finite, a checkpoint can still be committed."""
        if self._saves and isinstance(error, Exception) and not isinstance(error, TcclError | StaleAttemptError):
            deadline, save = time.monotonic() + GRACE_SECONDS, self._saves[-1]
            with suppress(Exception):
                while not self._is_over(save) and time.monotonic() < deadline:
                    self._check()
                    time.sleep(_POLL_SECONDS)
        self.abandon()

    @property
    def busy(self) -> bool:
        return any(not save.done.is_set() for save in self._saves)

    def save(self, manifest: Manifest) -> None:
        """Returns at once, unless this rank is still writing the one before. A failed write only warns."""
        self._start(manifest, last=False)

    def before_update(self) -> None:
        """Returns when the master weights and moments may change."""
        for save in self._saves[-1:]:
            while not self._is_set_soon(save.released):
                self._tick()

    def wait(self) -> str:
        """Collective. Returns when nothing is on its way, with what kept the newest save from being written."""
        if not self._saves:
            return ""
        save = self._saves[-1]
        self._wait_for(save.written)
        while True:  # In rounds, so that TCCL notices a rank that is gone.
            done = self._rank == 0 and self._is_set_soon(save.done)
            if (problem := from_first_rank(save.problem if done else None)) is not None:
                return problem

    def save_last(self, manifest: Manifest) -> None:
        """Collective. Returns when it is durable. Nothing changes meanwhile, so it needs no snapshot."""
        deadline = None
        while True:
            self._start(manifest, last=True)
            if not (problem := self.wait()):
                return
            message = f"{self._output.checkpoint(manifest.step)}: the checkpoint could not be written ({problem})"
            if deadline is None:
                deadline = time.monotonic() + LAST_CHECKPOINT_SECONDS
                if self._rank == 0:
                    log.warning("%s; it is the last, and is tried for %g s more", message, LAST_CHECKPOINT_SECONDS)
            if from_first_rank(time.monotonic() >= deadline):
                raise UniOrchError(f"{message}; earlier ones are intact, so free some space and resume")

    def abandon(self) -> None:
        """From any thread, without waiting. What is on its way stays in the staging folder, for the next to remove."""
        self._abandoned.set()
        for save in self._saves:
            save.hurried.set()

    def _start(self, manifest: Manifest, *, last: bool) -> None:
        for earlier in self._saves:
            earlier.hurried.set()
            # Every rank has written all but the newest, so neither wait depends on a peer.
            self._wait_for(earlier.written if earlier is self._saves[-1] else earlier.done)
        self._count += 1
        manifest = replace(manifest, updates=dict(manifest.updates))
        save = _Save(manifest, self._output.staging / f"save-{self._count}", last)
        self._saves = [*self._saves[-1:], save]
        # As in DDP, rank 0's buffers count. The next forward pass may change them.
        pieces = [
            replace(piece, values=piece.values.detach().clone()) if piece.key.startswith(f"{BUFFER}/") else piece
            for piece in self._pieces()
            if self._rank == 0 or not piece.key.startswith(f"{BUFFER}/")
        ]
        self._clock.set(manifest.step)
        arguments = (save, self._saves[:-1], pieces, SideStream(pieces))
        threading.Thread(target=self._run, args=arguments, name="checkpoint", daemon=True).start()

    def _run(self, save: _Save, before: list[_Save], pieces: list[SavedPiece], side: SideStream) -> None:
        try:
            try:
                with side.reading():
                    outcome: Shard | str = self._write(save, pieces)
            except _WriteError as error:
                outcome = f"rank {self._rank}: {error}"
            pieces.clear()
            save.released.set()
            self._raise_if_abandoned()
            self._ask(self._store.set, f"{save.folder.name}/{self._rank}", zlib.compress(json.dumps(outcome).encode()))
            save.written.set()
            if self._rank == 0:
                for earlier in before:
                    earlier.done.wait()
                self._commit(save)
        except BaseException as error:
            self._error = self._error or error
        finally:
            for event in (save.released, save.written, save.done):
                event.set()

    def _write(self, save: _Save, pieces: list[SavedPiece]) -> Shard:
        if not save.last:
            if (copies := self._snapshot.take(pieces)) is not None:
                pieces[:] = copies
                save.released.set()
            elif not self._told_of_memory:
                self._told_of_memory = True
                log.warning(
                    "rank %d has no %s of host memory to spare for a copy of its state, so its updates wait while a "
                    "checkpoint is written",
                    self._rank,
                    format_bytes(sum(piece.values.nbytes for piece in pieces)),
                )

        def write() -> Shard:
            save.folder.mkdir(exist_ok=True)
            shard = write_shard(save.folder, self._rank, pieces, self._raise_if_abandoned)
            self._output.home.send(save.folder / shard["name"], keep=False)
            return shard

        return self._with_retries(save, write)

    def _commit(self, save: _Save) -> None:
        outcomes = [self._outcome_of(save, rank) for rank in range(self._size)]
        step = save.manifest.step
        try:
            if problems := [each for each in outcomes if isinstance(each, str)]:
                raise _WriteError(problems[0])
            self._with_retries(save, lambda: commit(self._output, save.folder, outcomes, save.manifest))
        except _WriteError as error:
            save.problem = str(error)
            self._clock.make_up_for(step)
            with suppress(OSError, UniOrchError), self._output.home.giving_up_when(lambda: True):
                self._output.home.remove(save.folder)
            if not save.last:
                log.warning(
                    "the checkpoint of step %d could not be written (%s); earlier ones are intact, training goes on, "
                    "and another is tried within a minute",
                    step,
                    error,
                )
        else:
            self.saved_step = step
            self._on_saved(step)
            try:
                self._with_retries(save, lambda: rotate(self._output, self._keep, step))
            except _WriteError as error:
                log.warning("%s: older checkpoints could not be removed (%s)", self._output.checkpoints, error)
        self._ask(self._store.set, "over", save.folder.name)

    def _outcome_of(self, save: _Save, rank: int) -> Any:
        key, pause_seconds = f"{save.folder.name}/{rank}", 0.002
        while not self._ask(self._store.check, [key]):  # The store's own wait could not be interrupted.
            self._abandoned.wait(pause_seconds)
            self._raise_if_abandoned()
            pause_seconds = min(_POLL_SECONDS, 2 * pause_seconds)
        outcome = json.loads(zlib.decompress(self._ask(self._store.get, key)))
        self._ask(self._store.delete_key, key)
        return outcome

    def _with_retries(self, save: _Save, work: Callable[[], T]) -> T:
        """The pauses between tries end as soon as the training would wait for them."""
        pauses = list(WRITE_PAUSES_SECONDS)
        while True:
            self._raise_if_abandoned()
            try:
                with self._output.home.giving_up_when(lambda: save.hurried.is_set() and not save.last):
                    return work()
            except (StaleAttemptError, FolderLostError):
                raise
            except (OSError, UniOrchError) as error:
                self._output.check()
                if not pauses:
                    raise _WriteError(getattr(error, "strerror", None) or f"{error!s:.200}") from None
                pause_seconds = pauses.pop(0)
                save.hurried.wait(pause_seconds if save.released.is_set() or save.last else 0)

    def _ask(self, call: Callable[..., T], *arguments: Any) -> T:
        try:
            return call(*arguments)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise TcclError(f"lost rank 0's store while writing a checkpoint: {reason}", [0]) from None

    def _is_over(self, save: _Save) -> bool:
        if self._rank == 0 or not save.done.is_set():
            return save.done.is_set()
        return self._store.check(["over"]) and self._store.get("over").decode() == save.folder.name

    def _wait_for(self, event: threading.Event) -> None:
        while not self._is_set_soon(event):
            pass

    def _is_set_soon(self, event: threading.Event) -> bool:
        """Waits for up to a second, but no longer than the attempt lasts."""
        for _ in range(round(1 / _POLL_SECONDS)):
            if event.wait(_POLL_SECONDS):
                break
            self._check()
        is_set = event.is_set()
        if self._error:
            raise self._error
        return is_set

    def _check(self) -> None:
        check_attempt()
        self._raise_if_abandoned()
        if self._error:
            raise self._error

    def _raise_if_abandoned(self) -> None:
        if self._abandoned.is_set():
            raise StaleAttemptError("the checkpoint was abandoned with its attempt")
