"""A rank's weights under full sharding: its owned parts, and its share in every gather and sum."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Literal

import torch
import torch.distributed as dist

from uniorch.core.data_plane import transfers
from uniorch.core.plan import Pass
from uniorch.train.parallel.buckets import Piece
from uniorch.train.parallel.data_parallel import specs_by_role
from uniorch.train.parallel.host_group import host_group
from uniorch.train.parallel.rank_layout import RankLayout
from uniorch.train.parallel.sharded.owned_part import HostPart, OwnedPart
from uniorch.train.parallel.sharded.units import (
    HEAD,
    TABLE,
    HeldWeight,
    Place,
    UnitBucket,
    Units,
    Visit,
    make_unit_buckets,
    visits_of,
)
from uniorch.train.parallel.sharded.walk import Walk
from uniorch.train.parallel.sharded.weight import Weight
from uniorch.train.parallel.sharded.whole_unit import WholeUnit
from uniorch.train.parallel.sharded.workspace import Workspace

# A trial is one forward pass through each chunk, outside any pipeline.
Purpose = Literal["training", "evaluation", "trial"]


class ShardedParameters:
    """Gives meta parameters their values while a pass needs them. For the trainer, it is as ``DistributedParameters``.

    The holders of one place make each transfer together. Where a bucket has holders in other places, because replicas
    are cut differently, those take part from a thread for each such place. So no replica waits for another's passes.
    """

    def __init__(self, held: Mapping[HeldWeight, Weight], layout: RankLayout) -> None:
        self._layout = layout
        places = [Place(transfers.pace_of(replica), position) for replica, position in layout.role_stages]
        self._place = places[layout.role]
        self._replicas = {place.pace: replica for place, (replica, _) in zip(places, layout.role_stages, strict=True)}
        by_role = specs_by_role(list(held), layout)
        self.shapes = dict(sorted({w.name: w.spec.shape for weights in by_role for w in weights if w.trained}.items()))
        self._weights = {each.name: weight for each, weight in held.items()}
        self.buckets: list[OwnedPart] = []
        self._parts: list[OwnedPart] = []
        self._host_parts: list[HostPart] = []
        buckets = make_unit_buckets(by_role, places)
        own = [(each, {places[role] for role in each.roles}) for each in buckets if layout.role in each.roles]
        served = {place for bucket, where in own if bucket.units for place in where} - {self._place}
        layer_elements = _largest_layer(buckets)
        self._workspaces = {place: self._workspace(place, layer_elements) for place in {self._place, *served}}
        self._wholes: dict[Place, dict[Units, WholeUnit]] = defaultdict(dict)
        self._kept = self._whole(self._place, ())
        for bucket, where in own:
            self._hold(bucket, sorted(where))
        for wholes in self._wholes.values():
            for whole in wholes.values():
                whole.set_up()
        self._served = {
            place: Walk((whole for units, whole in wholes.items() if units), self._workspaces[place])
            for place, wholes in self._wholes.items()
        }
        self._walk = self._served.pop(self._place)
        self._hooks = []
        for name, units in {piece.name: each.units for each, _ in own if each.trained for piece in each.pieces}.items():
            hook = partial(self._on_gradient, name, self._wholes[self._place][units])
            self._hooks.append(self._weights[name].shard.parameter.register_post_accumulate_grad_hook(hook))
        self._serving: list[Future[None]] = []
        self._training = False
        self._used: set[str] = set()
        self.waiting_at_start, self.waiting_in_modules = layout.stopwatch(), layout.stopwatch()

    def fill(self, whole: Callable[[str], torch.Tensor | None]) -> None:
        """Takes the owned pieces from each ``whole`` weight, one at a time. None leaves it to a checkpoint."""
        owned: dict[str, list[tuple[Piece, torch.Tensor]]] = defaultdict(list)
        for part in self._parts:
            for piece, place in zip(part.own_pieces, part.split_own(part.master), strict=True):
                owned[piece.name].append((piece, place))
        for name in sorted(owned, key=lambda name: self._weights[name].shard.spec.order):
            if (values := whole(name)) is not None:
                for piece, place in owned[name]:
                    place.copy_(values.detach()[piece.slices])
            del values

    def begin_passes(self, microbatches: int, purpose: Purpose) -> dict[transfers.Pace, int]:
        """Collective. Returns the rounds of each pace: the most micro-batches that one of its replicas asks for."""
        self._training = purpose == "training"
        with self.waiting_at_start.running() if self._training else nullcontext():
            self.wait_for_weights()
            asked = torch.tensor([microbatches if pace == self._place.pace else 0 for pace in self._replicas])
            dist.all_reduce(asked, dist.ReduceOp.MAX, host_group())
        rounds = dict(zip(self._replicas, asked.tolist(), strict=True))
        self._walk.begin(self._visits(self._place, rounds[self._place.pace], purpose))
        for part in self._host_parts:
            part.take_weights()
        for place, walk in self._served.items():
            walk.begin(self._visits(place, rounds[place.pace], purpose))
            self._serving.append(_in_thread(walk.finish))
        return rounds

    def reach(self, visit: Visit) -> None:
        """Afterwards the parameters of the visit's unit have their values."""
        with self._waiting():
            self._walk.reach(visit)

    def begin_step(self, microbatches: int) -> None:
        for part in self.buckets:
            part.own_gradients.zero_()
        self._used.clear()

    def finish_reduction(self) -> None:
        """Afterwards each bucket's ``own_gradients`` are the sum over all ranks."""
        self.wait_for_weights()
        self._kept.start_reduce()
        self._kept.wait_for_sums()
        for part in self._host_parts:
            part.hand_over_gradients()

    def used(self) -> list[bool]:
        """For each weight in ``shapes``, whether this rank computed a gradient for it in this step."""
        return [name in self._used for name in self.shapes]

    def start_gather(self) -> None:
        """Collective. Renews the trained weights that stay gathered."""
        self._kept.start_gather(frozen=False)

    def wait_for_weights(self) -> None:
        """Ends this rank's part in the passes that have begun, and in every gather."""
        self._walk.finish()
        while self._serving:
            self._serving.pop().result()
        self._kept.wait_for_weights()

    def gather(self) -> None:
        """Collective. Afterwards the weights that stay gathered are the owners'."""
        self._kept.start_gather()
        self._kept.wait_for_weights()

    def close(self) -> None:
        """Lets go of the parameters, whose hooks the garbage collector cannot see. It waits for nothing."""
        for hook in self._hooks:
            hook.remove()

    def _workspace(self, place: Place, layer_elements: int) -> Workspace:
        layers = [layer for at, chunk in self._replicas[place.pace].chunks() if at == place.position for layer in chunk]
        ahead = transfers.layers_ahead(layer_elements)
        if place != self._place:
            return Workspace(layers, ahead, 0, torch.device("cpu"))
        in_flight = transfers.reductions_in_flight(layer_elements, hides=self._layout.gathers_during_forward)
        return Workspace(layers, ahead, in_flight, self._layout.device)

    def _whole(self, place: Place, units: Units) -> WholeUnit:
        if units not in self._wholes[place]:
            self._wholes[place][units] = WholeUnit(units, self._workspaces[place])
        return self._wholes[place][units]

    def _hold(self, bucket: UnitBucket, places: Sequence[Place]) -> None:
        """A library takes its calls in one order on all ranks, which threads cannot promise. So they do without it."""
        layout = self._layout
        if bucket.units and len(places) > 1:
            holders = {place: layout.holders(bucket.roles, on_host_for=repr(place)) for place in places}
        else:
            holders = {self._place: layout.holders(bucket.roles)}
        own = holders.pop(self._place)
        self._parts.append(part := OwnedPart(bucket, own, layout.device))
        if bucket.trained:
            self.buckets.append(part)
        self._whole(self._place, bucket.units).add_bucket(bucket, own, part, self._weights)
        if holders:
            self._host_parts.append(HostPart(part))
        for place, others in holders.items():
            self._whole(place, bucket.units).add_bucket(bucket, others, self._host_parts[-1], {})

    def _visits(self, place: Place, rounds: int, purpose: Purpose) -> Iterator[Visit]:
        replica = self._replicas[place.pace]
        if purpose == "trial":
            passes = [Pass(False, chunk, 0) for chunk in range(replica.interleave if rounds else 0)]
        else:
            passes = [each for each in replica.passes(place.position, rounds) if self._training or not each.backward]
        return visits_of(replica, place.position, passes)

    def _on_gradient(self, name: str, whole: WholeUnit, parameter: torch.Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is None:
            return
        self._used.add(name)
        if whole.units and not whole.has_gradients:
            with self._waiting():
                self._walk.expect_gradients(whole)
        whole.add_gradient(name, gradient)

    def _waiting(self) -> AbstractContextManager[None]:
        return self.waiting_in_modules.running() if self._training else nullcontext()


def _largest_layer(buckets: Sequence[UnitBucket]) -> int:
    elements: dict[int, int] = defaultdict(int)
    for bucket in buckets:
        for unit in set(bucket.units) - {TABLE, HEAD}:
            elements[unit] += bucket.elements
    return max(elements.values(), default=0)


def _in_thread(work: Callable[[], None]) -> Future[None]:
    """The thread does not keep a failed worker from ending."""
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            work()
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="sharding", daemon=True).start()
    return outcome
