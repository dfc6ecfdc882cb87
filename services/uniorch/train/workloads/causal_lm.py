"""The workload of a job with a Hugging Face causal language model."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from uniorch.core.formats.run_folder import OutputFolder
from uniorch.train.data.batch import Microbatch, collate
from uniorch.train.data.store import SampleStore
from uniorch.train.model.source import ModelSource
from uniorch.train.parallel.model_parts import build_parts
from uniorch.train.parallel.rank_layout import Placement
from uniorch.train.workloads.base import Backward, PassResult, in_groups, persistent_buffers


class LanguageModelWorkload:
    def __init__(self, source: ModelSource, output: OutputFolder, placement: Placement) -> None:
        self._placement = placement
        self.dataset = SampleStore(output.tokens / "data")
        held_out = source.job.eval_data or source.job.eval_fraction
        self.eval_dataset = SampleStore(output.tokens / "eval_data") if held_out else None
        self.nominal_targets = source.job.sequence_length
        self._parts = build_parts(source, placement)
        self.shards = [shard for part in self._parts for shard in part.shards]
        self.buffers = {} if source.family else persistent_buffers(self._parts[0].model)
        self._pipeline = None
        if len(placement.replica.stages) > 1:
            from uniorch.train.parallel.pipeline_parallel import Pipeline  # Slow to import.

            self._pipeline = Pipeline(self._parts, placement, source.config.hidden_size)

    def run(self, dataset: SampleStore, indices: Sequence[int], backward: Backward | None) -> PassResult:
        drawn = [dataset[index] for index in indices]
        # Samples of like length share a micro-batch, which saves padding. One without a target adds nothing.
        samples = sorted((sample for sample in drawn if sample.targets), key=lambda sample: -len(sample.input_ids))
        groups = in_groups(samples, self._placement.replica.microbatch_count(len(samples)))
        batches = [collate(group, self._placement.device) for group in groups]
        for part in self._parts:
            if part.model.training != bool(backward):
                part.model.train(bool(backward))
        if backward:
            backward.begin(len(groups))
        scale = backward.scale if backward else None
        with torch.set_grad_enabled(bool(backward)):
            loss, busy = self._pipeline.run(batches, scale) if self._pipeline else (self._in_turn(batches, scale), None)
        targets, tokens = sum(sample.targets for sample in samples), sum(len(sample.input_ids) for sample in drawn)
        return PassResult(loss, targets, tokens, busy)

    def _in_turn(self, batches: Sequence[Microbatch], scale: float | None) -> float:
        losses = []
        for batch in batches:
            loss = self._parts[0](batch)
            if scale is not None:
                (loss * scale).backward()
            losses.append(loss.detach())
        return sum(map(float, losses))
