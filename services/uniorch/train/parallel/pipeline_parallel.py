"""Pipeline parallelism: runs a replica's stages under torch's 1F1B, interleaved and GPipe schedules.

Torch's schedules know one rank per stage, so they run on each stage's tensor rank 0. The other tensor ranks know the
schedule's order, and get each input from it. That is how stages of different tensor-parallel degrees meet.
"""

from __future__ import annotations

import inspect
import logging
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe, ScheduleInterleaved1F1B

from uniorch.core.data_plane.transfers import SENDS_IN_FLIGHT, wire_precision
from uniorch.core.errors import UniOrchError
from uniorch.core.plan import Pass
from uniorch.device.dtypes import DTYPES
from uniorch.train.data.batch import Microbatch
from uniorch.train.parallel.interruption import advance
from uniorch.train.parallel.rank_layout import RankLayout
from uniorch.train.parallel.stage_module import StageModule
from uniorch.train.parallel.stopwatch import Stopwatch
from uniorch.train.private_api import allow_any_shape, forget_forward, set_receive_buffer, skip_handshakes

# torch 2.5 has the schedule for uneven rounds under a name of its own.
_Interleaved = getattr(dist.pipelining, "ScheduleFlexibleInterleaved1F1B", ScheduleInterleaved1F1B)
# It would print its whole schedule for any exception, also for a peer's death.
logging.getLogger("torch.distributed.pipelining.schedules").setLevel(logging.CRITICAL)


class Pipeline:
    def __init__(self, stages: Sequence[StageModule], layout: RankLayout) -> None:
        self._stages, self._layout = stages, layout
        self._wire_dtype = DTYPES[wire_precision(stage.precision for stage in layout.replica.stages)]
        self._schedules: dict[bool, tuple[int, Any]] = {}
        self._batches: list[Microbatch] = []
        self._passes: deque[Pass] = deque()
        self._sends: deque[Any] = deque()
        self._loss = torch.zeros(())
        self._scale = 1.0
        self.busy = layout.stopwatch()

    def run(self, batches: list[Microbatch], scale: float | None) -> tuple[torch.Tensor, Stopwatch]:
        """Returns the summed loss and the time spent computing. Without a ``scale`` there is no backward pass."""
        layout, training = self._layout, scale is not None
        self._batches, self._scale = batches, scale or 1.0
        self._loss, self.busy = torch.zeros((), device=layout.device), layout.stopwatch()
        passes = layout.replica.passes(layout.position, len(batches))
        self._passes = deque(each for each in passes if training or not each.backward)
        if batches and layout.tensor_rank == 0:
            self._run_schedule(len(batches), training)
        else:
            self._follow(training)
        return self._loss, self.busy

    def empty_message(self, chunk: int, microbatch: int, *, outgoing: bool = False) -> torch.Tensor:
        """For what a chunk receives, or for the gradient of what it sends."""
        cut = self._stages[chunk].cut
        assert cut is not None
        rows, tokens = self._batches[microbatch].input_ids.shape
        elements = cut.message_elements(rows, tokens, outgoing=outgoing)
        return torch.empty(elements, dtype=self._wire_dtype, device=self._layout.device)

    def _run_schedule(self, count: int, training: bool) -> None:
        if self._schedules.get(training, (0,))[0] != count:
            self._schedules[training] = count, self._new_schedule(count, training)
        # Each stage reads its own tokens and targets, so the schedule gets only placeholders for them.
        placeholder = torch.zeros(count, device=self._layout.device)
        inputs = (placeholder,) if self._stages[0].first else ()
        target = placeholder if self._stages[-1].last and training else None
        try:
            self._schedules[training][1].step(*inputs, target=target)
        except BaseException:
            # Its activations have hooks that lead back here, in a circle that the collector cannot see.
            self._schedules.clear()
            self._sends.clear()
            raise
        while self._sends:
            self._sends.popleft().wait()

    def _new_schedule(self, count: int, training: bool) -> Any:
        layout = self._layout
        depth = len(layout.replica.stages)
        nominal = (torch.empty(1, device="meta", requires_grad=training),)
        scheduled: list[Any] = [
            _Stage(
                self,
                chunk,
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
        options: dict[str, Any] = {"loss_fn": (lambda loss, _: loss.sum()) if training else None}
        if "scale_grads" in inspect.signature(ScheduleInterleaved1F1B).parameters:  # Before 2.7, torch never scales.
            options["scale_grads"] = False
        if len(scheduled) > 1:
            if count < depth and _Interleaved is not ScheduleInterleaved1F1B:
                raise UniOrchError(
                    f"torch {torch.__version__} cannot interleave fewer micro-batches than stages; lower "
                    "microbatch_size, or give a layout without interleave"
                )
            return _Interleaved(scheduled, count, **options)
        return (Schedule1F1B if count >= depth else ScheduleGPipe)(scheduled[0], count, **options)

    def scheduled_forward(self, chunk: int, hidden: torch.Tensor) -> torch.Tensor:
        microbatch = self._take_turn(chunk, backward=False)
        if self._layout.tensor_group and not self._stages[chunk].first:
            self._broadcast_in_stage(hidden.detach())
        output = self._forward(chunk, microbatch, hidden)
        if output.requires_grad:
            output.register_hook(partial(self._before_backward, chunk))
        return output

    def send(self, operations: list[dist.P2POp]) -> list[dist.P2POp]:
        """What is left for the schedule to send. The interleaved one would keep every tensor until the step ends."""
        if len(self._stages) == 1:
            return operations
        for each in operations:
            if len(self._sends) == SENDS_IN_FLIGHT:
                self._sends.popleft().wait()
            self._sends.append(dist.isend(each.tensor, each.peer, each.group, each.tag))
        return []

    def _before_backward(self, chunk: int, gradient: torch.Tensor) -> None:
        self._take_turn(chunk, backward=True)
        if self._layout.tensor_group:
            self._broadcast_in_stage(gradient.contiguous())

    def _take_turn(self, chunk: int, *, backward: bool) -> int:
        """The pass's micro-batch. In another order than theirs, the other tensor ranks would compute nonsense."""
        due = next(each for each in self._passes if (each.backward, each.chunk) == (backward, chunk))
        if self._layout.tensor_group and due != self._passes[0]:
            raise UniOrchError(
                f"torch {torch.__version__} runs a pipeline in an order that UniOrch does not know; upgrade UniOrch, "
                "or use one device for each stage"
            )
        self._passes.remove(due)
        return due.microbatch

    def _follow(self, training: bool) -> None:
        outputs: dict[tuple[int, int], torch.Tensor] = {}
        for backward, chunk, microbatch in self._passes:
            if backward:
                output = outputs.pop((chunk, microbatch))
                gradient = self._broadcast_in_stage(torch.empty(output.shape, dtype=output.dtype, device=output.device))
                with self.busy.running():
                    output.backward(gradient)
                continue
            hidden = self.empty_message(chunk, microbatch)
            if not self._stages[chunk].first:
                self._broadcast_in_stage(hidden).requires_grad_(training)
            with self.busy.running():
                output = self._forward(chunk, microbatch, hidden)
            if training:
                outputs[chunk, microbatch] = output

    def _forward(self, chunk: int, microbatch: int, hidden: torch.Tensor) -> torch.Tensor:
        advance()
        stage = self._stages[chunk]
        output = stage(self._batches[microbatch], None if stage.first else hidden.to(self._layout.dtype), self._scale)
        if not stage.last:
            if torch.is_grad_enabled() and not output.requires_grad:  # It has no adapter, but takes its turns.
                output = output.detach().requires_grad_()
            return output.to(self._wire_dtype).contiguous()
        self._loss += output.detach()
        return output.reshape(1) * self._scale

    def _broadcast_in_stage(self, values: torch.Tensor) -> torch.Tensor:
        dist.broadcast(values, self._layout.tensor_source_rank, self._layout.tensor_group)
        return values


class _Chunk(nn.Module):
    def __init__(self, pipeline: Pipeline, chunk: int) -> None:
        super().__init__()
        self._pipeline, self._chunk = pipeline, chunk

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._pipeline.scheduled_forward(self._chunk, hidden)


class _Stage(PipelineStage):
    """Torch would keep a receive buffer of one fixed shape for every micro-batch of the step, which for a large model
    is more than a device has. This stage declares a single element, and makes each buffer only while it is needed."""

    def __init__(self, pipeline: Pipeline, chunk: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._pipeline, self._chunk = pipeline, chunk
        self._inputs: dict[int, torch.Tensor] = {}
        allow_any_shape(self)
        skip_handshakes(self)

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> Any:
        if not self.is_first:
            buffer = self._pipeline.empty_message(self._chunk, fwd_chunk_id).requires_grad_(self.has_backward)
            set_receive_buffer(self, fwd_chunk_id, buffer, gradient=False)
            if self.is_last:
                self._inputs[fwd_chunk_id] = buffer
        return super().get_fwd_recv_ops(fwd_chunk_id)

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> Any:
        if self.has_backward and not self.is_last:
            buffer = self._pipeline.empty_message(self._chunk, bwd_chunk_id, outgoing=True)
            set_receive_buffer(self, bwd_chunk_id, buffer, gradient=True)
        return super().get_bwd_recv_ops(bwd_chunk_id)

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> Any:
        operations = self._pipeline.send(super().get_fwd_send_ops(fwd_chunk_id))
        if not self.has_backward:
            forget_forward(self, fwd_chunk_id)
        return operations

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> Any:
        return self._pipeline.send(super().get_bwd_send_ops(bwd_chunk_id))

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        with self._pipeline.busy.running():
            output = super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)
        if not self.is_first:
            set_receive_buffer(self, fwd_chunk_id, torch.empty(0), gradient=False)
        if not self.has_backward:
            self._free_input(fwd_chunk_id)
        return output

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> None:
        with self._pipeline.busy.running():
            super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)
        if self.has_backward and not self.is_last:
            set_receive_buffer(self, bwd_chunk_id, torch.empty(0), gradient=True)
        self._free_input(bwd_chunk_id)

    def _free_input(self, microbatch: int) -> None:
        """On the last stage the schedule keeps each loss until the step ends, and with it the input."""
        if (hidden := self._inputs.pop(microbatch, None)) is not None:
            hidden.grad = None
            hidden.data = hidden.new_empty(0)
