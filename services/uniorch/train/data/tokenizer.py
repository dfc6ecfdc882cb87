"""Finds the job's tokenizer, and puts a copy beside the checkpoints."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from uniorch.core.formats.hub import local_folder
from uniorch.core.job import BYTE_TOKENIZER, Job

_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model", "tokenizer_config.json")
_COMPANIONS = ("merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.*")
_END = "<|end|>"
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] }}:\n{{ message['content'] }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def copy_tokenizer(job: Job, model_folder: Path, target: Path) -> None:
    if job.tokenizer == BYTE_TOKENIZER:
        byte_tokenizer().save_pretrained(target)
        return
    source = local_folder(job, "tokenizer", weights=False) if job.tokenizer else model_folder
    for pattern in _VOCABULARIES + _COMPANIONS:
        for path in source.glob(pattern):
            shutil.copyfile(path, target / path.name)


def load_tokenizer(job: Job, folder: Path) -> Any:
    from transformers import AutoTokenizer

    if not any(any(folder.glob(pattern)) for pattern in _VOCABULARIES):
        raise job.error(
            "tokenizer",
            f"the data holds text, but {job.tokenizer or job.model} has no tokenizer; set tokenizer to a hub id, "
            f"a folder or '{BYTE_TOKENIZER}', or give rows with input_ids",
        )
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises the bare class.
        reason = " ".join(str(error).split())
        raise job.error("tokenizer", f"{job.tokenizer or job.model} cannot be loaded ({reason:.300})") from None


def byte_tokenizer() -> Any:
    """One token for each byte, and one to end a text: 257 in all."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=_END, pad_token=_END, chat_template=_CHAT_TEMPLATE)
