"""The private names of torch that the device API uses, so that an upgrade has one place to check."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


def map_tensors(change: Callable[[torch.Tensor], Any], nested: Any) -> Any:
    return tree_map_only(torch.Tensor, change, nested)


def was_changed(tensor: torch.Tensor) -> bool:
    """Whether it was written to since it was made. Under inference mode nothing counts that, so it may have been."""
    return tensor.is_inference() or tensor._version > 0
