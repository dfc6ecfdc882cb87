"""A job's model as it is before training: read from its files, or drawn from the seed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from uniorch.core.errors import InputError
from uniorch.core.family import ModelFamily
from uniorch.core.formats.hub import Commits
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.job import Job
from uniorch.train.model.anatomy import anatomy_of
from uniorch.train.model.files import Cut, copy_cut
from uniorch.train.model.lora import add_adapters, base_name, initialise_adapter, is_adapter
from uniorch.train.model.pretrained.architecture import build_model
from uniorch.train.model.pretrained.base import Base, RecordedBase
from uniorch.train.model.pretrained.private_api import stays_fp32
from uniorch.train.model.pretrained.starting_weights import StartingWeights
from uniorch.train.model.pretrained.weight_map import WeightMap
from uniorch.train.model.stages.cut import CutError
from uniorch.train.model.stages.verdict import NO_ANATOMY, CutTrial
from uniorch.train.private_api import configured_attention

# Release 0.1.0 drew these unit by unit, like every type today, and the others in one go.
_ALWAYS_DRAWN_BY_UNIT = ("llama", "mistral", "qwen2", "qwen3", "glm", "glm4", "gpt2", "bloom")


class ModelSource:
    """Fills a model of any family one unit at a time, with what from_pretrained would give it.

    Set these before the first model is made:

    restored: the weights that a checkpoint is about to replace, which are neither read nor drawn.
    drawn_whole: for a run that release 0.1.0 began from scratch; see ``was_drawn_whole``.
    prefers_eager: for a chip whose backend puts that attention first.
    """

    def __init__(
        self, job: Job, families: Mapping[str, ModelFamily], commits: Commits | None = None, base: Base | None = None
    ) -> None:
        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        self.job, self.base = job, base or Base(job, commits)
        folder = self.base.config_folder
        with self._building():
            self.config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        for level in (self.config, self.config.get_text_config()):
            vars(level).pop("quantization_config", None)
        self.family = families.get(self.config.model_type)
        self.restored: Collection[str] = ()
        self.drawn_whole = False
        self.prefers_eager = False
        self._names_attention = configured_attention(self.config) is not None

    @classmethod
    def of_run(cls, job: Job, families: Mapping[str, ModelFamily], run: OutputFolder) -> ModelSource:
        """The base that the run started from. Its files are checked when they are first needed."""
        source = cls(job, families, base=(base := RecordedBase(job, run)))
        source.drawn_whole = base.record.drawn_whole if base.record else source.was_drawn_whole
        return source

    @property
    def was_drawn_whole(self) -> bool:
        """Whether release 0.1.0 would have drawn this model otherwise than it is drawn today."""
        return not self.pretrained and self.family is None and self.config.model_type not in _ALWAYS_DRAWN_BY_UNIT

    @property
    def folder(self) -> Path:
        return self.base.folder

    @property
    def pretrained(self) -> bool:
        return self.base.has_weights

    @property
    def quantization(self) -> dict[str, Any] | None:
        """config.json's ``quantization_config``, which ``config`` lacks."""
        return self.base.quantization if self.pretrained else None

    @property
    def vocabulary(self) -> int:
        return self.config.get_text_config().vocab_size

    @cached_property
    def weights(self) -> StartingWeights:
        """Raises if the files lack a weight or hold a misshapen one. May untie the ``config``."""
        with self._building():
            return StartingWeights(self.job, self.config, self.base, self.restored, drawn_whole=self.drawn_whole)

    @property
    def weight_map(self) -> WeightMap:
        return self.weights.map

    def meta_model(self) -> Any:
        """The model without memory for its weights, and without the towers of other modalities."""
        eager = self.prefers_eager and not self._names_attention  # A config that names its own attention keeps it.
        options = {"attn_implementation": "eager"} if eager else {}
        config = self.weights.config
        with self._building(), torch.device("meta"):
            return build_model(config, self._choose_trained, **options)

    @cached_property
    def outline(self) -> Any:
        """A meta_model that is only looked at."""
        return self.meta_model()

    @cached_property
    def cut_trial(self) -> CutTrial:
        """Raises CutError for a model that cannot be tried."""
        if (anatomy := anatomy_of(self.outline, self.family)) is None:
            raise CutError(NO_ANATOMY)
        return CutTrial(self.config, self.outline, anatomy, self.family)

    def _choose_trained(self, model: Any) -> None:
        """from_pretrained thaws even the weights that a model's constructor freezes."""
        for parameter in model.parameters() if self.pretrained else ():
            parameter.requires_grad_(parameter.is_floating_point())
        add_adapters(model, self.job, self.restored)

    def units(self, model: Any) -> Iterator[str]:
        """The paths that are filled one by one: each layer, and each module around them, or else the whole model."""
        anatomy = anatomy_of(model, self.family)
        return iter(anatomy.units if anatomy else [""])

    def whole(self) -> Any:
        model = self.meta_model()
        self.fill(model, "")
        return model

    def fill(self, model: Any, path: str, *, recurse: bool = True) -> None:
        """Gives one unit of a meta_model all its values, on the host."""
        self.draw(model, path, recurse=recurse)
        for name, parameter in model.get_submodule(path).named_parameters(path, recurse):
            if parameter.is_meta:
                allocate(parameter, torch.device("cpu"), parameter.dtype)
                self.read(model, name, parameter)

    @torch.no_grad()
    def draw(self, model: Any, path: str, recurse: bool = True, parameters: bool = True) -> None:
        """Gives one unit of a meta_model its buffers, and the weights that neither files nor checkpoint have.

        They are made whole, on the host, and so do not depend on the layout. The other weights stay without memory.
        """
        unit = model.get_submodule(path)
        for name, parameter in unit.named_parameters(path, recurse) if parameters else ():
            if name in self.restored or not parameter.is_meta:
                continue
            if is_adapter(name):
                allocate(parameter, torch.device("cpu"), torch.float32)
                initialise_adapter(name, parameter, self.job.seed)
            elif not self.pretrained:
                torch.utils.swap_tensors(parameter, nn.Parameter(self.tensor(name), parameter.requires_grad))
        for name, buffer in list(unit.named_buffers(path, recurse, remove_duplicate=False)):
            owner, _, key = name.rpartition(".")
            if buffer.is_meta:
                setattr(model.get_submodule(owner), key, self.tensor(name).to(buffer.dtype))

    def read(self, model: Any, name: str, target: torch.Tensor, cut: Cut | None = None) -> None:
        """Reads a weight, or its ``cut``. One that the checkpoint replaces is NaN until then, so that no use hides."""
        if name in self.restored:
            target.detach().fill_(torch.nan if target.is_floating_point() else 0)
        elif (key := self.weights.plain_key(base_name(name))) and self.base.files:
            self.base.files.read_into(target, key, cut)
        else:
            copy_cut(target, self.tensor(name), cut)

    def tensor(self, name: str) -> torch.Tensor:
        """One whole weight or buffer on the host: in the files' own type, dequantized, or drawn."""
        return self.weights.tensor(base_name(name))

    def quantized(self, name: str) -> dict[str, torch.Tensor] | None:
        """The tensors of a weight that bitsandbytes stored, by their suffix. The codes are under ""."""
        return self.weights.packed(base_name(name))

    def dtype_of(self, name: str, dtype: torch.dtype) -> torch.dtype:
        """The type in which from_pretrained holds the weight when it is asked for ``dtype``."""
        return torch.float32 if stays_fp32(self.weight_map.model, base_name(name), dtype) else dtype

    def is_other_modality(self, name: str) -> bool:
        """Whether a weight or an adapter lies in a tower. Release 0.1.0 had those in its checkpoints."""
        module, adapter, _ = base_name(name).partition(".lora_")
        weight, weights = f"{module}.weight" if adapter else module, self.weight_map
        return weight in weights.state and not any(twin in weights.names for twin in weights.twins(weight))

    def other_weights(self) -> dict[str, tuple[torch.Tensor, Callable[[], torch.Tensor]]]:
        """What an export passes through, by stored name: a tensor on the meta device, and a way to its values."""
        keys = self.weights.leftovers.passed_on
        files = self.base.files if keys and self.pretrained else None
        if files is None:
            return {key: (self.weight_map.headers[key], partial(self.weights.drawn_as_stored, key)) for key in keys}
        return {key: (files.headers[key], partial(files.tensor, key)) for key in keys}

    @contextmanager
    def _building(self) -> Iterator[None]:
        try:
            yield
        except (InputError, MemoryError):
            raise
        except Exception as error:  # Each config and model validates in its own way.
            raise self.job.error(
                "model",
                f"transformers {transformers.__version__} cannot build {self.job.model} as a causal language model "
                f"({' '.join(str(error).split()):.300}); correct its config.json, or upgrade transformers",
            ) from None


def allocate(parameter: nn.Parameter, device: torch.device, dtype: torch.dtype) -> None:
    """Gives a meta parameter memory. It stays the same object, so that it stays tied."""
    real = nn.Parameter(torch.empty(parameter.shape, device=device, dtype=dtype), parameter.requires_grad)
    torch.utils.swap_tensors(parameter, real)
