"""Turns a checkpoint into the folder that ``save_pretrained`` would write. ``uniorch export`` runs it."""

from __future__ import annotations

import argparse
import logging
import os
import sys
import tempfile
from pathlib import Path

import torch

from uniorch.core.errors import InputError, UniOrchError
from uniorch.core.formats.checkpoints import DamagedError, manifest_of
from uniorch.core.formats.files import read_json, write_json
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.worker_protocol import load_plan
from uniorch.device.dtypes import DTYPES
from uniorch.train.checkpoint.dcp import SavedTensors
from uniorch.train.checkpoint.loading import verify_share
from uniorch.train.checkpoint.pretrained.parts import Part, Trained
from uniorch.train.checkpoint.pretrained.safetensors_files import SafetensorsFiles

log = logging.getLogger(__name__)


def export(
    output: OutputFolder, step: int, target: Path, dtype: torch.dtype, *, adapter: bool, shard_bytes: int | None = None
) -> int:
    """``target`` appears only when it is complete. Step 0 means the newest intact checkpoint. Returns the step."""
    job, _ = load_plan(output.saved_plan)
    if adapter and job.lora is None:
        raise InputError(f"{output.path}: this run has no adapter; leave out --adapter")
    step = _intact_step(output, step)
    trained = Trained(SavedTensors(output.checkpoint(step)))
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        (folder := Path(scratch, "export")).mkdir()
        if job.factory:
            _write_factory_config(output, folder, dtype)
            parts = [trained.part(name, name, dtype) for name in trained.names]
        else:
            # A factory's run needs no transformers.
            from uniorch.train.checkpoint.pretrained.folder import prepare_adapter, prepare_model

            parts = (prepare_adapter if adapter else prepare_model)(job, output, trained, folder, dtype)
        _write_weights(folder, "adapter_model" if adapter else "model", parts, shard_bytes)
        folder.rename(target)
    return step


def _intact_step(output: OutputFolder, asked: int) -> int:
    for step in [asked] if asked else reversed(output.checkpoint_steps(incomplete=True)):
        folder = output.checkpoint(step)
        try:
            verify_share(folder, manifest_of(folder).get("files"))
        except DamagedError as error:
            if asked:
                raise InputError(f"--step: {error}; name another, or leave it out for the newest intact one") from None
            log.warning("%s; falling back to the one before", error)
        else:
            return step
    raise InputError(f"{output.checkpoints}: every checkpoint is damaged; restore one from a backup")


def _write_weights(folder: Path, stem: str, parts: list[Part], shard_bytes: int | None) -> None:
    outline = {name: meta for part in parts for name, meta in part.outline.items()}
    files = SafetensorsFiles(folder, stem, outline, shard_bytes)
    for part in parts:
        files.write(part.read())
    files.check_complete()


def _write_factory_config(run: OutputFolder, folder: Path, dtype: torch.dtype) -> None:
    if (path := run.model_files / "config.json").exists():
        write_json(folder / path.name, {**read_json(path), "dtype": str(dtype).removeprefix("torch.")})


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("output", type=Path)
    parser.add_argument("step", type=int)
    parser.add_argument("target", type=Path)
    parser.add_argument("precision", choices=DTYPES)
    parser.add_argument("--adapter", action="store_true")
    parser.add_argument("--shard-bytes", type=int)
    options = parser.parse_args()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.basicConfig(format="warning: %(message)s")
    folder, dtype = OutputFolder(options.output), DTYPES[options.precision]
    try:
        step = export(
            folder, options.step, options.target, dtype, adapter=options.adapter, shard_bytes=options.shard_bytes
        )
    except (UniOrchError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return getattr(error, "exit_status", 1)
    except KeyboardInterrupt:
        return 1
    print(f"Exported step {step} to {options.target}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
