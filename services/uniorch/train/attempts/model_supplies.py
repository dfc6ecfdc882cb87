"""The supplies of a job with a language model."""

from __future__ import annotations

import importlib
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from uniorch.core.cluster import Device
from uniorch.core.family import model_families
from uniorch.core.formats.base_record import read_base_record
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.host.plugin_loader import Plugins
from uniorch.core.job import Job, Precision
from uniorch.core.plan import Plan
from uniorch.core.worker_protocol import Assignment
from uniorch.train.attempts.supplies import Work
from uniorch.train.attempts.world import world_of_one
from uniorch.train.claim import Claim
from uniorch.train.downloads import bring_tokens, download_weights
from uniorch.train.model.source import ModelSource
from uniorch.train.model.stages.cut import CutError
from uniorch.train.monitoring.flops import ModelFlops, count_flops
from uniorch.train.monitoring.mfu import MfuMeter, Peak, peak_of
from uniorch.train.parallel.host_group import holds_everywhere, on_first_rank, to_first_rank
from uniorch.train.parallel.rank_layout import RankLayout
from uniorch.train.run_files import prepare_files
from uniorch.train.starting_point import record_start
from uniorch.train.workloads.causal_lm import Datasets, LanguageModelWorkload
from uniorch.train.workloads.kept_stages import KeptStages
from uniorch.train.workloads.sharded import ShardedWorkload

# A rehearsal needs no longer sample, since compiled layers take any length.
_REHEARSED_TOKENS = 48


class _Origin(NamedTuple):
    """What a run's model was made from: its hub ids' ``commits``, and ModelSource's ``drawn_whole``.

    That is None where no record tells.
    """

    commits: dict[str, str]
    drawn_whole: bool | None


class ModelSupplies:
    """Keeps the model's source, its open samples, the device's peak rates and this rank's stages."""

    def __init__(self, plugins: Plugins) -> None:
        self._plugins = plugins
        self._source: ModelSource | None = None
        self._origin: _Origin | None = None
        self._made_to_restore = False
        self._flops: ModelFlops | None = None
        self._datasets: Datasets | None = None
        self._peaks: dict[Precision, Peak | None] = {}
        self._stages = KeptStages()
        self._is_warm = False

    def warm_up(self, assignment: Assignment) -> None:
        """A standby does not know its place yet. If replicas are single devices, it rehearses as one more of those."""
        if self._is_warm or assignment.rank is not None:
            return
        assert assignment.device is not None
        record = read_base_record(OutputFolder(Path(assignment.output)))
        origin = _Origin(dict(record.commits), record.drawn_whole) if record else _Origin({}, False)
        source = self._source_for(assignment.job, origin, ())
        if plan := _one_more_replica(assignment.plan, assignment.device):
            with world_of_one(self._plugins):
                self._rehearse(source, RankLayout(plan, 0, self._plugins))
        if not plan or any(len(replica.stages) > 1 for replica in assignment.plan.replicas):
            importlib.import_module("uniorch.train.parallel.pipeline_parallel")
            with suppress(CutError):
                source.cut_trial.check([])  # It runs the model's miniature, forward and backward.
        self._is_warm = True

    def work(self, job: Job, claim: Claim, layout: RankLayout, restored: Collection[str]) -> Work:
        [all_have_trained] = holds_everywhere([self._datasets is not None])
        if not all_have_trained:
            download_weights(job, claim.commits, layout.plan.devices[layout.rank].node, claim.origin)
        origin = self._origin if self._datasets and self._origin else _Origin(claim.commits, claim.drawn_whole)
        source = self._source_for(job, origin, restored)
        peak = self._own_peak(layout)
        peaks = to_first_rank(peak)
        if not all_have_trained:
            self._open_samples(job, source, claim, resuming=bool(restored))
        assert self._datasets is not None
        source.job = job.with_lengths(self._datasets.training.lengths)
        kind = ShardedWorkload if layout.plan.sharding == "full" else LanguageModelWorkload
        workload = kind(source, self._datasets, layout, self._stages)
        self._is_warm = True
        meter = MfuMeter(layout, self._flops, peak, peaks, workload.dataset) if self._flops else None
        return Work(source.job, workload, meter, source.restored)

    def detach(self) -> None:
        self._stages.detach()

    def _source_for(self, job: Job, origin: _Origin, restored: Collection[str]) -> ModelSource:
        """The one from before, if it builds the same weights."""
        source = self._source
        if source and origin == self._origin:
            trained = {name for name, each in source.outline.named_parameters() if each.requires_grad}
            if set(restored) == trained if restored else not self._made_to_restore:
                source.restored = restored
                return source
        source = ModelSource(job, model_families(self._plugins), origin.commits)
        if restored:
            source.restored = restored
            source.drawn_whole = source.was_drawn_whole if origin.drawn_whole is None else origin.drawn_whole
            source.restored = [name for name in restored if not source.is_other_modality(name)]
        else:
            source.drawn_whole = bool(origin.drawn_whole)
        self._flops = count_flops(source.outline)  # All ranks import the model's code at once, not after rank 0 has.
        self._source, self._made_to_restore = source, bool(restored)
        self._origin, self._stages = origin._replace(drawn_whole=source.drawn_whole), KeptStages()
        return source

    def _open_samples(self, job: Job, source: ModelSource, claim: Claim, *, resuming: bool) -> None:
        """Collective. Rank 0 prepares the run's files, unless some rank has trained from them."""
        [none_has_trained] = holds_everywhere([self._datasets is None])

        def prepare() -> None:
            if none_has_trained or not claim.output.tokens.exists():
                assert claim.recipe is not None
                record_start(source, claim.commits, claim.origin, resuming=resuming)
                prepare_files(source, claim.recipe, claim.output, resuming=resuming)

        on_first_rank(prepare)
        bring_tokens(claim.output)
        self._datasets = self._datasets or Datasets.open(job, claim.output)

    def _own_peak(self, layout: RankLayout) -> Peak | None:
        """Each rank looks up its own, since only its Python is sure to have its vendor's plugin."""
        if (precision := layout.stage.precision) not in self._peaks:
            device, catalogue = layout.plan.devices[layout.rank], self._plugins.collect("uniorch_chip_catalogue")
            self._peaks[precision] = peak_of(device, precision, catalogue, layout.device, layout.synchronize)
        return self._peaks[precision]

    def _rehearse(self, source: ModelSource, layout: RankLayout) -> None:
        """Reads the frozen weights, but none that the handover brings."""
        self._own_peak(layout)
        source.restored = {name for name, each in source.outline.named_parameters() if each.requires_grad}
        [stage] = self._stages.stages_for(source, layout)
        stage.rehearse(min(_REHEARSED_TOKENS, source.job.sequence_length), layout.device, layout.dtype)


def _one_more_replica(plan: Plan, device: Device) -> Plan | None:
    """A plan for that device alone, like a replica on one device of its chip. None without one that it has room for."""
    chips = {each.id: each.chip for each in plan.devices}
    for replica in plan.replicas if plan.sharding != "full" else ():
        [stage, *others] = replica.stages
        is_alike = not others and [chips[each] for each in stage.devices] == [device.chip]
        if is_alike and stage.memory_bytes <= device.memory_bytes:
            alone = replace(replica, stages=(replace(stage, devices=(device.id,)),))
            return Plan((alone,), (device,))
    return None
