"""A torch device that is not the CPU, though it computes there, for code that has no accelerator to run on.

It refuses what an accelerator refuses: host tensors among its operands, and ``numpy()``. It is stricter in one way:
touching memory that another stream has written, before anyone has waited for that stream, raises instead of racing.
"""

import contextlib
import ctypes
import functools
import types
import warnings

import torch
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.vendors.standins.streams import (
    Event,
    Stream,
    counts,
    current_stream,
    finish,
    on_stream,
    reach,
    set_stream,
    synchronize,
)

aten = torch.ops.aten
CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
TOTAL_BYTES = 80 << 30
# These only describe memory, so the CPU's kernels serve any device.
METADATA = (
    "as_strided",
    "view",
    "view.dtype",
    "_reshape_alias",
    "unfold",
    "view_as_real",
    "view_as_complex",
    "set_.source_Storage_storage_offset",
)
MAY_MIX = {"copy_", "_copy_from", "index", "index_put_", "_index_put_impl_"}
# Their result, or its shape, is a value on the device.
READING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_consecutive", "bincount"}

_pointer_of = ctypes.pythonapi.PyCapsule_GetPointer
_pointer_of.restype, _pointer_of.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]


class Allocation:
    """Lives as long as a block of the device's memory."""

    allocated_bytes = peak_bytes = 0

    def __init__(self, size_bytes):
        self._size_bytes = size_bytes
        Allocation.allocated_bytes += size_bytes
        Allocation.peak_bytes = max(Allocation.peak_bytes, Allocation.allocated_bytes)

    def __del__(self):
        type(self).allocated_bytes -= self._size_bytes


def on_host(tensor):
    """The same memory, as the CPU sees it."""
    storage = tensor.untyped_storage()
    host = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return torch.empty(0, dtype=tensor.dtype).set_(host, tensor.storage_offset(), tensor.shape, tensor.stride())


def _on_device(tensor):
    """DLPack's device type 12 is torch's for an out-of-tree device, and the tensor keeps the host's memory alive."""
    capsule = torch.to_dlpack(tensor.detach())
    ctypes.c_int32.from_address(_pointer_of(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)).value = 12
    made = torch.from_dlpack(capsule)
    made.untyped_storage().allocation = Allocation(made.untyped_storage().nbytes())
    return made


def _run_on_host(operator, *args, **kwargs):
    name, originals, from_host = operator.overloadpacket.__name__, {}, []

    def unwrap(tensor):
        if tensor.is_cpu:
            from_host.append(tensor)
            return tensor
        host = on_host(tensor)
        if not tensor.untyped_storage().nbytes():  # An output that the operator will resize.
            host = torch.empty(tensor.shape, dtype=tensor.dtype)
        originals[id(host)] = host, tensor
        return host

    host_args, host_kwargs = tree_map_only(torch.Tensor, unwrap, (args, kwargs))
    if name not in MAY_MIX and any(tensor.dim() for tensor in from_host):
        raise RuntimeError(f"{name}: expected all tensors to be on the same device, but found the CPU too")
    if host_kwargs.get("device") is not None:
        host_kwargs["device"] = torch.device("cpu")
    schema, written = operator._schema.arguments, []
    for argument, value in [*zip(schema, args, strict=False), *((a, kwargs.get(a.name)) for a in schema)]:
        if argument.alias_info is not None and argument.alias_info.is_write:
            tree_map_only(torch.Tensor, written.append, value)
    if name.startswith("bitwise_"):  # A number that torch had wrapped arrives bare, and these do not take it back.
        pairs = zip(schema, host_args, strict=False)
        host_args = [torch.as_tensor(value) if str(argument.type) == "Tensor" else value for argument, value in pairs]
    reach(current_stream().marks())
    if name == "mm" and "out" in kwargs:  # A CPU is very slow in 16 bits.
        result = host_kwargs["out"].copy_(torch.mm(*(each.float() for each in host_args)))
    else:
        result = operator(*host_args, **host_kwargs)

    def wrap(tensor):
        if id(tensor) not in originals:
            return tensor if any(tensor is each for each in from_host) else _noting(written, _on_device(tensor))
        original = originals[id(tensor)][1]
        if original.shape != tensor.shape:
            fresh = _on_device(tensor)
            original.set_(fresh.untyped_storage(), 0, fresh.shape, fresh.stride())
        return original

    result = tree_map_only(torch.Tensor, wrap, result)
    stream = current_stream()
    stream.touch(name, [tensor for _, tensor in originals.values()], [each for each in written if not each.is_cpu])
    _count(name, args, from_host, stream)
    return result


def _count(name, args, from_host, stream):
    """As on a real device, a read waits for its stream, and so does a copy that was not told otherwise."""
    waits = False
    if name == "copy_" and from_host:
        waits, down = not any(args[2:]), args[0].is_cpu
        counts["bytes_to_host" if down else "bytes_to_device"] += args[0].nbytes
        counts["reads" if down else "syncs"] += down or waits
    elif name in READING or (name == "index" and any(getattr(each, "dtype", None) == torch.bool for each in args[1])):
        waits = True
        counts["reads"] += 1
    if waits:
        finish(stream.marks())


def _noting(written, tensor):
    written.append(tensor)
    return tensor


def _empty(size, stride=None, *, dtype=None, memory_format=None, **_):
    made = torch.empty(size, dtype=dtype) if stride is None else torch.empty_strided(size, stride, dtype=dtype)
    return _on_device(made.fill_(float("nan")) if made.is_floating_point() else made)


def _autocast(operator, *args):
    kind = args[0].device.type
    dtype = torch.get_autocast_dtype(kind)
    with torch.autocast(kind, dtype, enabled=False):
        return operator(*tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype), args))


def install(name, names):
    """Registers the device type ``name``, and returns its module. ``names()`` lists the devices that are visible."""
    module, selected = types.ModuleType(f"torch.{name}"), []

    def set_device(device):
        if isinstance(device, int):
            if not 0 <= device < len(names()):
                raise RuntimeError("invalid device ordinal")
            selected.append(device)

    vars(module).update(
        Stream=Stream,
        Event=Event,
        current_stream=current_stream,
        set_stream=set_stream,
        stream=on_stream,
        set_device=set_device,
        current_device=lambda: selected[-1] if selected else 0,
        device_count=lambda: len(names()),
        get_device_name=lambda index: names()[index],
        is_available=lambda: bool(names()),
        is_initialized=lambda: bool(selected),
        mem_get_info=lambda _: (TOTAL_BYTES, TOTAL_BYTES),
        memory_allocated=lambda _=None: Allocation.allocated_bytes,
        max_memory_allocated=lambda _=None: Allocation.peak_bytes,
        reset_peak_memory_stats=lambda _=None: setattr(Allocation, "peak_bytes", Allocation.allocated_bytes),
        synchronize=synchronize,
        empty_cache=lambda: None,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        manual_seed_all=lambda _: None,
        get_rng_state=lambda *_: torch.get_rng_state(),
        set_rng_state=lambda *_: None,
        device=lambda _: contextlib.nullcontext(),
        _is_in_bad_fork=lambda: False,
    )
    _setup_privateuseone_for_python_backend(name, module)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About the kernel that it overrides.
        _register_kernels(module)
    _device_constructors()  # Remembers the plain function, which "with torch.device(...)" must go on redirecting.
    plain_empty = torch.empty
    torch.empty = lambda *args, pin_memory=False, **kwargs: plain_empty(*args, **kwargs)
    torch.Tensor.pin_memory = lambda tensor: tensor.clone()
    # A device written in Python has no pool of streams, so a future's callbacks run on their caller's.
    plain_future = torch.futures.Future.__init__
    torch.futures.Future.__init__ = lambda future, devices=None: plain_future(future)
    torch.Tensor.record_stream = lambda tensor, stream: None
    return module


def _register_kernels(module):
    module.libraries = kernels, fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    fallback.fallback(_run_on_host, "PrivateUse1")
    kernels.impl("empty.memory_format", _empty, "PrivateUse1")
    kernels.impl("empty_strided", _empty, "PrivateUse1")
    kernels.impl("copy_", lambda *args: _run_on_host(aten.copy_.default, *args), "PrivateUse1")
    fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in ("matmul", "linear"):
        kernels.impl(name, functools.partial(_autocast, getattr(aten, name).default), "AutocastPrivateUse1")
    # As torch_npu does, so that a parameter's data can move here.
    kernels.impl("_has_compatible_shallow_copy_type", lambda a, b: a.is_meta == b.is_meta, "CompositeImplicitAutograd")
    for name in METADATA:
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(aten, packet), overload or "default")
        kernels.impl(name, lambda *args, operator=operator: operator.redispatch(CPU, *args), "PrivateUse1")
