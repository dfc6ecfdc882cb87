"""Gives a checkpoint its name once all of it is on disk, and removes those that it makes needless."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from uniorch.core.formats.checkpoints import DamagedError, StoredFile, manifest_of, verify_files, write_manifest
from uniorch.core.formats.checkpoints.best import best_step
from uniorch.core.formats.files import sync
from uniorch.core.formats.run_folder import MANIFEST
from uniorch.train.checkpoint.dcp import METADATA
from uniorch.train.checkpoint.manager import Manifest
from uniorch.train.checkpoint.shard import Shard, write_metadata
from uniorch.train.fence import HeldFolder
from uniorch.train.files import home

_DAMAGED = ".damaged-"

log = logging.getLogger(__name__)


def commit(output: HeldFolder, staged: Path, shards: Sequence[Shard], manifest: Manifest) -> None:
    """On one rank, when the home has every shard. It may be called again after a failure."""
    target = output.checkpoint(manifest.step)
    if staged.exists() or not target.exists():
        files = {shard["name"]: shard["file"] for shard in shards} | {METADATA: write_metadata(staged, shards)}
        write_manifest(staged, asdict(manifest), files)
        sync(staged)
        output.home.send(staged / METADATA, staged / MANIFEST)
        output.check()
        output.checkpoints.mkdir(exist_ok=True)
        if target.exists() and _is_intact(output, manifest.step):  # An earlier attempt got further than it could tell.
            output.home.remove(staged)
        else:
            output.home.rename(staged, target)
    sync(output.checkpoints)
    sync(output.path)


def rotate(output: HeldFolder, keep: int, newest: int) -> None:
    """Leaves ``keep`` intact checkpoints, or all with 0, and the best. The ``newest`` has just been verified."""
    kept = [newest]
    while keep and (best := best_step(output)) and best != newest and not _is_intact(output, best):
        pass  # It has been set aside, and the next best takes its place.
    for step in reversed(output.checkpoint_steps(incomplete=True)) if keep else ():
        if step >= newest:
            continue
        if len(kept) >= keep:
            if step != best:
                output.remove(output.checkpoint(step))
        elif _is_intact(output, step):
            kept.append(step)
    for folder in output.checkpoints.glob(f"{_DAMAGED}*") if len(kept) == keep else ():
        if folder.name < _aside(output, kept[-1]).name:
            output.remove(folder)


def set_aside(output: HeldFolder, step: int) -> None:
    """A damaged checkpoint stays for a look until its turn to go comes, under a name that nothing loads or counts."""
    output.remove(_aside(output, step))
    output.move(output.checkpoint(step), _aside(output, step))


def verify_in_home(folder: Path, files: Mapping[str, StoredFile]) -> None:
    """A remote home reads the files itself."""
    if not home().is_remote:
        verify_files(folder, files.items())
        return
    digests = home().digests(folder) if files else {}
    for name, written in files.items():
        if digests.get(name) != written["sha256"]:
            raise DamagedError(folder, f"{name} {'does not match its checksum' if name in digests else 'is missing'}")


def _aside(output: HeldFolder, step: int) -> Path:
    return output.checkpoints / f"{_DAMAGED}{step:08d}"


def _is_intact(output: HeldFolder, step: int) -> bool:
    """Sets it aside if not. Files that nobody has touched since they were verified are not read again."""
    folder = output.checkpoint(step)
    try:
        files = manifest_of(folder).get("files", {})
        verify_in_home(folder, {name: file for name, file in files.items() if not _is_untouched(folder / name, file)})
    except DamagedError as error:
        log.warning("%s, and does not count among those that are kept", error)
        set_aside(output, step)
        return False
    return True


def _is_untouched(path: Path, written: StoredFile) -> bool:
    if home().is_remote or not path.exists():
        return False
    status = path.stat()
    return status.st_size == written["bytes"] and status.st_ctime_ns < (path.parent / MANIFEST).stat().st_mtime_ns
