"""The weights of a language model's export: trained, merged with adapters, or passed through from the base."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch

from uniorch.core.errors import InputError
from uniorch.train.checkpoint.pretrained.parts import Part, Tensors, Trained
from uniorch.train.model.lora import ADAPTER, base_name, is_adapter, merged_weights
from uniorch.train.model.pretrained.private_api import match_keys
from uniorch.train.model.source import ModelSource

Read = Callable[[str], torch.Tensor]


def adapter_parts(trained: Trained, dtype: torch.dtype) -> list[Part]:
    """Under the names that PEFT's save_pretrained gives them."""
    adapters = filter(is_adapter, trained.names)
    return [trained.part(name, f"base_model.model.{name.replace(f'.{ADAPTER}.', '.')}", dtype) for name in adapters]


def language_model_parts(source: ModelSource, trained: Trained, dtype: torch.dtype) -> list[Part]:
    """Named and cut as the source stores them."""
    read = _Merged(source, trained).read if source.job.lora else _fully_trained(source, trained)
    return [_stored_part(source, names, read, dtype) for names in source.weight_map.groups()]


def other_parts(source: ModelSource, trained: Trained, dtype: torch.dtype) -> list[Part]:
    """The base's weights beside the language model, such as a vision tower's."""
    # Release 0.1.0 saved the towers too, and so needs no base for them.
    by_route = defaultdict(list)
    for name in filter(source.is_other_modality, trained.names):
        if name in source.weight_map.routes:
            by_route[source.weight_map.routes[name]].append(name)
    saved = [_stored_part(source, names, trained.read, dtype) for names in by_route.values()]
    if set(source.weights.leftovers.passed_on) <= {name for part in saved for name in part.outline}:
        return saved
    others = source.other_weights().items()
    return [Part.single(name, meta, read, source.dtype_of(name, dtype)) for name, (meta, read) in others]


def _stored_part(source: ModelSource, names: Sequence[str], read: Read, dtype: torch.dtype) -> Part:
    weight_map = source.weight_map
    outline = weight_map.to_stored({name: weight_map.state[name].detach().to("meta") for name in names})
    return Part.of(
        outline, lambda: weight_map.to_stored({name: read(name) for name in names}), source.dtype_of(names[0], dtype)
    )


def _fully_trained(source: ModelSource, trained: Trained) -> Read:
    """What the run did not change may be missing from the checkpoint, and then comes from the base."""
    saved_as = saved_names(source, trained)
    return lambda name: trained.read(saved_as[name]) if name in saved_as else source.tensor(name)


def saved_names(source: ModelSource, trained: Trained) -> dict[str, str]:
    """The checkpoint's name for each of the model's weights and buffers that it holds."""
    weight_map = source.weight_map
    if source.job.lora:
        return {name: name for name in trained.names} | {
            base_name(name): name for name in trained.names - trained.weight_names
        }
    # A weight may have been saved under its stored name by an older transformers, as GPT-NeoX's head was.
    renamed = {match.name: match.key for match in match_keys(weight_map.model, trained.names) if not match.converter}
    found = renamed | {name: name for name in trained.names & weight_map.state.keys()}
    saved_as = {twin: key for name, key in found.items() for twin in weight_map.twins(name)} | found
    if strangers := trained.weight_names - set(saved_as.values()):
        raise InputError(
            f"the checkpoint holds {min(strangers)}, which the model lacks in the installed transformers; "
            "use the release of transformers that trained it"
        )
    return saved_as


class _Merged:
    """A LoRA checkpoint holds only the adapters. One unit of the base at a time is read, and merged with its own."""

    def __init__(self, source: ModelSource, trained: Trained) -> None:
        self._source, self._trained = source, trained
        self._model = model = source.meta_model()
        # Release 0.1.0 also put adapters on towers, where text never changed them.
        saved = {name for name in trained.names if is_adapter(name) and not source.is_other_modality(name)}
        if differing := saved ^ set(filter(is_adapter, model.state_dict())):
            raise InputError(
                f"only the checkpoint or only the model has {min(differing)}; "
                "export with the releases of transformers and peft that trained it"
            )
        held = set(source.weight_map.names)
        self._unit_of = {
            base_name(name): path
            for path in source.units(model)
            for name, _ in model.get_submodule(path).named_parameters(path)
            if base_name(name) in held
        }
        self._buffers = {base_name(name): name for name in trained.names - trained.weight_names}
        self._waiting: Tensors = {}

    def read(self, name: str) -> torch.Tensor:
        if name in self._buffers:
            return self._trained.read(self._buffers[name])
        if name not in self._unit_of:
            return self._source.tensor(name)
        if name not in self._waiting:
            self._waiting |= self._merge(self._unit_of[name])
        return self._waiting.pop(name)

    @torch.no_grad()
    def _merge(self, path: str) -> Tensors:
        unit = self._model.get_submodule(path)
        self._source.fill(self._model, path)
        for name, parameter in unit.named_parameters(path):
            if is_adapter(name):
                parameter.copy_(self._trained.read(name))
        merged = {name: each for name, each in merged_weights(self._source, self._model, path) if name in self._unit_of}
        unit.to_empty(device="meta")
        return merged
