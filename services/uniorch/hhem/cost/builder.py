"""Builds a job's cost model from the plugins, the learnt factors and what the job's own files say."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from uniorch.core.cluster import ChipSpec, Node
from uniorch.core.formats.layer_times import LayerTiming
from uniorch.core.host.plugin_loader import Plugins
from uniorch.core.job import Job
from uniorch.hhem.cost.catalogue import Catalogue
from uniorch.hhem.cost.factors import FactorFile
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.cost.model_shape import ModelShape
from uniorch.tccl.topology import LinkSpeed


@dataclass(frozen=True)
class JobFacts:
    """What the planner needs of a job's files. The ``digest`` is equal where those files are.

    ``unknown_to`` is a release of transformers that does not know the model's type.
    """

    shape: ModelShape | None = None
    timings: tuple[LayerTiming, ...] = ()
    digest: str = ""
    unknown_to: str = ""


class CostModelBuilder:
    def __init__(self, plugins: Plugins, factors: FactorFile) -> None:
        self.factors = factors
        self._chips = plugins.collect("uniorch_chip_catalogue")

    def catalogue(self, extra: Iterable[ChipSpec] = ()) -> Catalogue:
        return Catalogue([*self._chips, *extra])

    def cost(self, job: Job, facts: JobFacts, nodes: Sequence[Node], links: Iterable[LinkSpeed] = ()) -> CostModel:
        """``nodes`` have been completed from the catalogue."""
        return self.for_job(job, facts)(nodes, links)

    def for_job(self, job: Job, facts: JobFacts) -> Callable[..., CostModel]:
        """The same, for an errand to call with the nodes."""
        factors = self.factors.factors.faded(time.time())
        return partial(CostModel, job, facts.shape, factors=factors, timings=facts.timings)


def narrowed(nodes: Iterable[Node], devices: Collection[str]) -> list[Node]:
    wanted = set(devices)
    kept = (replace(node, devices=tuple(each for each in node.devices if each.id in wanted)) for node in nodes)
    return [node for node in kept if node.devices]
