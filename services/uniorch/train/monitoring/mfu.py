"""Model FLOPs utilisation (MFU): a rank's model FLOPs in a step, over the step's time and its device's peak rate."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from uniorch.core.cluster import ChipSpec, Device
from uniorch.core.job import Precision
from uniorch.core.worker_protocol import StepReport
from uniorch.device.dtypes import DTYPES
from uniorch.train.data.store import SampleStore
from uniorch.train.monitoring.flops import Flops, ModelFlops
from uniorch.train.parallel.rank_layout import RankLayout
from uniorch.train.profiling.device import saturating_side

TIMED_PRODUCTS = 3


class Peak(NamedTuple):
    """A device's rate of matrix products in one precision. ``source`` is "datasheet" or "measured"."""

    flops_per_second: float
    source: str


def peak_of(
    device: Device,
    precision: Precision,
    catalogue: Iterable[ChipSpec],
    place: torch.device,
    synchronize: Callable[[], None],
) -> Peak | None:
    """Datasheets and profiles are for a chip's best type, so an accelerator in another is measured here, at ``place``.

    None for a type that a CPU emulates. The catalogue's CPU is a typical core, and no datasheet.
    """
    profile = device.profile if device.profile and device.profile.source == "measured" else None
    if device.chip == "cpu":
        rates = {"fp32": profile.flops_per_second, "bf16": profile.bf16_flops_per_second} if profile else {}
        return Peak(rates[precision], "measured") if rates.get(precision) else None
    if precision != "fp32" or device.native_precisions == ("fp32",):
        if sheet := {chip.id: chip for chip in catalogue}.get(device.chip):
            return Peak(sheet.tflops * 1e12, "datasheet")
        if profile:
            return Peak(profile.flops_per_second, "measured")
    rate = _measured_rate(place, DTYPES[precision], synchronize)
    if reset := getattr(torch.get_device_module(place), "reset_peak_memory_stats", None):
        reset()  # The matrices may be larger than all that a small job holds.
    return Peak(rate, "measured")


def _measured_rate(place: torch.device, dtype: torch.dtype, synchronize: Callable[[], None]) -> float:
    side = saturating_side(place, dtype, synchronize)
    square, seconds = torch.ones(side, side, device=place, dtype=dtype), []
    for _ in range(TIMED_PRODUCTS):
        synchronize()
        started = time.perf_counter()
        torch.mm(square, square)
        synchronize()
        seconds.append(time.perf_counter() - started)
    return 2 * side**3 / min(seconds)


class MfuMeter:
    """A rank's MFU. Each counts its own FLOPs, and only rank 0 has all ranks' ``peaks``, to say what they rest on."""

    def __init__(
        self, layout: RankLayout, model: ModelFlops, own: Peak | None, peaks: Sequence[Peak | None], data: SampleStore
    ) -> None:
        replica, self._peaks, self._dataset = layout.replica, peaks, data
        self._stage_rate = own.flops_per_second * len(layout.stage.devices) if own else math.inf
        held = [layer for layers in layout.chunks for layer in model.layers[layers.start : layers.stop]]
        if layout.position == len(replica.stages) - 1:
            held.append(model.head)
        self._flops = model.whole if len(replica.stages) == 1 else Flops.total(held)

    def peak_seconds(self, samples: Sequence[int]) -> float:
        """How long this rank's part of its replica's samples would take at its peak rate."""
        tokens, targets = self._dataset.sizes(samples).T
        return self._flops.of(tokens * (targets > 0), targets) / self._stage_rate  # One without a target is not run.

    def with_sources(self, report: StepReport) -> StepReport:
        """A rank without a peak rate has no MFU."""
        timings = (
            replace(timing, mfu_source=peak.source) if peak else replace(timing, mfu=None)
            for timing, peak in zip(report.ranks, self._peaks, strict=True)
        )
        return replace(report, ranks=tuple(timings))
