"""Finds the job's tokenizer, and puts a copy beside the checkpoints."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from uniorch.core.data.recipe import Recipe
from uniorch.core.data.tokenizer_files import (
    TEMPLATE_FILE,
    TOKENIZER_CONFIG,
    VOCABULARIES,
    stop_token_ids,
    tokenizer_paths,
)
from uniorch.core.formats.files import read_json, write_json, write_text
from uniorch.core.formats.model_folder import EXPORT_RECORD
from uniorch.core.job import BYTE_TOKENIZER

_END = "<|end|>"
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] }}:\n{{ message['content'] }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def copy_tokenizer(recipe: Recipe, target: Path) -> None:
    """With the job's own chat template in place of the tokenizer's, if it has one."""
    if recipe.tokenizer is None:
        byte_tokenizer().save_pretrained(target)
    else:
        for path in tokenizer_paths(Path(recipe.tokenizer), with_templates=recipe.template is None):
            (copy := target / path.relative_to(recipe.tokenizer)).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
    if recipe.template is None:
        return
    write_text(target / TEMPLATE_FILE, recipe.template)
    # transformers prefers the file, but other readers prefer the config's entry.
    if (config := target / TOKENIZER_CONFIG).exists() and "chat_template" in read_json(config):
        write_json(config, {**read_json(config), "chat_template": recipe.template})
    if recipe.template_stops and (stops := template_stop_ids(recipe, load_tokenizer(recipe))):
        generation = target / "generation_config.json"
        settings = read_json(generation) if generation.exists() else {}
        write_json(generation, {**settings, "eos_token_id": sorted({*stop_token_ids(target), *stops})})


def has_tokenizer(recipe: Recipe) -> bool:
    return recipe.tokenizer is None or any(any(Path(recipe.tokenizer).glob(pattern)) for pattern in VOCABULARIES)


def load_tokenizer(recipe: Recipe) -> Any:
    job = recipe.job
    if not has_tokenizer(recipe):
        raise job.error(
            "tokenizer",
            f"the data holds text, but {job.tokenizer or job.model} has no tokenizer; set tokenizer to a hub id, "
            f"a folder or '{BYTE_TOKENIZER}', or give rows with input_ids",
        )
    if recipe.tokenizer is None:
        tokenizer = byte_tokenizer()
    else:
        import transformers

        kind = getattr(transformers, _run_record(recipe).get("tokenizer_class") or "", transformers.AutoTokenizer)
        try:
            tokenizer = kind.from_pretrained(recipe.tokenizer, trust_remote_code=False)
        except Exception as error:  # The tokenizers library raises the bare class.
            reason = " ".join(str(error).split())
            raise job.error("tokenizer", f"{job.tokenizer or job.model} cannot be loaded ({reason:.300})") from None
    if recipe.template is not None:
        tokenizer.chat_template = recipe.template
    return tokenizer


def takes_chats(recipe: Recipe, tokenizer: Any) -> bool:
    """Whether it has a template, unless it is that of a run which was trained on other rows."""
    return bool(tokenizer.chat_template) and _run_record(recipe).get("has_chats") is not False


def _run_record(recipe: Recipe) -> dict[str, Any]:
    """Empty unless the tokenizer is the copy in a run."""
    path = Path(recipe.tokenizer, EXPORT_RECORD) if recipe.tokenizer and recipe.job.source_run else None
    return read_json(path) if path and path.is_file() else {}


def template_stop_ids(recipe: Recipe, tokenizer: Any) -> list[int]:
    """The stop tokens of the model that the template is taken from, as far as this tokenizer has them."""
    added = tokenizer.get_added_vocab()
    return [added[text] for text in recipe.template_stops if text in added]


def byte_tokenizer() -> Any:
    """One token for each byte, and one to end a text: 257 in all."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=_END, pad_token=_END, chat_template=_CHAT_TEMPLATE)
