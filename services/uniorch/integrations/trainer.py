"""Uneven data parallelism for transformers' Trainer and TRL's, within the script's own process group.

The Trainer's loop stays as it is. It is handed as many batches as it asks for, but the last of them stands for all
of this rank's passes, which may be more or fewer.
"""

from __future__ import annotations

import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from uniorch.integrations.batches import Rows, cost_of, replaced, whole_batches
from uniorch.integrations.clock import BackwardClock
from uniorch.integrations.logs import Figures, log_together
from uniorch.integrations.refusals import check, is_dpo, refusal
from uniorch.integrations.shares import Shares, Timing

T = TypeVar("T")

# What the loss of a pass is: a sum that is divided by the step's targets, or a mean over its own targets or rows.
LossKind = Literal["sum", "token mean", "row mean"]
IGNORED = -100
# A part of the loss that is smaller than this may escape the trial.
_TRIAL_TOLERANCE = 1e-4


def balance_trainer(trainer: T) -> T:
    """Call it before ``trainer.train()``, on every rank. Each then takes a share of each batch that suits its speed.

    The update stays that of one process with the batch of all ranks. It raises InputError where it would not.
    """
    balanced: Any = trainer
    if not hasattr(balanced, "_uniorch_balance"):
        check(balanced)
        if balanced.accelerator.num_processes > 1:
            balanced._uniorch_balance = balance = _Balance(balanced)
            balanced.get_train_dataloader = partial(whole_batches, balanced)
            balanced.get_batch_samples, balanced.training_step = balance.batch_samples, balance.training_step
    return trainer


@dataclass(frozen=True)
class _Pass:
    """Some ``rows`` of the step's ``batch``-th batch, collated. With none, it only joins the others' backward pass."""

    inputs: Any
    rows: int
    batch: int


class _Report(NamedTuple):
    """What a rank tells the others after its passes. ``digest`` is of the rows' costs, as it saw them."""

    timing: Timing
    targets: int
    figures: Figures
    digest: int


class _Share(dict[str, torch.Tensor]):
    """Stands for this rank's ``passes``. Its entries hold their tokens, which the Trainer counts."""

    passes: Sequence[_Pass] = ()


class _Balance:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._rank, self._ranks = trainer.accelerator.process_index, trainer.accelerator.num_processes
        self._shares = Shares(self._ranks)
        self._kind: LossKind | None = None
        self._has_state_in_buffers = bool(trainer.model.state_dict().keys() & dict(trainer.model.named_buffers()))
        self._batch_rows: list[int] = []
        self._cost = self._all_cost = 0.0
        self._digest = 0
        self._ended_at: float | None = None

    def batch_samples(self, batches: Iterator[Rows], count: int, _device: Any) -> tuple[list[_Share], None]:
        trainer = self._trainer
        taken = [batch.rows for _, batch in zip(range(count), batches, strict=False)]
        if not taken:
            return [], None
        rows, self._batch_rows = [row for batch in taken for row in batch], list(map(len, taken))
        self._kind = self._kind or self._tried_loss(rows[: trainer._train_batch_size])
        if self._kind != "sum":  # Or an evaluation would multiply the mean by the number of ranks.
            trainer.args.average_tokens_across_devices = False
        costs = np.array(list(map(cost_of, rows)), dtype=np.float64)
        self._digest, self._all_cost = zlib.crc32(costs.tobytes()), float(costs.sum())
        own = self._shares.deal(costs)[self._rank]
        groups = list(self._grouped(own, costs)) or [(0, [int(costs.argmin())])]
        self._cost = float(sum(costs[group].sum() for _, group in groups))
        passes = [
            _Pass(trainer.data_collator([rows[at] for at in group]), len(group) if own else 0, batch)
            for batch, group in groups
        ]
        shares = [self._share([]) for _ in taken[1:]] + [self._share([each for each in passes if each.rows])]
        shares[-1].passes = passes
        return shares, None

    def training_step(self, model: Any, share: _Share, _num_items: Any = None) -> torch.Tensor:
        """Returns this rank's part of the loss. Like the gradients, the parts are averaged over the ranks."""
        trainer, passes, figures = self._trainer, share.passes, Figures()
        loss = torch.zeros((), device=trainer.args.device)
        if not passes:
            return loss
        if not self._has_state_in_buffers:
            model.broadcast_buffers = False  # Or a rank would wait for rank 0's optimizer.
        targets = [self._targets(each) for each in passes]
        weights, began_at = self._weights(passes, targets), time.perf_counter()
        # The step's targets are known only once all ranks have collated. Until then their rows' cost stands in.
        nominal = torch.tensor(self._all_cost, device=loss.device) if self._kind == "sum" else None
        clock = BackwardClock(trainer.model, loss.device)
        for each, weight in zip(passes, weights, strict=True):
            with clock.watching() if each is passes[-1] else trainer.accelerator.no_sync(model):
                loss += self._run(model, each, weight, nominal, figures)
        timing = Timing(self._cost, clock.seconds(), began_at - (self._ended_at or began_at))
        reports: list[Any] = [None] * self._ranks
        dist.all_gather_object(reports, _Report(timing, sum(targets), figures, self._digest))
        self._ended_at = time.perf_counter()
        if any(each.digest != self._digest for each in reports):
            raise refusal("the ranks' train_dataset give rows of different lengths; make them the same on every rank")
        self._shares.observe([each.timing for each in reports])
        log_together(trainer, [each.figures for each in reports])
        if self._kind == "sum":
            factor = self._all_cost / max(1, sum(each.targets for each in reports))
            for values in (loss, *(each.grad for each in trainer.model.parameters() if each.grad is not None)):
                values.mul_(factor)
        return loss

    def _grouped(self, own: list[int], costs: np.ndarray) -> Iterator[tuple[int, list[int]]]:
        """Passes of like rows, none larger than the script's own. A mean's rows stay with those of their batch."""
        size, edges = self._trainer._train_batch_size, np.cumsum(self._batch_rows)
        counts_alike = self._kind == "sum" or (self._kind == "row mean" and len(set(self._batch_rows)) == 1)
        batches = {at: 0 if counts_alike else int(edges.searchsorted(at, "right")) for at in own}
        for batch in sorted(set(batches.values())):
            longest_first = sorted((at for at in own if batches[at] == batch), key=lambda at: -costs[at])
            for group in np.array_split(longest_first, -(-len(longest_first) // size)):
                yield batch, group.tolist()

    def _weights(self, passes: Sequence[_Pass], targets: Sequence[int]) -> list[float]:
        """With these, the mean of the ranks' gradients is that of one process."""
        if self._kind == "sum":
            return [self._ranks * bool(each.rows) for each in passes]
        counts, totals = [each.rows for each in passes], self._batch_rows
        if self._kind == "token mean":
            counts, sums = list(targets), torch.zeros(len(totals), dtype=torch.int64)
            sums.index_add_(0, torch.tensor([each.batch for each in passes]), torch.tensor(counts))
            dist.all_reduce(sums := sums.to(self._trainer.args.device))
            totals = sums.tolist()
        return [self._ranks * count / max(1, totals[each.batch]) for each, count in zip(passes, counts, strict=True)]

    def _run(self, model: Any, own: _Pass, weight: float, items: torch.Tensor | None, figures: Figures) -> torch.Tensor:
        trainer = self._trainer
        if items is None and self._is_told_targets(own.inputs):
            items = torch.ones((), device=trainer.args.device)  # The loss ignores it, but the Trainer does not.

        def weighted(*arguments: Any, **options: Any) -> torch.Tensor:
            loss = type(trainer).compute_loss(trainer, *arguments, **options) * weight
            return loss if weight else loss.nan_to_num()

        logging = figures.of_pass(trainer, own.rows, _scored_tokens(own.inputs))
        with self._as_one_process(), replaced(trainer, compute_loss=weighted), logging:
            return type(trainer).training_step(trainer, model, own.inputs, items)

    def _as_one_process(self) -> Any:
        return replaced(self._trainer.args, average_tokens_across_devices=False)

    def _is_told_targets(self, inputs: Any) -> bool:
        with self._as_one_process():
            return self._trainer._get_num_items_in_batch([inputs], torch.device("cpu")) is not None

    def _targets(self, own: _Pass) -> int:
        """As the Trainer counts them."""
        if self._kind == "row mean" or not own.rows:
            return 0
        with self._as_one_process(), replaced(self._trainer, model_accepts_loss_kwargs=True):
            return int(self._trainer._get_num_items_in_batch([own.inputs], torch.device("cpu")))

    @torch.no_grad()
    def _tried_loss(self, rows: list[Any]) -> LossKind:
        """A model may take the number of targets, and yet ignore it. So its loss is tried with two."""
        trainer, was_training = self._trainer, self._trainer.model.training
        if is_dpo(trainer):
            return "row mean"
        with torch.random.fork_rng([]):
            inputs = trainer._prepare_inputs(trainer.data_collator(rows))
        if self._is_told_targets(inputs):
            trainer.model.eval()
            with self._as_one_process(), Figures().of_pass(trainer, 0, {}), trainer.compute_loss_context_manager():
                one, two = (
                    float(trainer.compute_loss(trainer.model, dict(inputs), num_items_in_batch=count))
                    for count in torch.tensor([1.0, 2.0], device=trainer.args.device) * 1024
                )
            trainer.model.train(was_training)
            if not abs(one - 2 * two) > _TRIAL_TOLERANCE * abs(one):
                return "sum"
            if abs(one - two) > _TRIAL_TOLERANCE * abs(one):
                raise refusal("the loss is neither a sum over targets nor a mean; remove what the model adds to it")
        if trainer.compute_loss_func is not None:
            raise refusal("compute_loss_func does not divide by num_items_in_batch; make it a sum that is divided so")
        labels = inputs.get("labels")
        return "token mean" if labels is not None and labels.ndim > 1 and not labels.is_floating_point() else "row mean"

    def _share(self, passes: Sequence[_Pass]) -> _Share:
        share = _Share()
        for key in (getattr(self._trainer.model, "main_input_name", "input_ids"), "attention_mask"):
            parts = [each.inputs[key].flatten() for each in passes if torch.is_tensor(each.inputs.get(key))]
            if parts or not passes:
                share[key] = torch.cat(parts) if parts else torch.zeros(0, dtype=torch.int64)
        return share


def _scored_tokens(inputs: Any) -> dict[str, int]:
    if torch.is_tensor(mask := inputs.get("completion_mask")) and "labels" not in inputs:
        chosen, rejected = (int(half[:, 1:].sum()) for half in mask.chunk(2))
        return {"": chosen + rejected, "logits/chosen": chosen, "logits/rejected": rejected}
    labels = inputs.get("labels")
    return {"": int((labels[..., 1:] != IGNORED).sum()) if torch.is_tensor(labels) and labels.ndim > 1 else 0}
