"""Every use that the worker makes of another library's private names, so that an upgrade has one place to check."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

DispatchMode = TorchDispatchMode


def cpu_has_bf16() -> bool:
    """Whether oneDNN multiplies bf16 on this processor. On some it does so by converting, which gains nothing."""
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def safetensors_dtype(name: str) -> torch.dtype:
    """The type that a safetensors header calls ``name``."""
    from safetensors.torch import _getdtype

    return _getdtype(name)


def attention_implementation(model: Any) -> str:
    """The name under which a Hugging Face model looks up its attention function and its mask."""
    return model.config._attn_implementation


def configured_attention(config: Any) -> str | None:
    """The attention that a config.json asks for. Building a model from the config overwrites it."""
    return config._attn_implementation


def set_attention_implementation(model: Any, name: str) -> None:
    """The public setter refuses models that do not declare the attention interface, though a plugin may adapt them."""
    model.config._attn_implementation = name


def new_group_of_members(purpose: str, ranks: list[int], **options: Any) -> Any:
    """A process group that only its members need to make.

    Torch names a group by counting those before it, so every rank would have to make every group. Its
    ``use_local_synchronization`` counts a rank's own groups instead, which differ between unequal replicas.
    """
    world: Any = dist.distributed_c10d._world
    counted = world.group_count
    world.group_count = int.from_bytes(hashlib.sha256(repr((purpose, ranks)).encode()).digest()[:7], "little")
    try:
        return dist.new_group(ranks, **options)
    finally:
        world.group_count = counted


@contextmanager
def fresh_world() -> Iterator[None]:
    """Around ``init_process_group``, in a process that may have called it before.

    A call that failed leaves torch's count of groups raised, and this rank would name the next world unlike the others.
    One that succeeds wraps the exception hook once more.
    """
    world: Any = dist.distributed_c10d._world
    world.group_count = 0
    hook = sys.excepthook
    try:
        yield
    finally:
        sys.excepthook = hook


def forget_forward(stage: Any, microbatch: int) -> None:
    """A pipeline stage keeps a micro-batch's input and output for its backward pass, even where none will come."""
    stage.fwd_cache.pop(microbatch, None)


def set_receive_buffer(stage: Any, microbatch: int, buffer: torch.Tensor, *, gradient: bool) -> None:
    """Replaces the tensor in which a pipeline stage receives a micro-batch's input, or its output's gradient."""
    (stage.grad_recv_info if gradient else stage.args_recv_info)[microbatch][0].buffer = buffer


def allow_any_shape(stage: Any) -> None:
    """Older releases of torch check each micro-batch against the shapes that the stage was declared with."""
    stage._validate_fwd_input = stage._validate_fwd_outputs = lambda *_: None


def skip_handshakes(stage: Any) -> None:
    """Each release of torch greets its neighbours in its own way, and a pipeline may span releases.

    None of it is needed: TCCL's links are already up, and the vote would find that every stage declares its shapes.
    """
    stage._get_init_p2p_neighbors_ops = list
    stage._warmup_forward_vote = stage._warmup_backward_result = lambda *_, **__: torch.ones(1, dtype=torch.int32)


def configure_compiler() -> None:
    """For layers whose rows differ in length, and which may be recomputed."""
    from torch._dynamo import config
    from torch.fx.experimental import _config as shapes

    # One function, such as peft's forward, serves projections of several shapes, with and without gradients.
    config.cache_size_limit = 64
    # A norm's epsilon and other settings are constants, not inputs.
    config.specialize_float = True
    # Sizes that happen to be equal at first, such as a row's length and a head's width, need not stay so.
    shapes.use_duck_shape = False
    # A recomputation must find the graph that its forward pass took, even if a more general one has come since.
    if keep_order := getattr(torch._C._dynamo.eval_frame, "_set_lru_cache", None):
        keep_order(False)


def compiler_errors() -> type[Exception]:
    """The base of what torch.compile raises when it cannot compile."""
    from torch._dynamo.exc import TorchDynamoException

    return TorchDynamoException
