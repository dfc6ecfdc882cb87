"""Whether a model's files hold a head of its own, which transformers then unties whatever the config says."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from uniorch.core.errors import InputError
from uniorch.core.formats.files import read_json
from uniorch.core.formats.model_folder import CONFIG, INDEX_SUFFIX, weight_candidates
from uniorch.core.formats.stand_ins import located
from uniorch.core.job import Job

_HEAD = re.compile(r"(.*\.)?(lm_head|embed_out)\.weight")
_TABLE = re.compile(r"(.*\.)?(embed_tokens|wte|word_embeddings|embed_in|tok_embeddings)\.weight")
_MAX_HEADER_BYTES = 100 << 20
# Some files store a tied table twice. Two that agree in this many places, each of this size, are taken to be one.
_PLACES, _PLACE_BYTES = 8, 4096


def has_own_head(job: Job) -> bool:
    """As far as the files at hand show. Nothing is downloaded, and files that cannot be read are left to the worker."""
    with suppress(OSError, InputError, ValueError, LookupError, TypeError, RecursionError):
        files = _file_of_each_weight(folder) if (folder := _folder_at_hand(str(job.model))) else {}
        head, table = (min(filter(each.fullmatch, files), key=len, default=None) for each in (_HEAD, _TABLE))
        if head and table:
            samples = [_sample(files[name], name) for name in (head, table)]
            return None in samples or samples[0] != samples[1]
    return False


def _folder_at_hand(model: str) -> Path | None:
    if Path(model).is_absolute():
        return located(model)
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(model, CONFIG)
    return Path(config).parent if isinstance(config, str) else None


def _file_of_each_weight(folder: Path) -> Mapping[str, Path]:
    path = next((folder / name for name in weight_candidates(folder) if (folder / name).is_file()), None)
    if path and path.name.endswith(INDEX_SUFFIX):
        return {name: folder / Path(file).name for name, file in dict(read_json(path)["weight_map"]).items()}
    if path and path.suffix == ".safetensors":
        with path.open("rb") as file:
            return dict.fromkeys(_header(file), path)
    return {}


def _header(file: IO[bytes]) -> dict[str, Any]:
    size_bytes = int.from_bytes(file.read(8), "little")
    return dict(json.loads(file.read(size_bytes))) if size_bytes <= _MAX_HEADER_BYTES else {}


def _sample(path: Path, name: str) -> list[bytes] | None:
    """None if the file is not here, or of a kind that only torch reads."""
    if path.suffix != ".safetensors" or not path.is_file():
        return None
    with path.open("rb") as file:
        start, stop = _header(file)[name]["data_offsets"]
        base, samples = file.tell() + start, []
        for place in range(_PLACES):
            offset = (stop - start) * place // _PLACES
            file.seek(base + offset)
            samples.append(file.read(max(0, min(_PLACE_BYTES, stop - start - offset))))
        return samples
