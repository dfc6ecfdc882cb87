"""Which module is the first to use each weight, so that the later weights can arrive while the first layers run."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn

from uniorch.train.model.anatomy import Anatomy
from uniorch.train.model.stages.dataflow import Dataflow


def weight_users(model: Any, anatomy: Anatomy, flow: Dataflow) -> dict[nn.Module, list[nn.Parameter]]:
    """Each layer with its weights, and each module between the layers and the head with its own and the head's.

    The loss uses the head's weights outside the head. A weight that is also found elsewhere, such as a tied one, is
    left out. So are those of a module whose weights the model's code uses from outside it.
    """
    layers = [anatomy.layer(index) for index in range(anatomy.layer_count)]
    closing = [path for path in flow.closing if path not in flow.strays]
    heads = [anatomy.head] if closing and anatomy.unit_of(anatomy.head) not in flow.strays else []
    paths = {path: [path] for path in layers if path not in flow.strays} | {path: [path, *heads] for path in closing}
    elsewhere = _parameters_outside(model, {model.get_submodule(path) for each in paths.values() for path in each})
    users: dict[nn.Module, list[nn.Parameter]] = {}
    for user, used in paths.items():
        weights = [each for path in used for each in model.get_submodule(path).parameters() if each not in elsewhere]
        if weights:
            users[model.get_submodule(user)] = weights
    return users


def _parameters_outside(module: nn.Module, skipped: set[nn.Module]) -> set[nn.Parameter]:
    inner = (_parameters_outside(child, skipped) for child in module.children() if child not in skipped)
    return set(module.parameters(recurse=False)).union(*inner)


def call_before(module: Any, action: Callable[[], None]) -> None:
    """Runs ``action`` before each call of the module, in place of an earlier one.

    Unlike a hook, it stays outside of what is compiled.
    """
    if "prologue" not in vars(module):
        module.__class__ = _with_prologue(module.__class__)
    module.prologue = action


@cache
def _with_prologue(kind: Any) -> type:
    def call(module: Any, *args: Any, **kwargs: Any) -> Any:
        module.prologue()
        return kind.__call__(module, *args, **kwargs)

    return type(kind.__name__, (kind,), {"__call__": call, "__module__": kind.__module__})
