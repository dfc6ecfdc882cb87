"""A Trainer's data loader that gives every rank the whole batch, as rows that are not collated yet."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from accelerate.data_loader import prepare_data_loader


@dataclass(frozen=True)
class Rows:
    """The batch that one process would take in one pass. The loader neither pins nor moves it."""

    rows: list[Any]


@contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    """Gives an object other attributes or methods for a while."""
    with ExitStack() as undo:
        for name, value in values.items():
            if name in vars(owner):
                undo.callback(setattr, owner, name, getattr(owner, name))
            else:
                undo.callback(delattr, owner, name)
            setattr(owner, name, value)
        yield


def whole_batches(trainer: Any) -> Any:
    """The Trainer's own loader, as it would be in one process whose batch is that of all ranks."""
    accelerator = trainer.accelerator

    def undivided(loader: Any) -> Any:
        loader = prepare_data_loader(
            loader,
            num_processes=1,
            process_index=0,
            use_seedable_sampler=accelerator.use_seedable_sampler,
            data_seed=accelerator.dataloader_config.data_seed,
        )
        loader.batch_sampler.sampler = _FirstRanksOrder(loader.batch_sampler.sampler)
        return loader

    size = trainer._train_batch_size * accelerator.num_processes
    with replaced(trainer, _train_batch_size=size, data_collator=Rows), replaced(accelerator, prepare=undivided):
        return type(trainer).get_train_dataloader(trainer)


class _FirstRanksOrder:
    """A sampler may draw from a generator that the ranks have used unequally."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[int]:
        order = [list(self._sampler)]
        dist.broadcast_object_list(order, 0)
        return iter(order[0])

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(epoch)


def cost_of(row: Any) -> int:
    """Its tokens, or else the characters of its texts, or else 1. A pair's prompt is read with each of its answers."""
    if not isinstance(row, Mapping):
        return 1
    lengths = {
        key: len(value) for key, value in row.items() if isinstance(value, Sized) and getattr(value, "ndim", 1) > 0
    }
    if {"prompt_ids", "chosen_ids", "rejected_ids"} <= lengths.keys():
        return 2 * (lengths["prompt_ids"] + max(lengths["chosen_ids"], lengths["rejected_ids"]))
    tokens = sum(length for key, length in lengths.items() if str(key).endswith("input_ids"))
    return max(1, tokens or sum(len(value) for value in row.values() if isinstance(value, str)))
