"""Decides a job's ``recovery``, and finds the fastest plan that has room for mirrors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from uniorch.core.data_plane.mirrors import kept_bytes
from uniorch.core.errors import InputError
from uniorch.core.formats.units import format_bytes
from uniorch.hhem.cost.memory import optimizer_moments, trained_parameters
from uniorch.hhem.cost.memory.weights import least_state_bytes
from uniorch.hhem.cost.model import CostModel
from uniorch.hhem.cost.step import estimate_step
from uniorch.hhem.planning.choice import FINALISTS, completed, fastest, search_all
from uniorch.hhem.planning.classes import DeviceClass
from uniorch.hhem.planning.layout import replicas_of
from uniorch.hhem.planning.recovery.mirrored import with_mirrors
from uniorch.hhem.planning.search import Search, exactly, score
from uniorch.hhem.planning.tune import Candidate, tune

# Where making room for mirrors slows the fastest plan by more than this, so many others are tuned with that room.
CRAMPED_MARGIN, RUNNERS_UP = 1.02, 8


def wants_mirrors(cost: CostModel) -> bool:
    job = cost.job
    if job.recovery == "auto":
        return job.scheduling.retries > 0 and not job.scheduling.fork
    return job.recovery == "peers"


def why_no_mirrors(cost: CostModel, candidate: Candidate) -> str:
    if cost.job.scheduling.fork:
        return "the copies of a forked job keep no state for each other"
    if not wants_mirrors(cost):
        return "the job allows no retries" if cost.job.recovery == "auto" else "the job asks for it"
    if candidate.device_count == 1:
        return "the job runs on one device"
    return f"the devices have no room for a second copy of the optimizer's state, {format_bytes(_all_mirrors(cost))}"


def mirrored_layout(cost: CostModel, chosen: Candidate) -> Candidate | None:
    """For a job that gives its layout. What that leaves open, such as the sharding, may change to make room."""
    found = with_mirrors(cost, chosen)
    if _is_at_ease(cost, found, chosen) or not _may_have_room(cost, chosen):
        return found
    roomy = completed(cost.with_room_for_mirrors(), replicas_of(cost.job, cost.shape, cost.devices))
    return fastest([found, with_mirrors(cost, roomy)]) or _beside(cost, [chosen, roomy])


def mirrored_search(
    cost: CostModel, classes: Sequence[DeviceClass], search: Search, best: Candidate
) -> Candidate | None:
    """``best`` is the fastest plan without mirrors, and ``search`` holds the others that were tried."""
    if best.device_count == 1 and cost.job.recovery != "peers":
        return None
    found = with_mirrors(cost, best)
    if _is_at_ease(cost, found, best) or not _may_have_room(cost):
        return found
    roomy = cost.with_room_for_mirrors()
    others = [each for each in (best, *search.ranked()) if each.device_count > 1][:RUNNERS_UP]
    tuned = [tune(roomy.with_sharding(each.sharding), each.open_rows, split=True) for each in others]
    finalists = list(_finalists(roomy, tuned))
    found = fastest([found, *(with_mirrors(cost, each) for each in finalists)])
    if found is None:
        finalists += _finalists(roomy, [*search_all(roomy, classes).tried, *_on_two_devices(roomy, classes)])
        found = fastest([with_mirrors(cost, each) for each in finalists])
    return found or _beside(cost, [best, *finalists])


def peers_refused(cost: CostModel, plain: Candidate) -> InputError:
    """``plain`` is the plan without mirrors, which shows that the remedy works."""
    if plain.device_count == 1 and (cost.job.layout is not None or _may_have_room(cost)):
        where = "the layout has" if cost.job.layout else "the job can use"
        problem = f"peers needs a second device to keep the state, and {where} only one"
    else:
        problem = f"peers is not possible, since {why_no_mirrors(cost, plain)}"
    return cost.job.error("recovery", f"{problem}; use auto or checkpoint")


def _is_at_ease(cost: CostModel, found: Candidate | None, plain: Candidate) -> bool:
    """Whether the mirrors have found room without slowing the rest of the step."""
    if found is None:
        return False
    return estimate_step(cost.with_sharding(found.sharding), found.rows).seconds <= plain.seconds * CRAMPED_MARGIN


def _finalists(cost: CostModel, candidates: Sequence[Candidate]) -> Iterator[Candidate]:
    fitting = sorted((each for each in candidates if not each.shortfall and each.device_count > 1), key=score)
    return (exactly(cost, each) for each in fitting[:FINALISTS])


def _on_two_devices(cost: CostModel, classes: Sequence[DeviceClass]) -> Iterator[Candidate]:
    """The searches drop a replica that gets no sample, but it can still keep a mirror."""
    search, two = Search(cost), [device.id for each in classes for device in each.devices][:2]
    yield tune(cost, [row for device in two if (row := search.open_row([((device,),)]))], split=True)


def _beside(cost: CostModel, candidates: Sequence[Candidate]) -> Candidate | None:
    """A mirror on its own node is lost with that node, but still covers the death of a worker."""
    return next(filter(None, (with_mirrors(cost, each, apart=False) for each in candidates)), None)


def _may_have_room(cost: CostModel, given: Candidate | None = None) -> bool:
    if given and given.device_count == 1:
        return False
    memory_bytes = sum(device.memory_bytes for device in cost.devices.values())
    return cost.shape is None or memory_bytes >= least_state_bytes(cost.job, cost.shape) + _all_mirrors(cost)


def _all_mirrors(cost: CostModel) -> float:
    trained = trained_parameters(cost.job, cost.shape, cost.layers, first=True, last=True) if cost.shape else 0
    return kept_bytes(trained, optimizer_moments(cost.job))
