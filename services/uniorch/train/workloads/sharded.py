"""The workload of a language model under full sharding."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from uniorch.core.data_plane.transfers import pace_of
from uniorch.train.data.batch import group_samples
from uniorch.train.model.anatomy import anatomy_of
from uniorch.train.model.source import ModelSource
from uniorch.train.parallel.interruption import advance
from uniorch.train.parallel.keepalive import peers_kept_waiting
from uniorch.train.parallel.rank_layout import RankLayout
from uniorch.train.parallel.sharded.hooks import ChunkHooks
from uniorch.train.parallel.sharded.loading import StageWeights
from uniorch.train.parallel.sharded.parameters import ShardedParameters
from uniorch.train.parallel.stage_module import Findings
from uniorch.train.workloads.causal_lm import Datasets, LanguageModelWorkload
from uniorch.train.workloads.kept_stages import KeptStages


class ShardedWorkload(LanguageModelWorkload):
    """Its stages are built without weights. Every pass takes all holders of those, so the ranks agree on each first."""

    def __init__(self, source: ModelSource, datasets: Datasets, layout: RankLayout, kept: KeptStages) -> None:
        outline = source.outline
        if (anatomy := anatomy_of(outline, source.family)) is None:
            raise source.job.error("sharding", f"{type(outline).__name__} is not one stack of layers; use optimizer")
        super().__init__(source, datasets, layout, kept)
        held = StageWeights(self._stages, anatomy, source, layout)
        self.weights = ShardedParameters(held.weights, layout)
        with peers_kept_waiting():
            self.weights.fill(partial(_initial_values, held))
        self._trying = False
        self._forward_passes: Counter[int] = Counter()
        for chunk, (stage, layers) in enumerate(zip(self._stages, layout.chunks, strict=True)):
            hooks = ChunkHooks(stage.model, anatomy, chunk, layers, self.weights.reach)
            stage.run_pass = partial(self._run_forward, hooks, chunk)

    def _inspect(self) -> list[Findings]:
        """Stages need unequally many trials, so each goes on until no rank has another."""
        self._trying = True
        findings = super()._inspect()
        self._trying = False
        while any(self.weights.begin_passes(0, "trial").values()):
            pass
        return findings

    def _group(self, tokens: list[int], costs: list[float], *, training: bool) -> list[list[int]]:
        """The samples are spread over as many rounds as any replica of this pace needs, the dearest round first."""
        replica = self._layout.replica
        groups = super()._group(tokens, costs, training=training)
        rounds = self.weights.begin_passes(len(groups), "training" if training else "evaluation")[pace_of(replica)]
        self._forward_passes.clear()
        if len(groups) < rounds:
            spread = [each for each in group_samples(tokens, costs, replica, self._batching, rounds) if each]
            groups = spread if len(spread) <= rounds else groups
        groups.sort(key=lambda group: -sum(costs[index] for index in group))
        if groups and len(replica.stages) > 1:  # The order of a pipeline's passes depends on their number.
            groups += [[] for _ in range(rounds - len(groups))]
        return groups

    def _run_forward(self, hooks: ChunkHooks, chunk: int, forward: Callable[[], Any]) -> Any:
        if self._trying:
            self.weights.begin_passes(1, "trial")
            self._forward_passes.clear()
        self._forward_passes[chunk] += 1
        return hooks.run_forward(self._forward_passes[chunk] - 1, forward)


def _initial_values(held: StageWeights, name: str) -> Any:
    advance()
    return held.initial_values(name)
