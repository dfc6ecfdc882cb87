"""The workload of a job with a Hugging Face causal language model."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from typing import NamedTuple, get_args

import numpy as np
import torch

from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.job import Job
from uniorch.core.plan import SampleCost
from uniorch.train.data.batch import Batching, Microbatch, collate, group_samples
from uniorch.train.data.store import SampleStore
from uniorch.train.model.source import ModelSource
from uniorch.train.parallel.host_group import holds_everywhere
from uniorch.train.parallel.interruption import advance
from uniorch.train.parallel.rank_layout import RankLayout
from uniorch.train.parallel.stage_module import Findings
from uniorch.train.workloads.base import Backward, PassResult, persistent_buffers
from uniorch.train.workloads.kept_stages import KeptStages

# cuDNN's attention builds a plan for each new length, so it serves only data whose samples are all but equally long.
_ONE_LENGTH_SHARE = 0.999

log = logging.getLogger(__name__)


class Datasets(NamedTuple):
    """A run's samples. Once they are open, nothing that happens to their files can change them."""

    training: SampleStore
    held_out: SampleStore | None

    @classmethod
    def open(cls, job: Job, output: OutputFolder) -> Datasets:
        training = SampleStore(output.tokens / "data")
        if training.lengths.mean_tokens < _ONE_LENGTH_SHARE * training.lengths.most_tokens:
            torch.backends.cuda.enable_cudnn_sdp(False)
        return cls(training, SampleStore(output.tokens / "eval_data") if job.eval_data or job.eval_fraction else None)


class LanguageModelWorkload:
    frozen: frozenset[str] = frozenset()

    def __init__(self, source: ModelSource, datasets: Datasets, layout: RankLayout, kept: KeptStages) -> None:
        job = source.job
        self._layout, self._kept = layout, kept
        self.dataset, self.eval_dataset = datasets
        self.nominal_targets = job.sequence_length
        self._sample_cost = layout.plan.sample_cost or SampleCost(per_token=1 / job.sequence_length)
        self._batching: Batching = "single"
        self._stages = kept.stages_for(source, layout)
        self.shards = [shard for stage in self._stages for shard in stage.shards]
        self.buffers = {} if source.family else self._all_buffers(source)
        self.weight_users = {user: used for stage in self._stages for user, used in stage.weight_users.items()}
        self._pipeline = None
        if len(layout.replica.stages) > 1:
            from uniorch.train.parallel.pipeline_parallel import Pipeline  # Slow to import.

            self._pipeline = Pipeline(self._stages, layout)

    def _all_buffers(self, source: ModelSource) -> dict[str, torch.Tensor]:
        """Also those of other stages, so that checkpoints are the same under every layout."""
        held = {name: each for stage in self._stages for name, each in persistent_buffers(stage.model).items()}
        return {
            name: held[name] if name in held else source.tensor(name).to(self._layout.device)
            for name in self._stages[0].buffer_names
        }

    def start(self, *, quietly: bool) -> None:
        """All ranks take the best way to batch that every stage allows."""
        layout, own = self._layout, self._kept.findings
        [all_know] = holds_everywhere([bool(own)])
        tries_alone = not layout.tensor_group and layout.plan.sharding != "full"
        if all_know or (own and tries_alone):
            for stage, findings in zip(self._stages, own, strict=True):
                stage.adopt(findings)
        else:
            own = self._kept.findings = self._inspect()
        best_first = get_args(Batching)
        allowed = holds_everywhere([all(way in findings.ways for findings in own) for way in best_first])
        self._batching = best_first[allowed.index(True)]
        if not quietly:
            self._warn_of_slow_ways()

    def _warn_of_slow_ways(self) -> None:
        layout = self._layout
        name = type(self._stages[0].model).__name__
        if layout.rank == 0 and self._batching != "packed" and self.dataset.lengths.ragged:
            how = "are padded" if self._batching == "padded" else "run one at a time"
            log.warning("packed rows would affect each other in %s, so they %s", name, how)
        if layout.reports_loss and not layout.replica_index and not self._stages[-1].chunks_logits:
            log.warning("%s has an unusual head, so all logits are computed; lower microbatch_size if need be", name)

    def _inspect(self) -> list[Findings]:
        return [stage.findings(self._layout.device, self._layout.dtype) for stage in self._stages]

    def _group(self, tokens: list[int], costs: list[float], *, training: bool) -> list[list[int]]:
        """The samples of each micro-batch. It is asked once in every pass, also in one without samples."""
        return group_samples(tokens, costs, self._layout.replica, self._batching)

    def costs(self, dataset: SampleStore, indices: Sequence[int]) -> np.ndarray:
        """A sample without a target adds nothing to the loss, and is not run."""
        tokens, targets = dataset.sizes(indices).astype(np.float64).T
        return self._sample_cost.of(tokens, targets) * (targets > 0)

    def run(self, dataset: SampleStore, indices: Sequence[int], backward: Backward | None) -> PassResult:
        tokens, targets = dataset.sizes(indices).T
        useful = np.asarray(indices, dtype=np.int64)[targets > 0].tolist()
        groups = self._group(
            tokens[targets > 0].tolist(), self.costs(dataset, useful).tolist(), training=bool(backward)
        )
        batches = (
            collate([dataset[useful[at]] for at in group], self._layout.device, packed=self._batching == "packed")
            for group in groups
        )
        for stage in self._stages:
            if stage.model.training != bool(backward):
                stage.model.train(bool(backward))
        if backward:
            backward.begin(len(groups))
        scale = backward.scale if backward else None
        with torch.set_grad_enabled(bool(backward)):
            if self._pipeline:
                loss, busy = self._pipeline.run(list(batches), scale)
            else:
                loss, busy = self._in_turn(batches, scale), None
        return PassResult(loss, int(targets.sum()), int(tokens.sum()), busy)

    def _in_turn(self, batches: Iterable[Microbatch], scale: float | None) -> torch.Tensor:
        """Gradient accumulation."""
        total = torch.zeros((), device=self._layout.device)
        for batch in batches:
            advance()
            loss = self._stages[0](batch, loss_scale=scale or 1.0)
            if scale is not None:
                (loss * scale).backward()
            total += loss.detach()
        return total
