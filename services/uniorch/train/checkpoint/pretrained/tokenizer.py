"""An export's tokenizer, which transformers 4 must open too, and the tokens at which the export stops generating."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

import transformers

from uniorch.core.data.tokenizer_files import TOKENIZER_CONFIG, VOCABULARIES, stop_token_ids
from uniorch.core.formats.files import read_json, write_json
from uniorch.train.checkpoint.pretrained.config import Document, parse
from uniorch.train.model.side_files import ExportRecord

GENERATION_CONFIG = "generation_config.json"

_EOS = "eos_token_id"
_PROBE = "It's 2,048 tokens:\n\n  naïve  text."

log = logging.getLogger(__name__)


def finish_tokenizer(folder: Path, config: Document, record: ExportRecord, *, is_own: bool) -> None:
    """Writes ``config`` beside the copied tokenizer, and makes both agree. ``is_own`` says that it is the base's."""
    _spell_for_transformers_4(folder, record.tokenizer_class)
    # The config takes part in choosing a tokenizer's class, so another model's is opened before that is there.
    tokenizer = None if is_own else _open_tokenizer(folder)
    write_json(folder / "config.json", config)
    if is_own:
        tokenizer = _open_tokenizer(folder)
    elif tokenizer is not None:
        _warn_if_replaced(tokenizer, folder)
    _write_stop_tokens(folder, tokenizer, record, is_own=is_own)


def _spell_for_transformers_4(folder: Path, tokenizer_class: str | None) -> None:
    """Rewrites the entries of tokenizer_config.json that only transformers 5 knows into those that both read."""
    path = folder / TOKENIZER_CONFIG
    before = read_json(path) if path.exists() else {}
    settings = before | ({"tokenizer_class": tokenizer_class} if tokenizer_class else {})
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        # That class would add token_type_ids, which generate refuses.
        settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if (named := settings.get("model_specific_special_tokens")) and not settings.get("extra_special_tokens"):
        settings["extra_special_tokens"] = named
    if settings != before:
        write_json(path, settings)


def _open_tokenizer(folder: Path) -> Any:
    """None if there is none, or none that opens: a run on rows of tokens needed none."""
    if not any(any(folder.glob(pattern)) for pattern in VOCABULARIES):
        return None
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises the bare class.
        log.warning("the tokenizer is copied, but does not open (%.200s)", " ".join(str(error).split()))
        return None


def _warn_if_replaced(trained: Any, folder: Path) -> None:
    """For some model types, AutoTokenizer takes the family's class whatever the tokenizer's files say."""
    opened = _open_tokenizer(folder)
    if opened is not None and opened.encode(_PROBE) != trained.encode(_PROBE):
        log.warning(
            "beside this model's config, AutoTokenizer opens the tokenizer as %s, which gives other tokens; "
            "open it with %s.from_pretrained",
            type(opened).__name__,
            type(trained).__name__,
        )


def stops_after_training(
    stops: list[int], known: list[int], tokenizer: Any, record: ExportRecord, *, is_own: bool
) -> list[int]:
    """The ``stops`` of a generation config, with those that training adds. The model's configs name the ``known``.

    If the tokenizer is not the model's own and has another EOS, the model's token ids mean other tokens now.
    """
    special = tokenizer.added_tokens_decoder
    trained = [
        *listed_ids(tokenizer.eos_token_id),
        *tokenizer.convert_tokens_to_ids(record.stop_tokens),
        *(token for token in known + record.stop_token_ids if token in special),
    ]
    if _replaces_eos(known, tokenizer, is_own=is_own):
        stops = [token for token in stops if token in special]
    return list(dict.fromkeys(stops + trained))


def _replaces_eos(known: list[int], tokenizer: Any, *, is_own: bool) -> bool:
    return not is_own and tokenizer.eos_token_id not in (None, *known)


def _write_stop_tokens(folder: Path, tokenizer: Any, record: ExportRecord, *, is_own: bool) -> None:
    """Into generation_config.json, which ``generate`` and servers read."""
    path, config = folder / GENERATION_CONFIG, read_json(folder / "config.json")
    if not path.exists():
        transformers.GenerationConfig.from_model_config(parse(config)).to_json_file(path)
    if tokenizer is None:
        return
    settings, known = read_json(path), stop_token_ids(folder)
    stops = stops_after_training(before := listed_ids(settings.get(_EOS)), known, tokenizer, record, is_own=is_own)
    if _replaces_eos(known, tokenizer, is_own=is_own):
        settings |= {key: getattr(tokenizer, key) for key in ("bos_token_id", "pad_token_id") if key in settings}
        write_json(folder / "config.json", _with_eos(config, tokenizer.eos_token_id))
    if stops != before:
        # With this mark, transformers may make the settings anew from config.json.
        settings.pop("_from_model_config", None)
        write_json(path, settings | {_EOS: stops})


def listed_ids(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or ())


def _with_eos(config: Document, eos: int) -> Document:
    if isinstance(text := config.get("text_config"), dict):
        config = config | {"text_config": text | {_EOS: eos}}
    return config | {_EOS: eos}
