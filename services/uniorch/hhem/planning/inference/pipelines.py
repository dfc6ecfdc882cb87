"""One replica for inference: the layers of its stages, and as many rows at a time as their caches have room for."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from uniorch.core.plan import ForwardOnly, Replica, Stage
from uniorch.hhem.cost.inference import InferenceCost, PassTime, Place
from uniorch.hhem.planning.boundaries import nearest_cuts

_SHORTER_ROWS = 2
# Passes that read prompts take longer than others. Without a spare micro-batch, the stages lose this much by it.
_WAITING = 0.2


@dataclass(frozen=True)
class Pipeline:
    """Each of its micro-batches has room for so many ``rows`` of the greatest length that a typical one can reach."""

    model: InferenceCost
    places: tuple[Place, ...]
    layers: tuple[int, ...]
    rows: int
    spare: bool = True

    @property
    def in_flight(self) -> int:
        """Micro-batches: one for each stage, and perhaps a ``spare`` one."""
        return min(self.model.count, len(self.places) + (self.spare and len(self.places) > 1))

    @property
    def most_rows(self) -> int:
        """More fit while they are shorter."""
        return min(self._devices_rows, self.rows * (_SHORTER_ROWS if self.model.new_tokens else 1))

    @property
    def useful_rows(self) -> int:
        """Room for more would stay empty."""
        return min(self._devices_rows, math.ceil(self.model.count / self.in_flight))

    @property
    def _devices_rows(self) -> int:
        return min(self.model.most_rows(place.devices) for place in self.places)

    @property
    def cache_tokens(self) -> int:
        return self.model.cache_tokens(self.rows * self.in_flight)

    @property
    def read_tokens(self) -> int:
        most = min(self.model.most_read_tokens(place.devices) for place in self.places)
        return min(most, math.ceil(self.rows * self.model.lengths.mean_tokens))

    @cached_property
    def spans(self) -> list[range]:
        return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(self.layers, initial=0))))

    @cached_property
    def times(self) -> list[PassTime]:
        last = len(self.places) - 1
        return [
            self.model.pass_time(place, layers, first=position == 0, last=position == last)
            for position, (place, layers) in enumerate(zip(self.places, self.layers, strict=True))
        ]

    @property
    def row_seconds(self) -> float:
        """While all stages are busy."""
        return max(self.model.row_seconds(time, self.rows, self.read_tokens) for time in self.times)

    def seconds(self, count: float) -> float:
        """For so many rows. Few of them cannot keep all stages busy, and then a pass's whole way counts."""
        if not count:
            return 0.0
        model, waves = self.model, math.ceil(count / (self.rows * self.in_flight))
        rows = max(1.0, count / (waves * self.in_flight))
        stages = [model.row_seconds(time, rows, self.read_tokens) for time in self.times]
        ring = [*self.places, self.places[0]] if len(self.places) > 1 else []
        hops = sum(model.hop_seconds(*pair, rows) for pair in itertools.pairwise(ring))
        waiting = _WAITING if ring and not self.spare else 0.0
        return max(count * max(stages) * (1 + waiting), waves * (rows * sum(stages) + (1 + model.new_tokens) * hops))

    def share_of(self, pipelines: Sequence[Pipeline]) -> float:
        """About how many rows it takes, as one of these."""
        return max(1.0, self.model.count / self.row_seconds / sum(1 / each.row_seconds for each in pipelines))

    def memory_bytes(self, position: int, span: range) -> int:
        return self.model.memory_bytes(self.places[position], span, self.cache_tokens, self.most_rows, self.read_tokens)

    def has_room(self, position: int, span: range) -> bool:
        return self.memory_bytes(position, span) <= self.model.room_bytes(self.places[position])

    def replica(self) -> Replica:
        slowest = max(self.times, key=lambda time: self.model.row_seconds(time, self.rows, self.read_tokens))
        stages = tuple(
            Stage(
                len(span),
                place.devices,
                self.memory_bytes(position, span),
                place.precision,
                forward_seconds=time.fixed + self.rows * time.new,
                source=self.model.cost.source(*place),
            )
            for position, (place, span, time) in enumerate(zip(self.places, self.spans, self.times, strict=True))
        )
        return Replica(
            0, stages, self.most_rows, 1, self.read_tokens, ForwardOnly(self.in_flight, self.cache_tokens, *slowest)
        )


class Pipelines:
    """Finds them. Stages of the same kinds are worked out once."""

    def __init__(self, model: InferenceCost) -> None:
        self._model = model
        self.most_stages = model.shape.most_stages if model.shape and model.shape.by_layer else 1
        self._known: dict[object, tuple[bool, tuple[int, ...], int, bool] | None] = {}

    def with_layers(self, places: Sequence[Place], layers: Sequence[int]) -> Pipeline | None:
        """With as many rows as fit. None if not even one does."""
        smallest = (Pipeline(self._model, tuple(places), tuple(layers), 1, spare) for spare in (True, False))
        found = filter(None, map(self._filled, smallest))
        return min(found, key=lambda each: each.seconds(self._model.count), default=None)

    def _filled(self, pipeline: Pipeline) -> Pipeline | None:
        def is_too_many(rows: int) -> bool:
            larger = replace(pipeline, rows=rows)
            return not all(itertools.starmap(larger.has_room, enumerate(pipeline.spans)))

        rows = bisect.bisect_left(range(1, pipeline.useful_rows + 1), True, key=is_too_many)
        return replace(pipeline, rows=rows) if rows else None

    def best(self, places: Sequence[Place], fraction: float) -> Pipeline | None:
        """On all these stages, in their order or its reverse, with room for that ``fraction`` of the most rows."""
        if len(places) > self.most_stages:
            return None
        model = self._model
        key = (
            fraction,
            *((model.cost.group_kind(each.devices), each.precision, model.room_bytes(each)) for each in places),
        )
        if key not in self._known:
            found = [each for order in (places[::-1], places) for each in self._candidates(order, fraction)]
            best = min(found, key=lambda each: each.seconds(model.count), default=None)
            self._known[key] = (best.places[0] != places[0], best.layers, best.rows, best.spare) if best else None
        if (known := self._known[key]) is None:
            return None
        is_reversed, layers, rows, spare = known
        return Pipeline(model, tuple(places[::-1] if is_reversed else places), layers, rows, spare)

    def _candidates(self, places: Sequence[Place], fraction: float) -> list[Pipeline]:
        """Room for fewer rows leaves more freedom to give the fast stages their layers."""
        empty = Pipeline(self._model, tuple(places), (0,) * len(places), 1)
        most = empty.useful_rows
        least, found = max(1, round(fraction * most)), []
        for rows in sorted({max(least, most >> halvings) for halvings in range(most.bit_length())}):
            if (layers := self._divided(replace(empty, rows=rows))) is None:
                break
            found.append(self.with_layers(places, layers))
        return [each for each in found if each and each.rows >= least]

    def _divided(self, empty: Pipeline) -> list[int] | None:
        """Each layer goes to the stage that has room and would be done first, or for a lone row to the fastest."""
        model, total, depth = self._model, self._model.cost.layers, len(empty.places)
        if depth == 1 or model.shape is None:
            return [total] if empty.has_room(0, range(total)) else None

        def seconds(time: PassTime) -> float:
            return model.row_seconds(time, empty.rows, empty.read_tokens)

        def has_room(position: int, count: int) -> bool:
            start = 0 if position == 0 else total - count if position == depth - 1 else 1
            return empty.has_room(position, range(start, start + count))

        ends = list(map(seconds, empty.times))
        each = [seconds(model.pass_time(place, 1, first=False, last=False)) for place in empty.places]
        counts = range(1, total - depth + 2)
        room = [bisect.bisect_left(counts, True, key=lambda n: not has_room(at, n)) for at in range(depth)]
        if not all(room) or sum(room) < total:
            return None
        layers, overlaps = [1] * depth, model.count > 1
        for _ in range(total - depth):
            roomy = (at for at in range(depth) if layers[at] < room[at])
            layers[min(roomy, key=lambda at: ends[at] + (layers[at] + 1) * each[at] if overlaps else each[at])] += 1
        return nearest_cuts(model.shape, layers, empty.has_room)
