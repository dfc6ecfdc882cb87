"""The GPUs as HIP finds them: in the kernel driver's topology, and then through the masks."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path("/")
ROCR_MASK, HIP_MASK, CUDA_MASK = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
HYGON_VENDOR = 0x1D94
_XGMI = 11
_DEVICE_HEAPS = (1, 2)


@dataclass(frozen=True)
class Gpu:
    """A GPU or a partition of one, as the kernel's driver lists it.

    ``address`` is the PCI address. The partitions of one GPU differ in its last digit.
    """

    address: str
    uuid: str
    hygon: bool
    architecture: str
    memory_bytes: int
    link_bytes_per_second: float
    link_peers: int


def list_gpus() -> list[Gpu]:
    """In the runtime's order. It passes over processors, which may be Hygon's too, and what a container withholds."""
    nodes = _numbered(ROOT / "sys/class/kfd/kfd/topology/nodes")
    return [
        _gpu(node, found)
        for node, found in nodes.items()
        if found.get("simd_count") and os.access(ROOT / f"dev/dri/renderD{found.get('drm_render_minor')}", os.W_OK)
    ]


def left_by_rocr(environment: Mapping[str, str]) -> list[Gpu]:
    return _masked(list_gpus(), environment.get(ROCR_MASK))


def visible(environment: Mapping[str, str]) -> list[Gpu]:
    """HIP's mask counts within what ROCr's leaves. Without one, HIP heeds CUDA's."""
    return _masked(left_by_rocr(environment), environment.get(HIP_MASK, environment.get(CUDA_MASK)))


def _masked(gpus: Sequence[Gpu], mask: str | None) -> list[Gpu]:
    """The first entry that names no further GPU ends the list."""
    if mask is None:
        return list(gpus)
    chosen: list[Gpu] = []
    for entry in (entry.strip().upper() for entry in mask.split(",")):
        if re.fullmatch(r"[0-9]+", entry):
            matching = list(gpus[int(entry) : int(entry) + 1])
        else:
            matching = [gpu for gpu in gpus if len(entry) > len("GPU-") and gpu.uuid.startswith(entry)]
        if len(matching) != 1 or matching[0] in chosen:
            break
        chosen += matching
    return chosen


def _gpu(node: Path, found: Mapping[str, int]) -> Gpu:
    location, target = found.get("location_id", 0), found.get("gfx_target_version", 0)
    banks, links = _numbered(node / "mem_banks").values(), _numbered(node / "io_links").values()
    fabric = [link for link in links if link.get("type") == _XGMI and _is_gpu(node.parent / str(link.get("node_to")))]
    rates = [link.get("max_bandwidth", 0) * 1e6 for link in fabric or list(links)[:1]]
    return Gpu(
        address=f"{found.get('domain', 0):04x}:{location >> 8:02x}:{location >> 3 & 31:02x}.{location & 7}",
        uuid=f"GPU-{found['unique_id']:016X}" if found.get("unique_id") else "",
        hygon=found.get("vendor_id") == HYGON_VENDOR or (ROOT / "opt/hyhal").is_dir(),
        architecture=f"gfx{target // 10000}{target // 100 % 100:x}{target % 100:x}" if target else "",
        memory_bytes=sum(bank.get("size_in_bytes", 0) for bank in banks if bank.get("heap_type") in _DEVICE_HEAPS),
        link_bytes_per_second=sum(rates),
        link_peers=len(fabric),
    )


def _is_gpu(node: Path) -> bool:
    """Only a GPU's node can be withheld."""
    return _properties(node).get("simd_count") != 0


def _numbered(folder: Path) -> dict[Path, dict[str, int]]:
    entries = sorted((entry for entry in folder.glob("*") if entry.name.isdigit()), key=lambda entry: int(entry.name))
    return {entry: _properties(entry) for entry in entries}


def _properties(folder: Path) -> dict[str, int]:
    try:
        text = (folder / "properties").read_text()
    except OSError:
        return {}
    return {name: int(value) for name, value in re.findall(r"(?m)^(\w+) (\d+)\s*$", text)}
