"""Pipeline parallelism: runs a replica's stages under torch's 1F1B, interleaved and GPipe schedules.

Torch's schedules know one rank per stage, so they run on each stage's tensor rank 0. That tells the other tensor ranks
what it is about to do and hands them its input. That is how stages of different tensor-parallel degrees meet.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe, ScheduleInterleaved1F1B

from uniorch.device.dtypes import DTYPES
from uniorch.train.data.batch import Microbatch
from uniorch.train.parallel.rank_layout import RankLayout
from uniorch.train.parallel.stage_module import StageModule
from uniorch.train.private_api import allow_any_shape, set_receive_buffer, skip_handshakes

_FORWARD, _BACKWARD = 0, 1


class Pipeline:
    def __init__(self, stages: Sequence[StageModule], layout: RankLayout, hidden_size: int) -> None:
        self._stages, self._layout, self._hidden_size = stages, layout, hidden_size
        precisions = {stage.precision for stage in layout.replica.stages}
        self._wire_dtype = DTYPES[precisions.pop() if len(precisions) == 1 else "fp32"]
        self._schedules: dict[bool, tuple[int, Any]] = {}
        self._batches: list[Microbatch] = []
        self._forwards: list[int] = []
        self._losses: list[torch.Tensor] = []
        self._scale = 1.0
        self._busy_seconds = 0.0

    def run(self, batches: list[Microbatch], scale: float | None) -> tuple[float, float]:
        """Returns the summed loss and the time spent computing. Without a ``scale`` there is no backward pass."""
        self._batches, self._forwards = batches, [0] * len(self._stages)
        self._losses, self._scale, self._busy_seconds = [], scale or 1.0, 0.0
        training = scale is not None
        if batches and self._layout.tensor_rank == 0:
            self._run_schedule(len(batches), training)
        elif batches:
            self._follow(len(batches), training)
        return sum(map(float, self._losses)), self._busy_seconds

    def empty_hidden(self, microbatch: int) -> torch.Tensor:
        shape = (*self._batches[microbatch].input_ids.shape, self._hidden_size)
        return torch.empty(shape, dtype=self._wire_dtype, device=self._layout.device)

    def _run_schedule(self, count: int, training: bool) -> None:
        if self._schedules.get(training, (0,))[0] != count:
            self._schedules[training] = count, self._new_schedule(count, training)
        # Each stage reads its own tokens and targets, so the schedule gets only placeholders for them.
        placeholder = torch.zeros(count, device=self._layout.device)
        inputs = (placeholder,) if self._stages[0].first else ()
        self._schedules[training][1].step(*inputs, target=placeholder if self._stages[-1].last and training else None)

    def _new_schedule(self, count: int, training: bool) -> Any:
        layout = self._layout
        depth = len(layout.replica.stages)
        nominal = (torch.empty(1, device="meta", requires_grad=training),)
        scheduled: list[Any] = [
            _Stage(
                self,
                _Chunk(self, chunk),
                chunk * depth + layout.position,
                depth * len(self._stages),
                layout.device,
                input_args=nominal,
                output_args=nominal,
                group=layout.pipeline_group,
            )
            for chunk in range(len(self._stages))
        ]
        options: dict[str, Any] = {"loss_fn": (lambda loss, _: loss.sum()) if training else None, "scale_grads": False}
        if len(scheduled) > 1:
            return ScheduleInterleaved1F1B(scheduled, count, **options)
        return (Schedule1F1B if count >= depth else ScheduleGPipe)(scheduled[0], count, **options)

    def scheduled_forward(self, chunk: int, hidden: torch.Tensor) -> torch.Tensor:
        self._tell(_FORWARD, chunk, None if self._stages[chunk].first else hidden.detach())
        output = self._forward(chunk, hidden)
        if output.requires_grad and self._layout.tensor_group:
            output.register_hook(lambda gradient: self._tell(_BACKWARD, chunk, gradient.contiguous()))
        return output

    def _tell(self, action: int, chunk: int, values: torch.Tensor | None) -> None:
        if self._layout.tensor_group:
            self._broadcast_in_stage(torch.tensor([action, chunk], device=self._layout.device))
            if values is not None:
                self._broadcast_in_stage(values)

    def _follow(self, count: int, training: bool) -> None:
        device = self._layout.device
        outputs: list[deque[torch.Tensor]] = [deque() for _ in self._stages]
        for _ in range(count * len(self._stages) * (2 if training else 1)):
            action, chunk = self._broadcast_in_stage(torch.empty(2, dtype=torch.int64, device=device)).tolist()
            with self.timed():
                if action == _BACKWARD:
                    output = outputs[chunk].popleft()
                    output.backward(
                        self._broadcast_in_stage(torch.empty(output.shape, dtype=output.dtype, device=device))
                    )
                    continue
                hidden = self.empty_hidden(self._forwards[chunk])
                if not self._stages[chunk].first:
                    self._broadcast_in_stage(hidden).requires_grad_(training)
                output = self._forward(chunk, hidden)
                if training:
                    outputs[chunk].append(output)

    def _forward(self, chunk: int, hidden: torch.Tensor) -> torch.Tensor:
        stage, batch = self._stages[chunk], self._batches[self._forwards[chunk]]
        self._forwards[chunk] += 1
        output = stage(batch, None if stage.first else hidden.to(self._layout.dtype), self._scale)
        if not stage.last:
            return output.to(self._wire_dtype).contiguous()
        self._losses.append(output.detach())
        return output.reshape(1) * self._scale

    def _broadcast_in_stage(self, values: torch.Tensor) -> torch.Tensor:
        dist.broadcast(values, self._layout.tensor_source_rank, self._layout.tensor_group)
        return values

    @contextmanager
    def timed(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._layout.synchronize()
        self._busy_seconds += time.perf_counter() - start


class _Chunk(nn.Module):
    def __init__(self, pipeline: Pipeline, chunk: int) -> None:
        super().__init__()
        self._pipeline, self._chunk = pipeline, chunk

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._pipeline.scheduled_forward(self._chunk, hidden)


class _Stage(PipelineStage):
    """Torch would keep a receive buffer of one fixed shape for every micro-batch of the step, which for a large model
    is more than a device has. This stage declares a single element, and makes each buffer only while it is needed."""

    def __init__(self, pipeline: Pipeline, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._pipeline = pipeline
        allow_any_shape(self)
        skip_handshakes(self)

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> Any:
        if not self.is_first:
            buffer = self._pipeline.empty_hidden(fwd_chunk_id).requires_grad_(self.has_backward)
            set_receive_buffer(self, fwd_chunk_id, buffer, gradient=False)
        return super().get_fwd_recv_ops(fwd_chunk_id)

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> Any:
        if self.has_backward and not self.is_last:
            set_receive_buffer(self, bwd_chunk_id, self._pipeline.empty_hidden(bwd_chunk_id), gradient=True)
        return super().get_bwd_recv_ops(bwd_chunk_id)

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        with self._pipeline.timed():
            output = super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)
        if not self.is_first:
            set_receive_buffer(self, fwd_chunk_id, torch.empty(0), gradient=False)
        return output

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> None:
        with self._pipeline.timed():
            super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)
        if self.has_backward and not self.is_last:
            set_receive_buffer(self, bwd_chunk_id, torch.empty(0), gradient=True)
