"""Everything that leans on a private or undocumented part of torch."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

# torch's stubs describe the C++ overloads of ProcessGroup, not the methods that it calls on a Python subclass.
_ProcessGroup: Any = dist.ProcessGroup
_OP_NAMES = {op.value: name.lower() for name, op in dist.ReduceOp.RedOpType.__members__.items()}

# What releases before 2.13 call these methods.
_OLDER_NAMES = {
    "_allgather_base": "all_gather_single",
    "_reduce_scatter_base": "reduce_scatter_single",
    "alltoall_base": "all_to_all_single",
    "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
}


class GroupBase(_ProcessGroup):
    """What torch expects of a process group written in Python, beyond the collectives."""

    def __init_subclass__(cls) -> None:
        for older, current in _OLDER_NAMES.items():
            setattr(cls, older, getattr(cls, current))

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._store = store
        self._name = self._description = ""

    def getBackendName(self) -> str:
        return "tccl"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self._store

    def _get_backend(self, device: torch.device) -> Any:
        """``init_process_group(device_id=...)`` asks the device's backend whether it can split."""
        if device.type == "cpu":
            return super()._get_backend(device)
        return SimpleNamespace(supports_splitting=False, supports_coalescing=False, name=self.getBackendName)


def reduce_op(opts: Any) -> tuple[str, float | torch.Tensor | None]:
    """The op's name and, for PREMUL_SUM, its factor. ``opts`` is an options object, a bare op or None."""
    if opts is None:
        return "sum", None
    op = getattr(opts, "reduceOp", opts)
    name = _OP_NAMES[getattr(op, "op", op).value]
    return name, op.__getstate__()[1] if name == "premul_sum" else None


def device_types() -> list[str]:
    """The CPU, CUDA or ROCm, Intel's GPUs, and a vendor's out-of-tree device such as "npu"."""
    return list(dict.fromkeys(["cpu", "cuda", "xpu", torch._C._get_privateuse1_backend_name()]))


def gloo_backend(store: dist.Store, rank: int, size: int, address: str, timeout: Any) -> Any:
    """A Gloo backend that listens on this address, instead of the one that the host's name resolves to."""
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=address)]
    options._timeout = timeout
    return dist.ProcessGroupGloo(store, rank, size, options)


def all_gather_single(backend: Any, output: torch.Tensor, tensor: torch.Tensor) -> dist.Work:
    return _method(backend, "_allgather_base")(output, tensor)


def reduce_scatter_single(backend: Any, output: torch.Tensor, tensor: torch.Tensor, opts: Any) -> dist.Work:
    return _method(backend, "_reduce_scatter_base")(output, tensor, opts)


def all_to_all_single(backend: Any, *operands: Any) -> dist.Work:
    return _method(backend, "alltoall_base")(*operands, dist.AllToAllOptions())


def shut_down(backend: Any) -> None:
    """torch 2.6 has only the private name, and only for NCCL. Any other backend ends when it is dropped."""
    if method := getattr(backend, "shutdown", None) or getattr(backend, "_shutdown", None):
        method()


def _method(backend: Any, older: str) -> Any:
    return getattr(backend, _OLDER_NAMES[older], None) or getattr(backend, older)
