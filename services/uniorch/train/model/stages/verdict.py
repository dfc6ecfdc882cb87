"""Whether a model can be cut into stages, tried on its miniature against the whole model's own code."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from uniorch.core.family import ModelFamily
from uniorch.train.model.anatomy import Anatomy, anatomy_of
from uniorch.train.model.miniature import miniature
from uniorch.train.model.pretrained.architecture import build_model
from uniorch.train.model.stages.cut import CutError, HiddenLayout, StageCut, forward_text
from uniorch.train.model.stages.dataflow import Dataflow, declared_dataflow, traced_dataflow

NO_ANATOMY = "it is not one stack of layers between an embedding and a head"

_ROWS, _TOKENS = 2, 9  # Longer than the miniature's windows.
_TOLERANCE = 1e-4
_SAMPLED_BOUNDARIES = 4


@dataclass(frozen=True)
class CutVerdict:
    """The layers at which a stage may begin, besides the first, and why at no other.

    ``everywhere`` are the modules with weights that stages in the middle hold too. Two chunks of one rank cannot both
    train a weight, so ``interleaves`` is False where they might have to. ``hidden_elements`` pass between stages for
    each token, which is several times the hidden size in some models. Full sharding needs the layers ``in_order``.
    """

    boundaries: tuple[int, ...]
    reason: str = ""
    everywhere: tuple[str, ...] = ()
    interleaves: bool = True
    hidden_elements: int = 0
    in_order: bool = True


class CutTrial:
    """The miniature of a ``config``, with its dataflow. ``model`` is the large one, on the meta device.

    Where there is no miniature, a ``family`` is believed. Without one, that raises CutError.
    """

    def __init__(self, config: Any, model: Any, anatomy: Anatomy, family: ModelFamily | None) -> None:
        self._anatomy, self._family, self._small = anatomy, family, None
        self._passed: set[tuple[int, ...]] = set()
        try:
            with _aside():
                self._small, self.flow = _traced_miniature(config, anatomy)
        except Exception as error:  # The model's code can fail in any way.
            self.flow = declared_dataflow(model, anatomy, self._believed(error))
        settings = model.config.get_text_config().to_dict()
        self._layer_drop = next((key for key in ("layerdrop", "decoder_layerdrop") if settings.get(key)), None)

    @property
    def boundaries(self) -> tuple[int, ...]:
        """The layers at which nothing in the dataflow keeps a stage from beginning."""
        return tuple(index for index in range(1, self._anatomy.layer_count) if not self.obstacle(index))

    def obstacle(self, boundary: int) -> str:
        """Why no stage can begin at that layer, if the dataflow tells."""
        if self._layer_drop:
            return f"it skips layers at random, unless {self._layer_drop} is 0 in its config.json"
        return self.flow.obstacles.get(boundary, "")

    def check(self, boundaries: Sequence[int]) -> None:
        """Raises CutError unless stages that begin at these layers give the whole model's outputs and gradients."""
        if reason := next(filter(None, map(self.obstacle, boundaries)), None):
            raise CutError(reason)
        if self._small is None or tuple(boundaries) in self._passed:
            return
        edges = [0, *boundaries, self._anatomy.layer_count]
        advice = ", which may be mended by output_router_logits: false in its config.json" if self.flow.routers else ""
        # The stages run first, since the whole model's pass may prepare something that theirs cannot.
        staged = self._attempt([range(*each) for each in itertools.pairwise(edges)])
        whole = self._attempt([])
        if isinstance(whole, Exception):
            self._believed(whole)
            return
        if isinstance(staged, CutError):
            raise staged
        if isinstance(staged, Exception):
            raise CutError(f"a small instance of it fails when cut ({_brief(staged)}){advice}") from staged
        floor = 1e-3 * max(float(each.norm()) for name, each in whole.items() if name.startswith("gradient"))
        for name, expected in whole.items():
            if not (staged[name] - expected).norm() <= _TOLERANCE * max(float(expected.norm()), floor):
                raise CutError(f"a small instance of it has another {name} when cut{advice}")
        self._passed.add(tuple(boundaries))

    def _believed(self, error: Exception) -> ModelFamily:
        if self._family is None:
            reason = f"a small instance of it, on which to check the cut, does not run ({_brief(error)})"
            raise CutError(reason) from error
        return self._family

    def _attempt(self, stages: Sequence[range]) -> dict[str, torch.Tensor] | Exception:
        try:
            with _aside(), torch.enable_grad():
                results = self._results(stages)
        except Exception as error:  # The model's code can fail in any way.
            return error
        is_finite = all(each.isfinite().all() for each in results.values())
        return results if is_finite else FloatingPointError("its results are not finite")

    def _results(self, stages: Sequence[range]) -> dict[str, torch.Tensor]:
        """Without ``stages``, of the untouched model."""
        model: Any = self._small
        model.eval().zero_grad()
        output = None if stages else _forward(model)
        links: list[tuple[torch.Tensor, torch.Tensor]] = []
        hidden: Any = HiddenLayout.of(model, self._anatomy) if stages else None
        for layers in stages:
            if output is not None:
                links.append((output, output.detach().requires_grad_()))
            cut = StageCut(model, self._anatomy, self.flow, hidden, layers)
            with cut.apply(torch.device("cpu"), torch.float32):
                output = cut.run(partial(_forward, model), links[-1][1] if links else None, _ROWS, _TOKENS)
        assert output is not None
        results = {"output": output.logits, **({"balancing loss": output.aux_loss} if self.flow.routers else {})}
        sum(each.sin().sum() for each in results.values()).backward()  # type: ignore[union-attr]
        for sent, received in reversed(links):
            sent.backward(received.grad)
        for name, weight in model.named_parameters():
            results[f"gradient of {name}"] = torch.zeros_like(weight) if weight.grad is None else weight.grad
        return {name: each.detach() for name, each in results.items()}


def cut_verdict(config: Any, family: ModelFamily | None = None) -> CutVerdict:
    """For the planner. It tries a few of the boundaries, and a worker later tries the cut that it is given."""
    try:
        with _aside(), torch.device("meta"):
            model = build_model(config)
    except Exception as error:
        return CutVerdict((), f"transformers cannot build it ({_brief(error)})")
    if (anatomy := anatomy_of(model, family)) is None:
        return CutVerdict((), NO_ANATOMY)
    try:
        trial = CutTrial(config, model, anatomy, family)
    except CutError as error:
        return CutVerdict((), str(error))
    in_order = trial.flow.in_order
    try:
        hidden = HiddenLayout.of(model, anatomy)
        if boundaries := trial.boundaries:
            steps = range(_SAMPLED_BOUNDARIES)
            trial.check(sorted({boundaries[(len(boundaries) - 1) * step // steps[-1]] for step in steps}))
    except CutError as error:
        return CutVerdict((), str(error), in_order=in_order)
    obstacles = map(trial.obstacle, range(1, anatomy.layer_count))
    reason = next(filter(None, obstacles), "" if boundaries else "it has only one layer")
    beside = frozenset().union(*trial.flow.beside)
    everywhere = tuple(
        path for path in anatomy.units if path in beside and list(model.get_submodule(path).parameters())
    )
    layers = model.get_submodule(anatomy.layers)
    shares_layers = sum(len(list(each.parameters())) for each in layers) > len(list(layers.parameters()))
    interleaves = not (everywhere or shares_layers)
    return CutVerdict(boundaries, reason, everywhere, interleaves, math.prod(hidden.features), in_order)


def _traced_miniature(config: Any, anatomy: Anatomy) -> tuple[Any, Dataflow]:
    small = build_model(miniature(config))
    if anatomy.layer_count != len(small.get_submodule(anatomy.layers)):
        raise ValueError("it has another number of layers")
    with torch.no_grad():  # Weights of zero or one would hide mistakes.
        for weight in small.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.05)
    return small, traced_dataflow(small, anatomy, partial(_forward, small.train()))


def _forward(model: Any) -> Any:
    tokens = torch.arange(_ROWS * _TOKENS).view(_ROWS, _TOKENS) + 4
    return forward_text(model, tokens % model.config.get_text_config().vocab_size)


@contextmanager
def _aside() -> Iterator[None]:
    """A trial neither takes from the job's random numbers, nor warns of a model that the user does not have."""
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        yield


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
