"""What a scheduling policy sees and answers. The live scheduler and the simulator both speak this."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from uniorch.core.host.plugin_loader import Plugins

DEFAULT_POLICY = "hhem"
ROUND_SECONDS = 360.0


class Pool(NamedTuple):
    """The devices of one kind on one node. A kind is a chip type, or a part of one whose speed differs."""

    node: str
    kind: str


Allocation = Mapping[Pool, int]


@dataclass(frozen=True)
class Demand:
    """An unfinished job. It runs on ``min_devices`` to ``max_devices`` devices, and is rigid if the two are equal.

    ``speeds`` gives, for each kind that it can use, the whole job's steps a second on some numbers of such devices.
    ``least`` gives how many of a kind it would need if it had no other, for memory or for its time budget: the
    fractions that an allocation has of these must add up to one. A kind without an entry needs one device.
    """

    id: str
    arrival_seconds: float
    speeds: Mapping[str, Mapping[int, float]]
    devices: int
    min_devices: int
    max_devices: int
    least: Mapping[str, float] = field(default_factory=dict)
    # It may span kinds. If ``balanced``, each device then does a share that suits it; else the slowest sets the pace.
    mixed: bool = False
    balanced: bool = True
    # It runs on exactly these devices, or not at all.
    pinned: Allocation | None = None
    preemptible: bool = True
    # It has agreed to run as copies whose parameters are averaged, which changes its result.
    forkable: bool = False
    team: str = ""
    priority: int = 0
    weight: float = 1.0
    # None where the job's size is not known.
    remaining_steps: float | None = None
    done_steps: float = 0.0
    # What it runs on now, and when it last started, stopped or, failing both, arrived.
    held: Allocation = field(default_factory=dict)
    changed_seconds: float = 0.0
    # What stopping it and starting it again costs.
    restart_seconds: float = 0.0
    # Twice its gradients' size over the bandwidth between nodes, where ``speeds`` does not already count that.
    sync_seconds: float = 0.0


@dataclass(frozen=True)
class Quota:
    """A team's right to one chip type.

    A team is sure of ``share`` devices of a chip type. It may borrow idle ones up to ``limit``, if there is one.
    """

    share: int = 0
    limit: int | None = None


@dataclass(frozen=True)
class Snapshot:
    """The fleet and its unfinished jobs at one moment.

    ``capacity`` counts held devices too. ``chips`` names each kind's chip type, where that is not the kind itself.

    ``quotas`` is by team and chip type. ``memory`` is that of the previous decision, and None after a restart.
    """

    now_seconds: float
    capacity: Allocation
    jobs: tuple[Demand, ...]
    quotas: Mapping[tuple[str, str], Quota] = field(default_factory=dict)
    chips: Mapping[str, str] = field(default_factory=dict)
    memory: object = None
    # Held by jobs of lower priority, which are not shown. A policy may take these, but should prefer idle ones.
    occupied: Allocation = field(default_factory=dict)
    # Only in a simulation under Gavel's rules: the policy is asked at the end of each round, and never between.
    in_rounds: bool = False


@dataclass(frozen=True)
class Decision:
    """Every job that is to run from now on, with all of its devices. ``reasons`` says why each other one waits.

    The jobs in ``forked`` run as one copy per node. The policy is asked again at each change, and after
    ``review_seconds`` at the latest.
    """

    allocations: Mapping[str, Allocation]
    reasons: Mapping[str, str] = field(default_factory=dict)
    forked: frozenset[str] = frozenset()
    review_seconds: float | None = None
    memory: object = None


class Policy(ABC):
    """A scheduling policy.

    ``decide`` is a pure function: whatever it needs to remember goes into the decision's ``memory``.
    """

    name: str
    # It is simulated under Gavel's rules unless the user says otherwise.
    in_rounds = False

    @abstractmethod
    def decide(self, snapshot: Snapshot) -> Decision: ...


def policies(plugins: Plugins) -> dict[str, Policy]:
    return {policy.name: policy for policy in plugins.collect("uniorch_policies")}
