"""Chooses each row's next token from its logits: the best one, or one drawn by the seed, the row and the position."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch import nn

from uniorch.core.errors import UniOrchError
from uniorch.core.job import Job
from uniorch.train.data.batch import upload
from uniorch.train.model.loss import VocabularyShard, most_likely

_BLOCK_TOKENS = 256
# Keys of a generation config that change transformers' answers, and not ours. Each has the value that changes nothing.
_NOT_FOLLOWED = {
    **dict.fromkeys(("num_beams", "typical_p", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "penalty_alpha", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id", "sequence_bias")),
    **dict.fromkeys(("stop_strings", "exponential_decay_length_penalty", "watermarking_config")),
}


def unfollowed_keys(settings: Mapping[str, Any]) -> list[str]:
    return [key for key, neutral in _NOT_FOLLOWED.items() if settings.get(key) not in (None, neutral, [])]


class Sampler:
    """``settings`` are the model's generation config, whose penalties count as they do in transformers.

    Its choice is collective among the stage's devices, each of which has a ``shard`` of the ``vocabulary``.
    """

    def __init__(self, job: Job, settings: Mapping[str, Any], shard: VocabularyShard, vocabulary: int) -> None:
        asked = job.inference
        assert asked is not None
        self._seed, self._temperature, self._shard, self._vocabulary = job.seed, asked.temperature, shard, vocabulary
        settings = {**settings, **asked.model_dump(include={"top_k", "top_p"}, exclude_none=True)}
        self._penalties = _processors(
            settings,
            repetition_penalty=(1, lambda value: transformers.RepetitionPenaltyLogitsProcessor(float(value))),
            no_repeat_ngram_size=(0, transformers.NoRepeatNGramLogitsProcessor),
            bad_words_ids=([], transformers.NoBadWordsLogitsProcessor),
            suppress_tokens=([], lambda tokens: transformers.NoBadWordsLogitsProcessor([[each] for each in tokens])),
        )
        self._filters = _processors(
            settings if asked.temperature else {},
            top_k=(0, transformers.TopKLogitsWarper),
            top_p=(1, transformers.TopPLogitsWarper),
            min_p=(0, transformers.MinPLogitsWarper),
        )

    def choose(self, logits: torch.Tensor, rows: Sequence[int], tokens: Sequence[Sequence[int]]) -> list[int]:
        """``tokens`` are those that each of the ``rows`` has so far."""
        is_broken = logits.sum().isnan()
        if not (self._penalties or self._temperature):
            chosen = most_likely(logits, self._shard)
        else:
            logits = self._gathered(logits)
            for index, own in enumerate(tokens if self._penalties else ()):
                ids = upload(torch.tensor([own]), logits.device)
                logits[index] = self._penalties(ids, logits[index : index + 1])[0]
            chosen = self._drawn(logits, rows, tokens) if self._temperature else logits.argmax(dim=1)
        *result, broken = torch.cat([chosen, is_broken[None]]).tolist()
        if broken:
            raise UniOrchError("the model's logits are not finite; set precision to bf16 or fp32, or check its weights")
        return result

    def _gathered(self, logits: torch.Tensor) -> torch.Tensor:
        if not self._shard.group:
            return logits
        first = self._shard.first_token
        whole = nn.functional.pad(logits, (first, self._vocabulary - first - logits.shape[1]))
        dist.all_reduce(whole, group=self._shard.group)
        return whole

    def _drawn(self, logits: torch.Tensor, rows: Sequence[int], tokens: Sequence[Sequence[int]]) -> torch.Tensor:
        """The Gumbel-max trick, first for a block of tokens and then within it, so that the host draws little noise.

        Rounding changes its choice only in a near tie. A search in the cumulative sum would depend on every logit.
        """
        scaled = (logits - logits.amax(dim=1, keepdim=True)) / self._temperature
        scores = nn.functional.pad(self._filters(None, scaled), (0, -logits.shape[1] % _BLOCK_TOKENS), value=-torch.inf)
        blocks = scores.unflatten(1, (-1, _BLOCK_TOKENS))
        sizes = [blocks.shape[1], _BLOCK_TOKENS]
        # RandomState, unlike Generator, promises the same numbers in every NumPy release.
        draws = [np.random.RandomState([self._seed, row, len(own)]) for row, own in zip(rows, tokens, strict=True)]
        noise = torch.from_numpy(np.stack([draw.gumbel(size=sum(sizes)) for draw in draws]).astype(np.float32))
        among, within = upload(noise, logits.device).split(sizes, dim=1)
        block = (blocks.logsumexp(dim=2) + among).argmax(dim=1)
        own = blocks[torch.arange(len(block), device=block.device), block]
        return block * _BLOCK_TOKENS + (own + within).argmax(dim=1)


def _processors(settings: Mapping[str, Any], **makers: tuple[Any, Any]) -> Any:
    """Each maker comes after the value of its key that changes nothing."""
    wanted = {key: make for key, (neutral, make) in makers.items() if settings.get(key) not in (None, neutral)}
    return transformers.LogitsProcessorList(make(settings[key]) for key, make in wanted.items())
