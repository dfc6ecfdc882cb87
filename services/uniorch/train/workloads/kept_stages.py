"""What a rank keeps of a language model from one attempt to the next."""

from __future__ import annotations

import gc
from typing import NamedTuple

from uniorch.core.job import Precision, Sharding
from uniorch.train.model.attention_probe import DeviceAttention
from uniorch.train.model.source import ModelSource
from uniorch.train.parallel.rank_layout import RankLayout
from uniorch.train.parallel.stage_builder import build_stages
from uniorch.train.parallel.stage_module import Findings, StageModule


class StageKind(NamedTuple):
    """All of a plan that a rank's stage modules depend on."""

    chunks: tuple[range, ...]
    tensor_rank: int
    tensor_degree: int
    precision: Precision
    recompute: bool
    sharding: Sharding

    @classmethod
    def of(cls, layout: RankLayout) -> StageKind:
        stage = layout.stage
        return cls(
            tuple(layout.chunks),
            layout.tensor_rank,
            len(stage.devices),
            stage.precision,
            stage.recompute,
            layout.plan.sharding,
        )


class KeptStages:
    """The stage modules with their frozen weights and compiled code, and what trials have found out about them.

    The trained weights in kept stages are stale. Under full sharding none are kept, since they hold no weights.
    """

    def __init__(self) -> None:
        self._stages: list[StageModule] = []
        self.findings: list[Findings] = []
        self._attention: dict[Precision, DeviceAttention] = {}
        self._kind: StageKind | None = None

    def stages_for(self, source: ModelSource, layout: RankLayout) -> list[StageModule]:
        """Collective. They are built anew unless they suit the layout, and their trained weights are to be restored."""
        kind, precision = StageKind.of(layout), layout.stage.precision
        if kind != self._kind:
            self.findings = []
        if self._stages and (kind != self._kind or not source.restored):
            self._stages = []
            gc.collect()  # A device may not have room for both.
        self._kind = kind
        if precision not in self._attention:
            self._attention[precision] = DeviceAttention(layout.backend, layout.plan.devices[layout.rank], precision)
        stages = build_stages(source, layout, self._attention[precision], self._stages)
        self._stages = [] if kind.sharding == "full" else stages
        return stages

    def detach(self) -> None:
        """At the end of an attempt."""
        for stage in self._stages:
            stage.detach()
