"""The public import path of :func:`decide`, which asks a policy as the live scheduler does."""

from uniorch.hhem.scheduling.decision import decide

__all__ = ["decide"]
