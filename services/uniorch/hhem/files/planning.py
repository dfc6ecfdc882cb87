"""Plans for a job whose model the head does not see."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from uniorch.core.cluster import Node
from uniorch.core.errors import InputError
from uniorch.core.formats.model_folder import CONFIG
from uniorch.core.host.plugin_loader import Plugins
from uniorch.core.job import Job
from uniorch.hhem.cost.builder import CostModelBuilder
from uniorch.hhem.cost.factors import FactorFile
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.files.hub import Hub
from uniorch.tccl.topology import LinkSpeed


class UploadedCostModels(CostModelBuilder):
    """Gives the cost model the config.json and layer_times that were uploaded, in place of the job's paths."""

    def __init__(self, plugins: Plugins, factors: FactorFile, hub: Hub) -> None:
        super().__init__(plugins, factors)
        self._hub = hub

    async def cost(self, job: Job, nodes: Sequence[Node], links: Iterable[LinkSpeed] = ()) -> CostModel:
        config, times = (self._uploaded(job, path) for path in (f"{job.model}/{CONFIG}", job.layer_times))
        if not (config or times):
            return await super().cost(job, nodes, links)
        with tempfile.TemporaryDirectory(prefix="uniorch-model-") as folder:
            paths = {"layer_times": str(times)} if times else {}
            if config:
                Path(folder, CONFIG).symlink_to(config)
                paths["model"] = folder
            try:
                cost = await super().cost(job.model_copy(update=paths), nodes, links)
            except InputError as error:
                message = str(error)
                for field, path in paths.items():
                    message = message.replace(path, getattr(job, field))
                raise type(error)(message) from None
        cost.job = job
        return cost

    def _uploaded(self, job: Job, path: str | None) -> Path | None:
        placement = self._hub.by_id(job.files)
        source = placement.sources.get(path or "") if placement else None
        if not (placement and source and source.uploaded):
            return None
        return self._hub.store.path(placement.team, source.sha256).absolute()
