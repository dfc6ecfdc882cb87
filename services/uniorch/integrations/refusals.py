"""The trainers and settings with which moving rows between ranks would change the result."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from uniorch.core.errors import InputError

_KNOWN = {("transformers", "Trainer"), ("transformers", "Seq2SeqTrainer"), ("trl", "SFTTrainer"), ("trl", "DPOTrainer")}
# With another one of these, nothing says how the loss of a batch follows from that of its rows.
_METHODS = ("compute_loss", "_compute_loss", "training_step", "get_batch_samples", "get_train_dataloader")
# These sort a batch's rows, or average over its tokens beside a mean over its rows.
_DPO_LOSSES_OF_A_BATCH = {"aot", "aot_pair", "aot_unpaired", "sft"}


def refusal(problem: str) -> InputError:
    return InputError(f"balance_trainer: {problem}, or leave the line out")


def check(trainer: Any) -> None:
    if problem := next(_problems(trainer), None):
        raise refusal(problem)


def is_dpo(trainer: Any) -> bool:
    return ("trl", "DPOTrainer") in map(_name_of, type(trainer).__mro__)


def _problems(trainer: Any) -> Iterator[str]:
    kind = type(trainer)
    if _KNOWN.isdisjoint(map(_name_of, kind.__mro__)):
        yield f"{kind.__name__} is no Trainer of transformers; pass a Trainer, an SFTTrainer or a DPOTrainer"
    for name in _METHODS:
        owner = next((each for each in kind.__mro__ if name in vars(each)), None)
        if name in vars(trainer) or (owner and _name_of(owner) not in _KNOWN):
            yield (
                f"{(owner or kind).__name__} has its own {name}, so how its rows count is not known; use a Trainer, an "
                "SFTTrainer or a DPOTrainer, with compute_loss_func for a loss of your own"
            )
    yield from _settings(trainer, trainer.args)
    yield from _model(trainer, trainer.model)


def _settings(trainer: Any, args: Any) -> Iterator[str]:
    accelerator = trainer.accelerator
    parallelism = getattr(accelerator, "parallelism_config", None)
    sharded = {
        "deepspeed": trainer.is_deepspeed_enabled,
        "fsdp": trainer.is_fsdp_enabled,
        "parallelism_config": parallelism and parallelism.total_size != parallelism.dp_replicate_size,
        "tp_plan": (getattr(trainer.model, "tp_size", None) or 1) > 1,
    }
    for name in (name for name, is_on in sharded.items() if is_on):
        yield f"with {name} the ranks meet in every pass, so none can take more of them; use plain data parallelism"
    if args.n_gpu > 1:
        yield "this process has several GPUs under DataParallel; start one for each with torchrun"
    settings = {
        "auto_find_batch_size": args.auto_find_batch_size,
        "split_batches": accelerator.split_batches,
        "use_stateful_dataloader": accelerator.use_stateful_dataloader,
        "ddp_static_graph": getattr(args, "ddp_static_graph", None),
        "train_sampling_strategy='batch_rebalance'": getattr(args, "train_sampling_strategy", "") == "batch_rebalance",
        "dataloader_in_order=False": not getattr(args, "dataloader_in_order", True),
    }
    for name in (name for name, is_on in settings.items() if is_on):
        yield f"{name} does not go with shares that change from step to step; turn it off"
    if "lomo" in (optimizer := str(getattr(args.optim, "value", args.optim))) or "layerwise" in optimizer:
        yield f"optim={optimizer!r} updates the weights within each backward pass; use another optimizer"
    if (
        not hasattr(trainer.train_dataset, "__len__")
        or not hasattr(trainer.train_dataset, "__getitem__")
        or _streams(trainer)
    ):
        yield "train_dataset is missing or an IterableDataset, whose rows the ranks may not agree on; index it"
    for name in _DPO_LOSSES_OF_A_BATCH & set(_listed(getattr(args, "loss_type", ())) if is_dpo(trainer) else ()):
        yield f"loss_type={name!r} depends on which rows share a batch; use another"


def _model(trainer: Any, model: nn.Module) -> Iterator[str]:
    config = getattr(model, "config", None)
    text = config.get_text_config() if hasattr(config, "get_text_config") else config  # type: ignore[union-attr]
    if getattr(trainer, "aux_loss_enabled", False) or getattr(text, "output_router_logits", False):
        yield (
            "the experts' balancing loss depends on which rows share a batch; turn output_router_logits off, and in "
            "TRL set router_aux_loss_coef=0"
        )
    for name, module in model.named_modules():
        if "BatchNorm" in type(module).__name__ and hasattr(module, "track_running_stats"):
            yield f"{name} is a batch norm, whose result depends on which rows share a batch; use another norm"


def _streams(trainer: Any) -> bool:
    return any(each.__name__ == "IterableDataset" for each in type(trainer.train_dataset).__mro__)


def _listed(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())


def _name_of(kind: type) -> tuple[str, str]:
    return kind.__module__.partition(".")[0], kind.__name__
