"""One rank's passes while it generates, by the fastest way that gives a row the logits that it would get alone."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch

from uniorch.train.data.batch import Microbatch, upload
from uniorch.train.inference.cache import KeyValueCache
from uniorch.train.inference.conveyor import Receive
from uniorch.train.inference.sampling import Sampler
from uniorch.train.model.packing import continuing, is_packing, set_packing
from uniorch.train.parallel.rank_layout import RankLayout
from uniorch.train.parallel.stage_module import StageModule, agrees

# shared: many rows in a pass, with our cache. own: one row, with transformers' cache. none: one row, read whole again.
Way = Literal["shared", "own", "none"]

# Under these names, the models of transformers' releases return their cache and take it back.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_TRIAL_TOKENS, _TRIAL_READ = (7, 5), (4, 3)


@dataclass(frozen=True)
class Order:
    """The next pass of the micro-batch ``lane``: each ``continued`` row's new token, and the ``started`` rows' tokens.

    The micro-batch's other rows are over, and so are all of the ``empty`` ones.
    """

    lane: int
    continued: Mapping[int, int] = field(default_factory=dict)
    started: Mapping[int, Sequence[int]] = field(default_factory=dict)
    empty: Sequence[int] = ()


class Decoder:
    """A pass gives each row's next token. Making one is collective among the replica's ranks, as is ``agreed``."""

    def __init__(
        self, stage: StageModule, layout: RankLayout, sampler: Sampler, agreed: Callable[[bool], bool], *, packs: bool
    ) -> None:
        self._stage, self._sampler, self._device, self._dtype = stage, sampler, layout.device, layout.dtype
        self._tokens: dict[int, dict[int, list[int]]] = defaultdict(dict)
        self._caches: dict[int, KeyValueCache] = defaultdict(partial(KeyValueCache, layout.device))
        self._states: dict[int, dict[str, Any]] = {}
        self.way: Way = "shared"
        if not (agreed(packs) and agreed(self._shared_cache_works())):
            self.way = "own" if stage.cut is None and agreed(self._own_cache_works()) else "none"

    def run(self, order: Order, receive: Receive) -> Any:
        for lane in order.empty:
            self._caches.pop(lane, None)
        before = self._tokens[order.lane]
        tokens = {row: before[row] for row in order.continued} | {row: list(ids) for row, ids in order.started.items()}
        self._tokens[order.lane] = tokens
        for row, token in order.continued.items():
            tokens[row].append(token)
        rows = list(tokens)
        if self.way == "own":
            state = self._states.get(order.lane, {}) if order.continued else {}
            logits, self._states[order.lane] = self._with_own_cache(tokens[rows[0]], state)
            output = logits[-1:]
        elif self.way == "none":
            output = self._pass(_packed({}, (), [tokens[rows[0]]], self._device, positions=False), receive)
        else:
            past = self._caches[order.lane].begin_pass(order.continued, {r: len(t) for r, t in order.started.items()})
            rows = [*past.rows, *order.started]
            continued = {row: order.continued[row] for row in past.rows}
            with continuing(past):
                output = self._pass(_packed(continued, past.positions, order.started.values(), self._device), receive)
        if not self._stage.last:
            return output
        return dict(zip(rows, self._sampler.choose(output, rows, [tokens[row] for row in rows]), strict=True))

    def _pass(self, batch: Microbatch, receive: Receive) -> torch.Tensor:
        if not self._stage.last:
            return self._stage(batch, receive(batch))
        first, *others = self._stage.logits(batch, receive(batch))
        return torch.cat([first, *others]) if others else first

    def _with_own_cache(self, tokens: list[int], state: dict[str, Any]) -> tuple[torch.Tensor, dict[str, Any]]:
        """The logits of the last token at least. With a ``state``, only that token is new."""
        model, start = self._stage.model, len(tokens) - 1 if state else 0
        ids = upload(torch.tensor([tokens[start:]]), self._device)
        positions = torch.arange(start, len(tokens), device=self._device)
        offered = {"position_ids": positions[None], "cache_position": positions, "logits_to_keep": 1}
        options = {name: offered[name] for name in offered.keys() & inspect.signature(model.forward).parameters}
        output = model(input_ids=ids, use_cache=True, return_dict=True, **options, **state)
        name = next(name for name in _CACHE_NAMES if output.get(name) is not None)
        return output.logits[0].float(), {name: output[name]}

    def _trial_rows(self) -> list[list[int]]:
        vocabulary = self._stage.model.config.get_text_config().vocab_size
        return [np.random.RandomState(length).randint(1, vocabulary, length).tolist() for length in _TRIAL_TOKENS]

    def _shared_cache_works(self) -> bool:
        """One row is read, then continued beside the reading of another, and then both are continued."""
        stage, rows, cache = self._stage, self._trial_rows(), KeyValueCache(self._device)

        def by_token(batch: Microbatch) -> torch.Tensor:
            return stage.output_by_token(batch, stage.trial_message(batch, self._dtype))[0].float()

        def with_cache() -> torch.Tensor:
            outputs: list[list[torch.Tensor]] = [[] for _ in rows]
            for turn in range(len(rows) + 2):
                started = {turn: rows[turn][: _TRIAL_READ[turn]]} if turn < len(rows) else {}
                past = cache.begin_pass(range(min(turn, len(rows))), {row: len(ids) for row, ids in started.items()})
                continued = {row: rows[row][at] for row, at in zip(past.rows, past.positions, strict=True)}
                with continuing(past):
                    batch = _packed(continued, past.positions, started.values(), self._device)
                    for row, part in zip([*past.rows, *started], by_token(batch).split(batch.lengths), strict=True):
                        outputs[row].append(part)
            return torch.cat([part for parts in outputs for part in parts])

        alone = torch.cat([by_token(_packed({}, (), [row], self._device, positions=False)) for row in rows])
        return agrees(with_cache, alone, self._dtype)

    def _own_cache_works(self) -> bool:
        model, row, read = self._stage.model, self._trial_rows()[0], _TRIAL_READ[0]
        batch = _packed({}, (), [row], self._device, positions=False)
        every_token = replace(batch, target_positions=torch.arange(read - 1, len(row), device=self._device))
        alone = torch.cat(list(self._stage.logits(every_token, None)))

        def with_cache() -> torch.Tensor:
            outputs, state = [], dict[str, Any]()
            for length in range(read, len(row) + 1):
                try:
                    logits, state = self._with_own_cache(row[:length], state)
                except StopIteration:
                    raise LookupError("the model returns no cache") from None
                outputs.append(logits[-1])
            return torch.stack(outputs)

        was_packing = is_packing(model)
        set_packing(model, enabled=False)
        if not (works := agrees(with_cache, alone, self._dtype)):
            set_packing(model, enabled=was_packing)
        return works


def _packed(
    continued: Mapping[int, int], at: Sequence[int], started: Any, device: torch.device, *, positions: bool = True
) -> Microbatch:
    """One row: the ``continued`` tokens, which stand ``at`` those positions, and then the ``started`` rows' tokens.

    Its targets' positions are the last of each.
    """
    lengths = (*[1] * len(continued), *map(len, started))
    ids = np.concatenate([np.fromiter(continued.values(), np.int64), *started])
    places = np.concatenate([np.array(at, np.int64), *(np.arange(len(each)) for each in started)])
    input_ids, position_ids, ends = (
        upload(torch.from_numpy(each), device) for each in (ids, places, np.cumsum(lengths) - 1)
    )
    return Microbatch(input_ids[None], lengths, ends, ends[:0], position_ids[None] if positions else None)
