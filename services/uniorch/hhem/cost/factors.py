"""Runtime factors: effective cost = static cost x factor. They are learnt from running jobs, and kept in a file."""

from __future__ import annotations

import json
import logging
import math
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter

from uniorch.core.cluster import Device
from uniorch.core.formats.files import write_json
from uniorch.core.job import Precision

FORMAT_VERSION = 1
# A device that was slow yesterday has probably been mended or left in peace since.
DEVICE_HALF_LIFE_SECONDS = 3600.0

Factor = Annotated[float, Field(gt=0, allow_inf_nan=False)]

log = logging.getLogger(__name__)


def chip_key(device: Device, precision: Precision) -> str:
    """Devices of one type share their factors even if their profiles differ, so the profiles still rank them."""
    return f"{device.chip}|{device.description}|{precision}"


@dataclass(frozen=True)
class Factors:
    """``chips`` has one factor per operator class. A device's own factor, with when it was learnt, comes on top."""

    chips: dict[str, tuple[Factor, Factor, Factor]] = field(default_factory=dict)
    devices: dict[str, tuple[Factor, float]] = field(default_factory=dict)
    links: dict[str, Factor] = field(default_factory=dict)

    def of_chip(self, device: Device, precision: Precision) -> tuple[float, float, float]:
        return self.chips.get(chip_key(device, precision), (1.0, 1.0, 1.0))

    def of_device(self, device: str) -> float:
        return self.devices.get(device, (1.0, 0.0))[0]

    def updated(self, newer: Factors) -> Factors:
        return Factors(self.chips | newer.chips, self.devices | newer.devices, self.links | newer.links)

    def faded(self, now: float) -> Factors:
        devices = {
            device: (math.pow(factor, 0.5 ** (max(0.0, now - learnt_at) / DEVICE_HALF_LIFE_SECONDS)), now)
            for device, (factor, learnt_at) in self.devices.items()
        }
        return replace(self, devices=devices)


class FactorFile:
    """Without ``lasting_nodes``, names such as local/1 mean something else in each run, and only chips are kept."""

    def __init__(self, path: Path, *, lasting_nodes: bool) -> None:
        self._path, self._lasting_nodes = path, lasting_nodes
        self.factors = Factors()
        try:
            stored = json.loads(path.read_text())
            if stored["format_version"] == FORMAT_VERSION:
                self.factors = TypeAdapter(Factors).validate_python(stored)
        except FileNotFoundError:
            pass
        except (OSError, ValueError, KeyError, TypeError):
            log.warning("%s cannot be read, so its runtime factors will be learnt again", path)

    def learn(self, newer: Factors) -> None:
        self.factors = self.factors.updated(newer)
        kept = self.factors if self._lasting_nodes else Factors(self.factors.chips)
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_json(self._path, {"format_version": FORMAT_VERSION, **asdict(kept)})
