"""The loss and the accuracy of samples' targets: each rank's passes, and the leader's loop."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch

from uniorch.core.plan import Replica
from uniorch.train.data.batch import collate
from uniorch.train.data.store import SampleStore
from uniorch.train.inference.backlog import Backlog, Board
from uniorch.train.inference.conveyor import Conveyor, Receive
from uniorch.train.model.loss import cross_entropy, most_likely
from uniorch.train.parallel.stage_module import StageModule


@dataclass(frozen=True)
class Scorer:
    """An order is a list of samples, and its result their summed loss and the number of targets that were predicted."""

    stage: StageModule
    samples: SampleStore
    device: torch.device

    def run(self, order: list[int], receive: Receive) -> Any:
        batch, shard = (
            collate([self.samples[index] for index in order], self.device, packed=True),
            self.stage.vocabulary,
        )
        if not self.stage.last:
            return self.stage(batch, receive(batch))
        sums, start = torch.zeros(2, device=self.device), 0
        for logits in self.stage.logits(batch, receive(batch)):
            targets = batch.targets[start : start + len(logits)]
            sums += torch.stack([cross_entropy(logits, targets, shard), (most_likely(logits, shard) == targets).sum()])
            start += len(logits)
        return sums.tolist()


def score(
    replica: Replica, conveyor: Conveyor, scorer: Scorer, backlog: Backlog, board: Board, *, packs: bool
) -> list[float]:
    """On the leader. Returns the replica's summed loss, its predicted targets, and all its targets."""
    assert replica.forward_only is not None
    most_rows, flying = replica.microbatch_size if packs else 1, deque[tuple[int, int]]()
    loss = correct = targets = 0.0
    waiting: int | None = None
    timed_at = time.perf_counter()
    while True:
        backlog.note(sum(tokens for _, tokens in flying), 0)
        order, tokens = list[int](), 0
        while len(order) < most_rows and (index := backlog.take() if waiting is None else waiting) is not None:
            [[length, own_targets]] = scorer.samples.sizes([index]).tolist()
            waiting = index if order and tokens + length > replica.microbatch_tokens else None
            if waiting is not None:
                break
            if own_targets:
                order.append(index)
                tokens += length
                targets += own_targets
            else:
                board.add("scored", 1)
        if order:
            conveyor.send(scorer, order)
            flying.append((len(order), tokens))
        if not flying:
            return [loss, correct, targets]
        if not order or len(flying) == replica.forward_only.in_flight:
            (count, tokens), (own_loss, own_correct) = flying.popleft(), conveyor.result()
            loss += own_loss
            correct += own_correct
            board.add("scored", count)
            board.add("tokens", tokens)
            started, timed_at = timed_at, time.perf_counter()
            backlog.timed(timed_at - started, tokens, 0)
