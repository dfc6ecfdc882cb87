"""Reads single tensors from a model's weight files."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import safe_open

from uniorch.core.errors import InputError
from uniorch.core.formats.files import read_json

_NAMES = ("model.safetensors", "pytorch_model.bin")
_OTHER_WEIGHTS = ("*.safetensors", "*.gguf", "*.h5", "*.msgpack", "*.onnx", "pytorch_model*.bin", "*.pth")


def weight_paths(folder: Path) -> list[Path]:
    """Empty for a folder that holds a config alone. Weights that cannot be read must not pass for that."""
    for name in _NAMES:
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            return [folder / file for file in sorted(set(read_json(index).get("weight_map", {}).values()))]
    if other := next((path for pattern in _OTHER_WEIGHTS for path in folder.glob(pattern)), None):
        raise InputError(
            f"{other}: is not a complete set of weights as save_pretrained writes it; convert or remove it"
        )
    return []


class WeightFiles:
    """A file is opened for each tensor and closed again, so that its mapped pages do not pile up in memory."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._where: dict[str, Path] = {}
        for path in paths:
            try:
                self._where |= dict.fromkeys(_keys(path), path)
            except Exception as error:  # A damaged file can fail in any way.
                raise InputError(f"{path}: cannot be read ({error!s:.200}); download or save it again") from None

    def read_into(self, target: torch.Tensor, names: Iterable[str]) -> None:
        """From the first of ``names`` that the files have."""
        names = list(names)
        name = next((name for name in names if name in self._where), None)
        if name is None:
            raise InputError(
                f"{next(iter(self._where.values())).parent}: the weights lack {names[0]}; check config.json"
            )
        path = self._where[name]
        if path.suffix == ".safetensors":
            with safe_open(path, framework="pt") as file:
                values = file.get_tensor(name)
        else:
            values = _unpickle(path)[name]
        if values.shape != target.shape:
            raise InputError(
                f"{path}: {name} has shape {tuple(values.shape)}, but config.json asks for {tuple(target.shape)}; "
                "restore the model's own config"
            )
        target.detach().copy_(values)


def _keys(path: Path) -> list[str]:
    if path.suffix != ".safetensors":
        return list(_unpickle(path))
    with safe_open(path, framework="pt") as file:
        return list(file.keys())


def _unpickle(path: Path) -> dict[str, torch.Tensor]:
    with path.open("rb") as file:
        mappable = file.read(2) == b"PK"
    return torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
