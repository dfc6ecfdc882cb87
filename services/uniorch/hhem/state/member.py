"""One node in the head's memory."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass

from uniorch.core.cluster import Node
from uniorch.rpc.channels import AgentAccess

DOWN_SECONDS = 15.0


@dataclass
class Member:
    """A node that has joined.

    ``drained`` is the reason, and None if it is not. ``trouble`` says why its devices could not be measured,
    and ``problems`` what its agent finds wrong with itself.
    """

    node: Node
    drained: str | None = None
    access: AgentAccess | None = None
    seen_at: float = -math.inf
    profile_at: float = -math.inf
    profile_failures: int = 0
    trouble: str = ""
    problems: tuple[str, ...] = ()

    @property
    def up(self) -> bool:
        return time.monotonic() - self.seen_at < DOWN_SECONDS

    @property
    def needs_profile(self) -> bool:
        is_measured = all(device.profile or device.problem for device in self.node.devices)
        return (bool(self.trouble) or not is_measured) and time.monotonic() >= self.profile_at
