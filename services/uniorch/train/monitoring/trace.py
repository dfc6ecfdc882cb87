"""The profiler trace of a few steps, which a job asks for with ``trace_steps``."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import torch

from uniorch.core.errors import StaleAttemptError
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.host.deadline import explain
from uniorch.train.parallel.rank_layout import RankLayout

# In these, libraries set themselves up, layers compile, and the head times the operators.
WARM_UP_STEPS = 3
MAX_TRACED_RANKS = 64

log = logging.getLogger(__name__)


def steps_to_trace(count: int, start: int, end: int) -> range:
    """Of the steps after ``start`` up to ``end``. Where those are few, the warm-up gives way."""
    first = max(start, min(start + WARM_UP_STEPS, end - count)) + 1
    return range(first, min(first + count, end + 1))


def ranks_to_trace(world_size: int) -> set[int]:
    """All, or in a large world some that are evenly spaced from the first to the last."""
    return set(np.linspace(0, world_size - 1, min(world_size, MAX_TRACED_RANKS)).round().astype(int).tolist())


class Tracer:
    """Records ``steps`` as one Chrome trace for this rank. A profiler that fails costs the trace, and not the run."""

    def __init__(self, steps: range, run: OutputFolder, layout: RankLayout) -> None:
        rank, world_size = layout.rank, len(layout.plan.devices)
        self._steps, self._backend = steps, layout.backend
        self._rank, self._world_size = rank, world_size
        self._run = run
        self._path = run.traces / f"step-{steps.start:08d}" / f"rank-{rank}.json"
        self._wanted = bool(steps) and rank in ranks_to_trace(world_size)
        self._profiler: ExitStack | None = None

    def disturbs(self, step: int) -> bool:
        """Also the step after the last, since an accelerator's timings are read a step late."""
        return step in self._steps or step - 1 in self._steps

    def ends_with(self, step: int) -> bool:
        return step in self._steps[-1:]

    @contextmanager
    def recording(self, step: int) -> Iterator[None]:
        if self._wanted and step == self._steps.start:
            with self._only_warning():
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with ExitStack() as stack:
                    path = stack.enter_context(self._run.staged(self._path))
                    stack.enter_context(self._backend.profiler(str(path)))
                    self._profiler = stack.pop_all()
        if self._profiler is None:
            yield
            return
        with torch.profiler.record_function(f"step {step}"):
            yield

    def write(self, last_step: int) -> None:
        """Ends the recording, if there is one."""
        profiler, self._profiler = self._profiler, None
        if profiler is None:
            return
        with self._only_warning():
            profiler.close()
            if self._rank == 0:
                self._announce(last_step)

    def close(self) -> None:
        """Gives up a recording that the end of its attempt has cut short."""
        profiler, self._profiler = self._profiler, None
        if profiler is not None:
            with suppress(Exception), profiler:
                raise StaleAttemptError("the trace is incomplete")

    def _announce(self, last_step: int) -> None:
        ranks = f"{MAX_TRACED_RANKS} of the ranks" if self._world_size > MAX_TRACED_RANKS else "each rank"
        with suppress(OSError):  # A closed terminal.
            print(f"steps {self._steps.start} to {last_step}: a trace of {ranks} is in {self._path.parent}", flush=True)

    @contextmanager
    def _only_warning(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning("trace_steps: rank %d goes on without its trace (%s)", self._rank, explain(error))
