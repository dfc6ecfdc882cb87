"""The import path that released vendor plugins use for :mod:`uniorch.core.host.deadline`."""

from uniorch.core.host.deadline import explain

__all__ = ["explain"]
