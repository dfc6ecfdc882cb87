"""The file of measured per-layer times, which ``uniorch profile`` writes and a job's ``layer_times`` names."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from uniorch.core.formats.files import read_settings
from uniorch.core.formats.schema import AnyCase, Real, Settings
from uniorch.core.job import Count, Precision

Amount = Annotated[Real, Field(ge=0)]
ForwardBackward = tuple[Amount, Amount]


class LayerTiming(Settings):
    """The measured cost of a model's embedding, layer and head on one chip.

    Seconds for one micro-batch, forward and backward, with any tensor-parallel traffic. Bytes are per device.
    """

    chip: Annotated[str, AnyCase]
    devices: tuple[str, ...] = ()
    precision: Annotated[Precision, AnyCase]
    sequence_length: Count
    microbatch_size: Count
    tensor_degree: Count = 1
    embedding_seconds: ForwardBackward = (0.0, 0.0)
    layer_seconds: tuple[Annotated[Real, Field(gt=0)], Amount]
    head_seconds: ForwardBackward = (0.0, 0.0)
    layer_activation_bytes: Amount | None = None
    head_activation_bytes: Amount | None = None


class LayerTimes(Settings):
    format_version: Literal[1] = 1
    timings: tuple[LayerTiming, ...] = ()

    @classmethod
    def from_file(cls, path: str | Path) -> LayerTimes:
        return read_settings(Path(path), cls)
