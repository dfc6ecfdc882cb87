"""Where a job's files are: which the head sees itself, which it was sent, and where the run has its home."""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from uniorch.core.errors import InputError, LimitError, NotFoundError
from uniorch.core.formats.run_folder import LOCK
from uniorch.core.job import Job
from uniorch.core.transfer.inputs import input_files, input_names, sample_of, stamp_of
from uniorch.core.transfer.names import MAX_JOB_FILES, proof_name
from uniorch.hhem.errands.rights import Account, account_of, acting_as
from uniorch.hhem.files.digests import Digests, opened
from uniorch.v1 import files_pb2 as pb

FORMAT_VERSION = 1

# Each process that runs errands has its own.
_DIGESTS = Digests()


@dataclass(frozen=True)
class Source:
    """A file of an input. Unless it was ``uploaded``, the head reads it at its path."""

    bytes: int = 0
    sha256: str = ""
    stamp: str = ""
    sample: str = ""
    unread: bool = False
    uploaded: bool = False


@dataclass
class Placement:
    """``inputs`` has each one's paths by its name, and ``sources`` each file by its path.

    ``home`` is the run's folder on the head, without links. It is empty where every node must see the output.
    ``marker`` is empty for a home that the head keeps, and ``seed`` names the uploads with which that begins.
    """

    team: str
    output: str
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    inputs: dict[str, list[str]] = field(default_factory=dict)
    sources: dict[str, Source] = field(default_factory=dict)
    home: str = ""
    marker: str = ""
    seed: dict[str, str] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION

    @property
    def is_kept(self) -> bool:
        return bool(self.home and not self.marker)

    def moved_to(self, output: str) -> Placement | None:
        """For a job with the same inputs, and a new output beside this one's. None if that needs an offer.

        It holds only while its ``first_new_folder`` does not exist.
        """
        (parent, _, own), (other_parent, _, name) = self.output.rpartition("/"), output.rpartition("/")
        if self.is_kept or not own or parent != other_parent:
            return None
        if not self.marker:
            return replace(self, output=output)
        folder = self.marker.rpartition("/")[0]
        if folder == self.output:
            return None
        home = f"{self.home.rpartition('/')[0]}/{name}"
        return replace(self, output=output, home=home, marker=f"{folder}/{_new_marker()}")

    @property
    def first_new_folder(self) -> str:
        """The one below the marker's, on the way to the output. Empty without a marker."""
        folder = self.marker.rpartition("/")[0]
        return self.marker and f"{folder}/{self.output[len(folder) + 1 :].partition('/')[0]}"

    @property
    def seeded_steps(self) -> list[int]:
        return [int(found[1]) for name in self.seed if (found := re.match(r"checkpoints/step-(\d{1,12})/", name))]

    @property
    def uploads(self) -> set[str]:
        return {*self.seed.values(), *(each.sha256 for each in self.sources.values() if each.uploaded)}


def surveyed(offered: bytes, job: Job, team: str, unix_user: str, is_admin: bool) -> tuple[Placement, bool]:
    """The errand of looking at an offer. Also returns whether the head must keep the run."""
    offer = pb.OfferFilesRequest.FromString(offered)
    survey, account = _Survey(offer, team), account_of(unix_user)
    trusted, may_write = bool(offer.output and (is_admin or account)), bool(account or not unix_user)
    survey.place_inputs(job, account, trusted=trusted)
    return survey.placement, bool(offer.output) and survey.place_output(account, trusted=trusted, may_write=may_write)


class _Survey:
    """The head uses a path for a team only if the caller has shown that it can read that file, or write in that folder.

    Or else it is ``trusted``: the head acts as the team's Unix user, or the caller is an admin.
    """

    def __init__(self, offer: pb.OfferFilesRequest, team: str) -> None:
        if sum(len(each.files) for each in offer.inputs) + len(offer.run_files) > 2 * MAX_JOB_FILES:
            raise LimitError(f"a job's inputs, and a run that is sent, may each have {MAX_JOB_FILES:,} files")
        self.placement = Placement(team, os.path.normpath(offer.output) if offer.output else "")
        self._offer = offer

    def place_inputs(self, job: Job, account: Account | None, *, trusted: bool) -> None:
        """With ``trusted``, those that the caller does not see are looked for here."""
        names, placement = input_names(job), self.placement
        for offered in self._offer.inputs:
            if offered.name not in names:
                raise InputError(f"inputs: the job does not name {offered.name:.200}; leave it out")
            placement.inputs[offered.name] = [_checked_path(file.path) for file in offered.files]
            for file in offered.files:
                if placement.sources.get(file.path, Source(unread=True)).unread:
                    placement.sources[file.path] = self._source(file, account)
        if trusted and (unseen := set(names) - placement.inputs.keys()):
            with acting_as(account):
                self._place_own(job, unseen)

    def place_output(self, account: Account | None, *, trusted: bool, may_write: bool) -> bool:
        """Returns whether the head must keep the run. Without ``may_write`` it leaves an output that it sees alone."""
        output = Path(_checked_path(self.placement.output))
        folder = Path(_checked_path(self._offer.proof_folder)) if self._offer.proof else None
        if folder and not output.is_relative_to(folder):
            raise InputError("proof_folder: should be the output or a folder above it")
        if folder is None or (owner := _owner_of(folder / proof_name(self._offer.proof))) is None:
            is_here = os.path.isdir(output.parent)  # noqa: PTH112 (it never raises)
            if folder in (output, output.parent) or (folder and not is_here):
                return True
            # The caller lacks the folder, so it means the fleet's.
            if is_here and trusted and may_write:
                self._use_output(output if os.path.isdir(output) else output.parent, account)  # noqa: PTH112
        elif folder != output and os.path.lexists(folder / output.relative_to(folder).parts[0]):
            raise NotFoundError("proof_folder: a nearer folder above the output exists by now; make the proof there")
        elif may_write:
            self._use_output(folder, account, None if trusted else owner)
        return False

    def _use_output(self, folder: Path, account: Account | None, caller_uid: int | None = None) -> None:
        """``folder`` is the nearest that exists. If the head cannot write there, the output is left to the nodes."""
        marker = _new_marker()
        with suppress(OSError, RuntimeError), acting_as(account):
            home = (real := folder.resolve()) / Path(self.placement.output).relative_to(folder)
            if caller_uid is None or home != real or _is_the_callers(home, caller_uid):
                (real / marker).touch(exist_ok=False)
                (real / marker).unlink()
                self.placement.home, self.placement.marker = str(home), str(folder / marker)

    def _source(self, file: pb.InputFile, account: Account | None) -> Source:
        if file.unread:
            return Source(unread=True)
        with suppress(OSError), acting_as(account), opened(file.path) as descriptor:
            status = os.fstat(descriptor)
            if (status.st_size, sample_of(descriptor)) == (file.bytes, file.sample) and (
                stamp_of(status) == file.stamp or (file.sha256 and _DIGESTS.of(descriptor, status) == file.sha256)
            ):
                return Source(file.bytes, "", file.stamp, file.sample)
        return Source(file.bytes, file.sha256, file.stamp, uploaded=True)

    def _place_own(self, job: Job, names: set[str]) -> None:
        for name, listing in input_files(job, names).items():
            paths = [str(path) for path in (*listing.files, *listing.left_out)]
            if len(self.placement.sources) + len(paths) <= MAX_JOB_FILES and all(map(str.isprintable, paths)):
                with suppress(OSError):
                    found = {**dict.fromkeys(paths, Source(unread=True)), **dict(_own_sources(listing.files))}
                    self.placement.inputs[name] = paths
                    read = {path: each for path, each in self.placement.sources.items() if not each.unread}
                    self.placement.sources |= found | read


def _own_sources(paths: tuple[Path, ...]) -> Iterator[tuple[str, Source]]:
    for path in paths:
        with opened(path) as descriptor:
            status = os.fstat(descriptor)
            yield str(path), Source(status.st_size, "", stamp_of(status), sample_of(descriptor))


def _new_marker() -> str:
    return f".uniorch-home-{secrets.token_hex(16)}"


def _owner_of(path: Path) -> int | None:
    with suppress(OSError):
        return path.lstat().st_uid
    return None


def _is_the_callers(home: Path, caller_uid: int) -> bool:
    """Anyone can make a proof in a folder such as /tmp. An output must be empty, the caller's own, or a run."""
    owner = home.stat().st_uid
    is_empty = all(path.name.startswith(".uniorch-") for path in home.iterdir()) and not home.stat().st_mode & 0o1000
    return caller_uid in (0, owner) or is_empty or (home / LOCK).lstat().st_uid == owner


def _checked_path(path: str) -> str:
    if not path.startswith("/") or "\0" in path or len(path) >= 4096:
        raise InputError(f"{path!r:.100} should be an absolute path")
    return path
