"""The stage module: what one rank runs of a causal language model, and how it takes a micro-batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from uniorch.core.plan import loss_chunk_tokens
from uniorch.tccl.errors import TcclError
from uniorch.train.data.batch import Batching, Microbatch, collate
from uniorch.train.data.store import Sample
from uniorch.train.model.anatomy import Anatomy
from uniorch.train.model.attention_probe import DeviceAttention
from uniorch.train.model.loss import PROBE_LOGITS, LogitTransform, VocabularyShard, cross_entropy, linear_cross_entropy
from uniorch.train.model.packing import is_packing, may_pack, packed_as, set_packing
from uniorch.train.model.rotary import scale_rotary_by_sample
from uniorch.train.model.stages.cut import StageCut, forward_text
from uniorch.train.parallel.data_parallel import Shard
from uniorch.train.parallel.tensor.operators import enter_stage, leave_stage
from uniorch.train.parallel.tensor.sharder import TensorParallel
from uniorch.train.parallel.weight_users import call_before

_TRIAL_LENGTHS = (5, 7)
_STAND_IN_WEIGHT = 0.01
# How far a batch's outputs may be from those of its samples alone, by a number's bytes. A leak is far more.
_TRIAL_TOLERANCE = {4: 1e-4, 2: 5e-2}


class Findings(NamedTuple):
    """What a stage's trials have shown: the ``ways`` to batch in which a sample's result is its own, best first."""

    ways: list[Batching]
    packing: bool
    transform: LogitTransform | None


@dataclass
class StageModule:
    """Hugging Face's own model, whole or as the ``cut`` leaves it.

    Every forward pass goes through ``run_pass`` once, and uses the weights only there. ``weight_users`` are as a
    workload's, and ``buffer_names`` are the persistent buffers of the whole model.
    """

    model: Any
    shards: list[Shard]
    cut: StageCut | None = None
    sharder: TensorParallel | None = None
    anatomy: Anatomy | None = None
    # The known families are strictly causal. Without a mask their attention takes the fastest kernel.
    needs_padding_mask: bool = False
    attention: DeviceAttention | None = None
    weight_users: dict[nn.Module, list[nn.Parameter]] = field(default_factory=dict)
    buffer_names: Sequence[str] = ()
    run_pass: Callable[[Callable[[], Any]], Any] = field(default=lambda forward: forward())
    _transform: LogitTransform | None = None

    @property
    def first(self) -> bool:
        return self.cut is None or self.cut.first

    @property
    def last(self) -> bool:
        return self.cut is None or self.cut.last

    @property
    def tensor_group(self) -> Any:
        return self.sharder.group if self.sharder else None

    @property
    def vocabulary(self) -> VocabularyShard:
        return self.sharder.vocabulary if self.sharder else VocabularyShard()

    def detach(self) -> None:
        """Lets go of all that belongs to one attempt: its group, its buckets and its gradients."""
        if self.sharder:
            self.sharder.regroup(None)
        for module in self.weight_users:
            call_before(module, _nothing)
        self.model.zero_grad()

    def __call__(self, batch: Microbatch, message: torch.Tensor | None = None, loss_scale: float = 1.0) -> torch.Tensor:
        """The last stage returns the summed loss of the batch's targets, and any other its message to the next.

        ``loss_scale`` is what the caller will multiply that loss by.
        """
        forward = partial(self._loss, loss_scale=loss_scale) if self.last else self._forward
        result = self.run_pass(partial(forward, batch, enter_stage(message, self.tensor_group)))
        return leave_stage(result, self.tensor_group)

    def _loss(self, batch: Microbatch, message: torch.Tensor | None, loss_scale: float) -> torch.Tensor:
        if self._transform is None:
            output = self._forward(batch, message)
            logits = output.logits.flatten(0, 1).index_select(0, batch.target_positions)
            loss = cross_entropy(logits, batch.targets, self.vocabulary)
        else:
            output, states = self._forward_to_head(batch, message)
            states = states.flatten(0, 1).index_select(0, batch.target_positions)
            head = self.model.get_output_embeddings()
            loss = linear_cross_entropy(states, head, batch.targets, self._transform, self.vocabulary, loss_scale)
        if torch.is_tensor(balancing := getattr(output, "aux_loss", None)):  # Of a mixture of experts, if it asks.
            loss = loss + _balancing_weight(self.model) * balancing * len(batch.targets)
        return loss

    def logits(self, batch: Microbatch, message: torch.Tensor | None) -> Iterator[torch.Tensor]:
        """On the last stage: this rank's columns of those at the batch's target positions, some rows at a time."""
        size = loss_chunk_tokens(on_cpu=batch.input_ids.is_cpu)
        if self._transform is None:
            whole = self._forward(batch, message).logits.flatten(0, 1)
            yield from (whole.index_select(0, rows).float() for rows in batch.target_positions.split(size))
            return
        states, head = self._forward_to_head(batch, message)[1].flatten(0, 1), self.model.get_output_embeddings()
        for rows in batch.target_positions.split(size):
            logits = nn.functional.linear(states.index_select(0, rows), head.weight, head.bias)
            yield self._transform.apply_(logits.float())

    @property
    def chunks_logits(self) -> bool:
        return self._transform is not None

    @torch.no_grad()
    def inspect(self, device: torch.device, dtype: torch.dtype) -> list[Batching]:
        """Tries the model on a few tokens. Returns the ways to batch in which a sample's result is its own, best first.

        It is collective among the stage's devices, and needs the real weights. Afterwards the model attends by the
        device's kernels, if that changes nothing.
        """
        set_stance = getattr(torch.compiler, "set_stance", nullcontext)  # torch 2.5 lacks it.
        with set_stance("force_eager"):  # Each trial would be compiled anew.
            return self._inspect(device, dtype)

    def findings(self, device: torch.device, dtype: torch.dtype) -> Findings:
        """Inspects the model."""
        return Findings(self.inspect(device, dtype), is_packing(self.model), self._transform)

    def adopt(self, findings: Findings) -> None:
        """Leaves the model as the inspection did that found them."""
        scale_rotary_by_sample(self.model)
        set_packing(self.model, enabled=findings.packing)
        self._transform = findings.transform

    def rehearse(self, tokens: int, device: torch.device, dtype: torch.dtype) -> None:
        """Of a whole model whose trained weights are still to come: pays for what a first step compiles and sets up."""
        for shard in self.shards:
            shard.parameter.data = shard.parameter.data.to(dtype).fill_(_STAND_IN_WEIGHT)
        self.detach()
        batching = self.inspect(device, dtype)[0]
        lengths = [tokens] if batching == "single" else [tokens, max(2, tokens // 2)]
        self.model.train()
        self(*self._trial(lengths, device, dtype, packed=batching == "packed")).backward()
        self.model.zero_grad()

    def _inspect(self, device: torch.device, dtype: torch.dtype) -> list[Batching]:
        self.model.eval()
        set_packing(self.model, enabled=False)  # Models may share their config.
        rotary_follows_length = scale_rotary_by_sample(self.model)
        self._transform = self._logit_transform(device, dtype) if self.last else None
        alone = self._one_at_a_time(device, dtype)
        set_packing(self.model, enabled=True)
        if not agrees(lambda: self._one_at_a_time(device, dtype), alone, dtype):
            set_packing(self.model, enabled=False)  # Its attention is not built on transformers' interface.
        if getattr(self.model.config.get_text_config(), "output_router_logits", False):
            return ["single"]  # The experts' balancing loss is not a sum over samples.
        ways: list[Batching] = []
        together = partial(self._trial_output, _TRIAL_LENGTHS, device, dtype)
        if is_packing(self.model) and may_pack(self.model) and agrees(partial(together, packed=True), alone, dtype):
            ways.append("packed")
        if not rotary_follows_length and agrees(together, alone, dtype):
            ways.append("padded")
        return [*ways, "single"]

    def _forward(self, batch: Microbatch, message: torch.Tensor | None) -> Any:
        """The model's output on the last stage, and on any other the message to the next."""
        mask = batch.padding_mask if self.needs_padding_mask else None
        positions = {} if batch.position_ids is None else {"position_ids": batch.position_ids}
        if mask is None and is_packing(self.model):
            # Given no mask, transformers would read the positions from the device, to look for the samples' ends.
            mask = torch.ones_like(batch.input_ids)
        forward = partial(forward_text, self.model, batch.input_ids, attention_mask=mask, **positions)
        with packed_as(batch.lengths, self.attention):
            return self.cut.run(forward, message, *batch.input_ids.shape) if self.cut else forward()

    def _forward_to_head(self, batch: Microbatch, message: torch.Tensor | None) -> tuple[Any, torch.Tensor]:
        """The model's output, for which its head gets no token, and the hidden states that the head was to get."""
        taken: list[torch.Tensor] = []

        def take(_head: nn.Module, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
            taken.append(inputs[0])
            return inputs[0][:, :0].detach()

        with self.model.get_output_embeddings().register_forward_pre_hook(take):
            return self._forward(batch, message), taken[0]

    def _logit_transform(self, device: torch.device, dtype: torch.dtype) -> LogitTransform | None:
        """None unless the model's logits are those of one linear head, at most scaled and capped."""
        head = self.model.get_output_embeddings()
        if type(head) is not nn.Linear:
            return None
        probes = torch.tensor(PROBE_LOGITS, device=device)[None, :, None]
        with head.register_forward_hook(lambda _head, _inputs, output: probes.repeat(1, 1, output.shape[-1])):
            logits = self.run_pass(partial(self._forward, *self._trial([len(PROBE_LOGITS)], device, dtype))).logits
        return LogitTransform.fitted(logits[0]) if logits.shape[-1] == len(head.weight) else None

    def _one_at_a_time(self, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        return torch.cat([self._trial_output([length], device, dtype) for length in _TRIAL_LENGTHS])

    def _trial_output(
        self, lengths: Sequence[int], device: torch.device, dtype: torch.dtype, *, packed: bool = False
    ) -> torch.Tensor:
        """One row for each token of the samples."""
        batch, message = self._trial(lengths, device, dtype, packed=packed)
        output = self.output_by_token(batch, message)
        if batch.padding_mask is None:
            return output[0].float()
        return torch.cat([row[:length] for row, length in zip(output, lengths, strict=True)]).float()

    def output_by_token(self, batch: Microbatch, message: torch.Tensor | None) -> torch.Tensor:
        """For trials: the last hidden states or logits that this stage has, by row and token."""
        if self.chunks_logits:
            output = self.run_pass(partial(self._forward_to_head, batch, message))[1]
        else:
            output = self.run_pass(partial(self._forward, batch, message))
            if self.cut and not self.last:
                output = self.cut.hidden_in(output, *batch.input_ids.shape).movedim(self.cut.hidden.axes, (0, 1))
            else:
                output = output.logits
        return output

    def _trial(
        self, lengths: Sequence[int], device: torch.device, dtype: torch.dtype, *, packed: bool = False
    ) -> tuple[Microbatch, torch.Tensor | None]:
        """A micro-batch, and its input on a later stage. A sample's values depend only on its length."""
        config = self.model.config.get_text_config()
        ids = [np.random.RandomState(length).randint(1, config.vocab_size, length) for length in lengths]
        batch = collate([Sample(each, each) for each in ids], device, packed=packed)
        return batch, self.trial_message(batch, dtype)

    def trial_message(self, batch: Microbatch, dtype: torch.dtype) -> torch.Tensor | None:
        """Stands in for what the stage before would send. Its values depend only on each token."""
        if self.cut is None or self.first:
            return None
        rows, tokens = batch.input_ids.shape
        message = torch.zeros(self.cut.message_elements(rows, tokens, outgoing=False))
        by_token = self.cut.hidden_in(message, rows, tokens).movedim(self.cut.hidden.axes, (0, 1))
        states = [np.random.RandomState(each).randn(*by_token.shape[2:]) for each in batch.input_ids.flatten().tolist()]
        by_token.copy_(torch.from_numpy(np.stack(states)).view(by_token.shape))
        return message.to(dtype).to(batch.input_ids.device)


def _nothing() -> None:
    pass


def _balancing_weight(model: Any) -> float:
    owners = model, model.config.get_text_config()
    names = "router_aux_loss_coef", "aux_loss_coef"
    return next(getattr(owner, name) for owner in owners for name in names if hasattr(owner, name))


def agrees(trial: Callable[[], torch.Tensor], alone: torch.Tensor, dtype: torch.dtype) -> bool:
    try:
        output = trial()
    except TcclError:
        raise
    except (AttributeError, TypeError, ValueError, LookupError, RuntimeError):  # The model reads its mask itself.
        return False
    return bool((output - alone).norm() <= _TRIAL_TOLERANCE[dtype.itemsize] * alone.norm())
