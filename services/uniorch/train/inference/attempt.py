"""One rank's part in an attempt at a job of inference: load, try the model, work through the rows, and store them."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from uniorch.core.errors import InputError
from uniorch.core.family import model_families
from uniorch.core.formats.base_record import pinned_commits
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.formats.stand_ins import located
from uniorch.core.host.plugin_loader import Plugins
from uniorch.core.job import Lengths
from uniorch.core.status import State
from uniorch.core.worker_protocol import Assignment, Training
from uniorch.train.agent_link import AgentLink
from uniorch.train.checkpoint.private_api import default_store
from uniorch.train.claim import Claim, claim_output
from uniorch.train.data.store import SampleStore
from uniorch.train.downloads import bring_tokens, download_weights, gather_inputs
from uniorch.train.files import home
from uniorch.train.inference.backlog import Backlog, Board
from uniorch.train.inference.conveyor import Conveyor
from uniorch.train.inference.decoder import Decoder
from uniorch.train.inference.generating import Endings, Generating
from uniorch.train.inference.record import keep_record, record_of
from uniorch.train.inference.results import Answers, Results, Scores, keep_results
from uniorch.train.inference.sampling import Sampler, unfollowed_keys
from uniorch.train.inference.scoring import Scorer, score
from uniorch.train.inference.source import FrozenSource, RunSource, source_of
from uniorch.train.inference.text import TextFiles
from uniorch.train.model.attention_probe import DeviceAttention
from uniorch.train.parallel.host_group import host_group, in_background, on_first_rank
from uniorch.train.parallel.keepalive import peers_kept_waiting
from uniorch.train.parallel.rank_layout import RankLayout
from uniorch.train.parallel.stage_builder import build_stages
from uniorch.train.parallel.stage_module import StageModule
from uniorch.train.run_files import prepare_samples

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Briefing:
    """What rank 0 has found in the job's files and its output. ``done`` rows have their answers from before."""

    lengths: Lengths
    done: int = 0
    prompt: list[int] | None = None
    endings: Endings | None = None
    generation_config: dict[str, Any] = field(default_factory=dict)

    @property
    def rows(self) -> range:
        return range(self.done, self.lengths.samples or 0)


def infer(
    assignment: Assignment, link: AgentLink, plugins: Plugins, is_told_to_stop: Callable[[], bool] = bool
) -> None:
    """Collective."""
    job, node = assignment.job, assignment.plan.devices[dist.get_rank()].node
    gather_inputs(job, node, OutputFolder(Path(assignment.output)))
    with claim_output(assignment) as claim:
        run = OutputFolder(located(job.source_run)) if job.source_run else None
        commits = claim.commits | pinned_commits(run)
        download_weights(job, commits, node, claim.origin)
        layout = RankLayout(assignment.plan, dist.get_rank(), plugins)
        layout.gathers_during_forward = False
        layout.connect()
        source = source_of(job, model_families(plugins), commits, run)
        _Attempt(assignment, link, claim, layout, source).run(lambda: link.directive.stop or is_told_to_stop())
        home().flush()


class _Attempt:
    def __init__(
        self, assignment: Assignment, link: AgentLink, claim: Claim, layout: RankLayout, source: FrozenSource
    ) -> None:
        assert assignment.job.inference is not None
        self._assignment, self._job, self._asked = assignment, assignment.job, assignment.job.inference
        self._link, self._claim, self._layout, self._source = link, claim, layout, source
        self._board = Board(dist.PrefixStore(claim.output.holder.name, default_store()))
        self._results: Results | None = None

    def run(self, stops: Callable[[], bool]) -> None:
        layout, board, link = self._layout, self._board, self._link
        briefing = on_first_rank(self._prepare)
        stage = self._load()
        with torch.no_grad():
            packs = "packed" in stage.inspect(layout.device, layout.dtype)
            conveyor = Conveyor(layout, stage, partial(link.enter, "step"))
            passes, lead = (self._generating if self._asked.generates else self._scoring)(
                briefing, stage, conveyor, packs
            )
            backlog = conveyor.leads and Backlog(
                board,
                briefing.rows,
                layout.plan,
                layout.replica_index,
                briefing.lengths.mean_tokens,
                self._asked.new_tokens,
            )
            link.ready(layout.rank)
            dist.barrier(host_group())
            keeping = None
            if self._results:
                self._set_state("running")
                link.send(Training(briefing.done, briefing.lengths))
                keeping = in_background(partial(self._keep_results, briefing.rows.stop, stops))
            if backlog:
                lead(backlog)
                conveyor.dismiss()
                backlog.leave()
            else:
                conveyor.follow(passes)
        link.enter("save")
        board.wait_for("kept")
        if keeping:
            keeping.result()
        dist.barrier(host_group())  # The store ends with rank 0.

    def _load(self) -> StageModule:
        layout, source = self._layout, self._source
        if isinstance(source, RunSource):
            with peers_kept_waiting():
                source.verify(layout.rank, len(layout.plan.devices))
        attention = DeviceAttention(layout.backend, layout.plan.devices[layout.rank], layout.stage.precision)
        [stage] = build_stages(source, layout, attention, [])
        return stage

    def _samples(self) -> SampleStore:
        """Collective."""
        bring_tokens(self._claim.output)
        return SampleStore(self._claim.output.tokens / self._job.samples_field)

    def _generating(
        self, briefing: Briefing, stage: StageModule, conveyor: Conveyor, packs: bool
    ) -> tuple[Decoder, Callable[[Backlog], None]]:
        layout, endings, single = self._layout, briefing.endings, briefing.prompt
        assert endings is not None
        samples = None if single else self._samples()
        head = self._source.outline.get_output_embeddings()
        vocabulary = getattr(head, "out_features", self._source.vocabulary)
        sampler = Sampler(self._job, briefing.generation_config, stage.vocabulary, vocabulary)
        decoder = Decoder(stage, layout, sampler, conveyor.agreed, packs=packs)
        if conveyor.leads and decoder.way != "shared" and not (single and decoder.way == "own"):
            without = ", and without a cache, which is slow" if decoder.way == "none" else ""
            name, replica = type(stage.model).__name__, layout.replica_index
            log.warning("rows of %s cannot share a pass, so replica %d takes one at a time%s", name, replica, without)

        def prompt_of(index: int) -> list[int]:
            return samples[index].input_ids.tolist() if samples else list(single or ())

        def lead(backlog: Backlog) -> None:
            parts = layout.replica, conveyor, decoder, backlog, self._board
            Generating(*parts, prompt_of, endings, streams=bool(single)).run()

        return decoder, lead

    def _scoring(
        self, _briefing: Briefing, stage: StageModule, conveyor: Conveyor, packs: bool
    ) -> tuple[Scorer, Callable[[Backlog], None]]:
        layout = self._layout
        scorer, packs = Scorer(stage, self._samples(), layout.device), conveyor.agreed(packs)

        def lead(backlog: Backlog) -> None:
            sums = score(layout.replica, conveyor, scorer, backlog, self._board, packs=packs)
            self._board.put(f"sums/{layout.replica_index}", sums)

        return scorer, lead

    def _prepare(self) -> Briefing:
        """On rank 0."""
        asked, output, recipe, source = self._asked, self._claim.output, self._claim.recipe, self._source
        assert recipe is not None
        if output.checkpoint_steps() or output.metrics.exists():
            raise InputError(f"{output.path}: holds a run that was trained; give a new folder as the output")
        self._set_state("starting")
        if not isinstance(source, RunSource):
            for warning in source.weights.warnings():
                log.warning("%s", warning)
            if not source.pretrained:
                log.warning("%s holds no weights, so they are drawn from the seed", self._job.model)
        text, prompt = TextFiles(recipe, source), None
        if asked.prompt is None:
            keep_record(output, record_of(self._job, self._claim.identity, [source.identity(), source.base.raw_config]))
            lengths = prepare_samples(recipe, output).epochs[self._job.samples_field].lengths
        else:
            tokens = len(prompt := text.prompt(asked.prompt, asked.chat))
            lengths = Lengths(
                samples=1, mean_tokens=tokens, mean_squared_tokens=tokens**2, mean_targets=1, most_tokens=tokens
            )
            output.remove(output.answers)
        if not asked.generates:
            self._results = Scores(output, len(self._layout.plan.replicas))
            return Briefing(lengths)
        if keys := unfollowed_keys(text.generation_config):
            log.warning("the model's generation config sets %s, which has no effect here", ", ".join(keys))
        self._results = Answers(output, text.tokenizer)
        return Briefing(lengths, self._results.done, prompt, text.endings(asked.new_tokens), text.generation_config)

    def _keep_results(self, total: int, stops: Callable[[], bool]) -> None:
        assert self._results is not None
        try:
            keep_results(self._results, self._board, total, len(self._layout.plan.replicas), self._link.send, stops)
            if self._results.done == total:
                self._claim.output.drop_scratch()
            self._set_state("succeeded" if self._results.done == total else "cancelled")
        finally:
            self._board.add("kept", 1)

    def _set_state(self, state: State) -> None:
        status = {"state": state, "job_id": self._assignment.job_id, "attempt": self._assignment.attempt}
        self._claim.output.write_status({**status, "workers": list(map(asdict, self._claim.workers))})
