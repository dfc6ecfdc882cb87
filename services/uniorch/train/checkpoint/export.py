"""Turns a checkpoint into a Hugging Face folder, holding one tensor or layer at a time. ``uniorch export`` runs it."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from uniorch.core.errors import InputError, UniOrchError
from uniorch.core.family import model_families
from uniorch.core.formats.files import read_json, write_json
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.host.plugin_loader import Plugins
from uniorch.core.job import Job
from uniorch.core.worker_protocol import load_plan
from uniorch.device.dtypes import DTYPES
from uniorch.train.checkpoint.dcp import SavedTensors
from uniorch.train.checkpoint.manager import BUFFER, read_manifest
from uniorch.train.checkpoint.safetensors_file import write_safetensors
from uniorch.train.model.lora import ADAPTER, base_name, is_adapter
from uniorch.train.parallel.zero_optimizer import WEIGHT

Tensors = Iterator[tuple[str, torch.Tensor]]
_ADAPTER_CONFIG = "adapter_config.json"


def export(output: OutputFolder, step: int, target: Path, dtype: torch.dtype, *, adapter: bool) -> None:
    """``target`` appears only when it is complete."""
    job, _ = load_plan(output.saved_plan)
    read_manifest(output.checkpoint(step))
    if adapter and job.lora is None:
        raise InputError(f"{output.path}: this run has no adapter; leave out --adapter")
    saved = SavedTensors(output.checkpoint(step))
    keys = {name: key for key in saved.entries for kind, _, name in [key.partition("/")] if kind in (WEIGHT, BUFFER)}
    if adapter:
        keys = {f"base_model.model.{n.replace(f'.{ADAPTER}.', '.')}": key for n, key in keys.items() if is_adapter(n)}
    names, tensors = list(keys), ((name, saved.tensor(key)) for name, key in keys.items())
    if job.lora and not adapter:
        names, tensors = _merged(job, saved)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        (folder := Path(scratch, "export")).mkdir()
        for path in output.model_files.glob("*"):
            if path.name != ("config.json" if adapter else _ADAPTER_CONFIG):
                shutil.copyfile(path, folder / path.name)
        if (config := folder / "config.json").exists():
            write_json(config, {**read_json(config), "dtype": str(dtype).removeprefix("torch.")})
        converted = ((name, each.to(dtype) if each.is_floating_point() else each) for name, each in tensors)
        write_safetensors(folder / ("adapter_model.safetensors" if adapter else "model.safetensors"), names, converted)
        folder.rename(target)


def _merged(job: Job, saved: SavedTensors) -> tuple[list[str], Any]:
    """A LoRA checkpoint holds only the adapters, so the frozen weights come from where the run had them."""
    from uniorch.train.model.source import ModelSource

    source = ModelSource(job, model_families(Plugins.installed()))
    model = source.meta_model() if source.family else source.whole()
    distinct = dict(model.named_parameters()).keys() | (model.state_dict().keys() & dict(model.named_buffers()).keys())
    names = [name for name in model.state_dict() if name in distinct]

    def unit_tensors(path: str) -> Tensors:
        unit = model.get_submodule(path)
        with torch.no_grad():
            for name, parameter in unit.named_parameters(path):
                if is_adapter(name):
                    parameter.copy_(saved.tensor(f"{WEIGHT}/{name}"))
            for module in unit.modules():
                if hasattr(module, "base_layer"):
                    module.merge()
        for name, values in unit.state_dict(prefix=f"{path}." if path else "").items():
            if name in distinct and not is_adapter(name):
                yield base_name(name), values

    def tensors() -> Tensors:
        if source.family is None:
            yield from unit_tensors("")
            return
        for path in source.units(model):
            if any(name.startswith(f"{path}.") for name in names):
                source.fill(model, path)
                yield from unit_tensors(path)
                model.get_submodule(path).to_empty(device="meta")

    return names, tensors()


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("output", type=Path)
    parser.add_argument("step", type=int)
    parser.add_argument("target", type=Path)
    parser.add_argument("precision", choices=DTYPES)
    parser.add_argument("--adapter", action="store_true")
    options = parser.parse_args()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        folder = OutputFolder(options.output)
        export(folder, options.step, options.target, DTYPES[options.precision], adapter=options.adapter)
    except (UniOrchError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return getattr(error, "exit_status", 1)
    except KeyboardInterrupt:
        return 1
    print(f"Exported step {options.step} to {options.target}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
