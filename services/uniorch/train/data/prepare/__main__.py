"""``python -m uniorch.train.data.prepare TASK``: answers the request.json in its working directory."""

from __future__ import annotations

import json
import os
import sys
import tempfile
import time
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from uniorch.core.data.cache import tokens_folder
from uniorch.core.data.recipe import Recipe
from uniorch.core.errors import InputError, UniOrchError
from uniorch.core.host.python_env import ANSWER_PREFIX
from uniorch.core.job import DataSource, Job

_PROGRESS_SECONDS = 0.2


class _WithoutTorch(PathFinder):
    """Finds every module but torch, which transformers and datasets import if they can: slower than most data."""

    @classmethod
    def find_spec(cls, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return None if fullname == "torch" else super().find_spec(fullname, path, target)


def say(**message: Any) -> None:
    """Raises if the caller is gone, which ends the work."""
    print(ANSWER_PREFIX + json.dumps(message), flush=True)


def answer(task: str, request: dict[str, Any]) -> Any:
    if task == "download":
        from uniorch.train.data.reading.hub import download_split

        source = DataSource.model_validate(request["source"])
        return download_split(Job.model_validate(request["job"]), request["field"], source)
    os.environ["HF_HUB_OFFLINE"] = "1"  # Every file is on this machine by now.
    recipe = Recipe.from_document(request["recipe"])
    if task == "estimate":
        from uniorch.train.data.prepare.estimate import estimate

        return (lengths := estimate(recipe)) and lengths.model_dump()
    if task == "show":
        from uniorch.train.data.prepare.show import show

        return list(show(recipe, Path(request["folder"]), request["count"]))
    from uniorch.train.data.prepare.stores import Stores

    said_at = 0.0

    def on_progress(done: float, tokens: int) -> None:
        nonlocal said_at
        if time.monotonic() - said_at >= _PROGRESS_SECONDS:
            said_at = time.monotonic()
            say(done=done, tokens=tokens)

    return Stores(recipe, Path(request["folder"]), on_progress).write(request["key"])


def main() -> None:
    sys.meta_path[sys.meta_path.index(PathFinder)] = _WithoutTorch
    tempfile.tempdir = str(Path.cwd())  # The caller removes it, even if we are killed.
    os.environ.update(
        HF_HUB_DISABLE_PROGRESS_BARS="1",
        TRANSFORMERS_VERBOSITY="error",
        TOKENIZERS_PARALLELISM="false",
    )
    try:
        say(answer=answer(sys.argv[1], json.loads(Path("request.json").read_text())))
    except UniOrchError as error:
        say(error=str(error), bad_input=isinstance(error, InputError))
    except ModuleNotFoundError as error:
        remedy = "in UniOrch's folder, run with that Python: pip install '.[train]'"
        say(error=f"{sys.executable} has no {error.name}; {remedy}", bad_input=False)
    except OSError as error:
        remedy = "make room there, or set XDG_CACHE_HOME to another folder"
        say(error=f"{error.filename or tokens_folder()}: {error.strerror or error}; {remedy}", bad_input=False)


if __name__ == "__main__":
    main()
