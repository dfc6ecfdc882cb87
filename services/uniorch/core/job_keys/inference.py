"""What makes a job one of inference, and the size of its key/value cache, on which planner and workers agree."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import ConfigDict, Field, model_validator

from uniorch.core.formats.schema import Real, Settings, Whole

MAX_PROMPT_CHARACTERS = 1 << 19
DEFAULT_NEW_TOKENS = 256
# A cache keeps rows of like length together. Of the slots for them, it leaves at most this share spare.
SPARE_SLOTS = 0.25
# What a token takes of the cache on average, with the unused ends of the slots, and the spare slots.
MEAN_RESERVE = 1.2 * (1 + SPARE_SLOTS)
_SMALLEST_SLOT_TOKENS = 32


class Inference(Settings):
    """A job with this trains nothing. Its ``data`` are the prompts or the rows to score, unless it has a ``prompt``.

    ``run`` is the folder of a run, whose checkpoint of ``step`` has the weights. ``chat`` says whether a prompt that
    is a text is a user's message. Where ``top_k`` and ``top_p`` are None, the model's generation config decides.
    """

    model_config = ConfigDict(str_strip_whitespace=False)

    task: Literal["generate", "eval"]
    run: Annotated[str, Field(max_length=4096, pattern=r"^/[^\x00]*$")] | None = None
    step: Annotated[Whole, Field(ge=1, le=10**9)] | None = None
    prompt: Annotated[str, Field(max_length=MAX_PROMPT_CHARACTERS)] | None = None
    chat: bool | None = None
    max_new_tokens: Annotated[Whole, Field(ge=1, le=1 << 20)] = DEFAULT_NEW_TOKENS
    temperature: Annotated[Real, Field(ge=0, le=1000)] = 0.0
    top_k: Annotated[Whole, Field(ge=0, lt=1 << 31)] | None = None
    top_p: Annotated[Real, Field(gt=0, le=1)] | None = None
    batch_size: Annotated[Whole, Field(ge=1, le=1 << 16)] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Inference:
        if (self.run is None) != (self.step is None):
            raise ValueError("run: goes with a step; give both or neither")
        for key in () if self.temperature else ("top_k", "top_p"):
            if getattr(self, key) is not None:
                raise ValueError(f"{key}: has no effect on greedy answers; also give a temperature")
        return self

    @property
    def generates(self) -> bool:
        return self.task == "generate"

    @property
    def new_tokens(self) -> int:
        """The most that follow a row."""
        return self.max_new_tokens if self.generates else 0


def slot_tokens(tokens: int) -> int:
    """The size of the cache's slot for a row of that length: a power of two, or one and a half times that."""
    power = max(_SMALLEST_SLOT_TOKENS, 1 << max(0, tokens - 1).bit_length())
    smaller = power * 3 // 4
    return smaller if tokens <= smaller and power > _SMALLEST_SLOT_TOKENS else power


def reserved_tokens(tokens: float) -> int:
    """The most that a row which grows to that length takes of the cache."""
    return int(slot_tokens(round(tokens)) * (1 + SPARE_SLOTS))
