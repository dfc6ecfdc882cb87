"""A worker's line to its agent: the ``link`` itself, its ``progress`` for the watch on hangs, and each ``store``."""

from uniorch.train.agent_link.link import AgentLink, SupersededError

__all__ = ["AgentLink", "SupersededError"]
