"""Everything that leans on a private or undocumented part of torch."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

# torch's stubs describe the C++ overloads of ProcessGroup, not the methods that it calls on a Python subclass.
_ProcessGroup: Any = dist.ProcessGroup
_c10d: Any = torch._C._distributed_c10d
AllgatherOptions = _c10d.AllgatherOptions
_OP_NAMES = {op.value: name.lower() for name, op in dist.ReduceOp.RedOpType.__members__.items()}

# What releases before 2.13 call these methods.
_OLDER_NAMES = {
    "all_gather_single": "_allgather_base",
    "reduce_scatter_single": "_reduce_scatter_base",
    "all_to_all_single": "alltoall_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
}


def keep_from_compiler(*classes: type) -> None:
    """Hides the classes' methods, and all that they call, from ``torch.compile``, as a backend in C++ is hidden.

    Unlike ``torch.compiler.disable``, this costs nothing per call and does not import the compiler. It needs torch 2.7.
    """
    frames: Any = torch._C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):
        return
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for method in [method for cls in classes for _, method in inspect.getmembers(cls, inspect.isfunction)]:
        frames.set_code_exec_strategy(method.__code__, skip)
        method._torchdynamo_disable = True  # type: ignore[attr-defined]


def forget_failed_world() -> None:
    """Torch counts a world that did not start, and would name this rank's next one unlike its peers'."""
    if not dist.is_initialized():
        dist.distributed_c10d._world.group_count = 0


class GroupBase(_ProcessGroup):
    """What torch expects of a process group written in Python, beyond the collectives."""

    def __init_subclass__(cls) -> None:
        for current, older in _OLDER_NAMES.items():
            if current in vars(cls):
                setattr(cls, older, getattr(cls, current))
        keep_from_compiler(cls)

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

    @property
    def _device_types(self) -> list[torch.device]:
        """Asynchronous checkpoints look for the CPU here."""
        return [torch.device(name) for name in device_types()]

    def _get_backend(self, device: torch.device) -> Any:
        """``init_process_group(device_id=...)`` asks the device's backend whether it can split."""
        return SimpleNamespace(supports_splitting=False, supports_coalescing=False, name=self.getBackendName)


class RoutingGroupBase(GroupBase):
    """What torch expects of a group that has a backend for each type of device."""

    def __init__(self, store: dist.Store, rank: int, size: int, by_device: Mapping[str, dist.ProcessGroup]) -> None:
        super().__init__(store, rank, size)
        self._by_device = by_device
        self.groups: list[Any] = list({id(group): group for group in by_device.values()}.values())

    def group_for(self, device: torch.device | None) -> Any:
        if device is None or device.type not in self._by_device:
            served = " and ".join(self._by_device)
            raise RuntimeError(f"this group has backends for tensors on {served}, but none for {device}")
        return self._by_device[device.type]

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(name) for name in self._by_device]

    def _get_backend(self, device: torch.device) -> Any:
        return self.group_for(device)._get_backend(device)


def groups_by_device(own: dist.ProcessGroup, options: Any, backend_options: Any) -> dict[str, dist.ProcessGroup]:
    """The group for each type of device in the backend string that torch is working through. TCCL's is ``own``.

    torch does not tell a backend that string, so it is read from the caller's frame. The backends before "tccl" are in
    the group that torch has begun there. It stops at a backend written in Python, so those after it are made here.
    """
    frame = inspect.currentframe()
    while frame is not None and not {"backend_config", "pg"} <= frame.f_locals.keys():
        frame = frame.f_back
    if frame is None:
        return {}
    backends, begun = frame.f_locals["backend_config"].get_device_backend_map(), frame.f_locals["pg"]
    groups = {device.type: begun for device in begun._device_types}
    groups.update({device: own for device, backend in backends.items() if backend == "tccl"})
    if rest := {device: backend for device, backend in backends.items() if device not in groups}:
        backend = ",".join(f"{device}:{name}" for device, name in rest.items())
        groups.update(dict.fromkeys(rest, _unlisted_group(backend, options, backend_options)))
    return {device: groups[device] for device in backends}


def _unlisted_group(backend: str, options: Any, backend_options: Any) -> dist.ProcessGroup:
    """A group that torch makes and then forgets, so that no look-up by ranks or tag finds it."""
    c10d: Any = dist.distributed_c10d
    name = f"{options.group_id}-beside-tccl"
    group, _ = c10d._new_process_group_helper(
        options.group_size,
        options.group_rank,
        options.global_ranks_in_group,
        dist.Backend(backend),
        options.store,
        name,
        backend_options=backend_options,
        timeout=options.timeout,
        pg_tag=name,
    )
    world = c10d._world
    del world.pg_map[group], world.pg_names[group], world.pg_backend_config[group]
    del world.tags_to_pg[world.pg_to_tag.pop(group)]
    c10d._unregister_process_group(name)
    return group


graphs_take_outstanding_work = getattr(_c10d, "_allow_inflight_collective_as_graph_input", lambda: False)
"""Whether the program has said that a compiled graph may wait for a collective that was started outside it."""


def offer_to_graphs(work: dist.Work, tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        _c10d._register_work(tensor, work)


def withdraw_from_graphs(tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        torch.ops._c10d_functional.wait_tensor(tensor)


@functools.cache
def serve_functional_operators() -> torch.library.Library:
    """Adds kernels for the functional collectives whose own never reach a group written in Python."""
    library = torch.library.Library("_c10d_functional", "IMPL")
    for kernel in (_all_gather_into_tensor_out, _reduce_scatter_tensor_out, _batch_p2p_ops):
        name = kernel.__name__.removeprefix("_")
        if (packet := getattr(torch.ops._c10d_functional, name, None)) is not None:
            for key in ("CPU", "CUDA", "XPU", "PrivateUse1"):
                if not torch._C._dispatch_has_kernel_for_dispatch_key(packet.default.name(), key):
                    library.impl(name, functools.partial(_for_our_groups, kernel, packet.default), key)
    return library


def _for_our_groups(kernel: Any, operator: Any, *arguments: Any, **keywords: Any) -> Any:
    *operands, group = arguments
    group = _c10d._resolve_process_group(group) if isinstance(group, str) else group
    if isinstance(group, GroupBase):
        return kernel(group, *operands, **keywords)
    return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *arguments, **keywords)


def _all_gather_into_tensor_out(group: Any, tensor: torch.Tensor, size: int, out: torch.Tensor) -> torch.Tensor:
    offer_to_graphs(group.all_gather_single(out, tensor.contiguous(), _c10d.AllgatherOptions()), [out])
    return out


def _reduce_scatter_tensor_out(group: Any, tensor: torch.Tensor, op: str, size: int, out: torch.Tensor) -> torch.Tensor:
    options = dist.ReduceScatterOptions()
    options.reduceOp = getattr(dist.ReduceOp, op.upper())
    offer_to_graphs(group.reduce_scatter_single(out, tensor.contiguous(), options), [out])
    return out


def _batch_p2p_ops(group: Any, *columns: list[Any]) -> list[torch.Tensor]:
    """A receive gives its tensor. A send gives an empty one, and can be waited for through either."""
    results = []
    for kind, peer, tag, tensor in zip(*columns, strict=True):
        start, handles = (group.send, [tensor, tensor.new_empty(0)]) if kind == "isend" else (group.recv, [tensor])
        offer_to_graphs(start([tensor], peer, tag), handles)
        results.append(handles[-1])
    return results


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


def shut_down(backend: Any) -> None:
    """torch 2.6 has only the private name, and only for NCCL. Any other backend ends when it is dropped."""
    if method := getattr(backend, "shutdown", None) or getattr(backend, "_shutdown", None):
        method()


def method_of(backend: Any, name: str) -> Any:
    """A method of a backend or group, by its current name or else its older one."""
    return getattr(backend, name, None) or getattr(backend, _OLDER_NAMES[name])
