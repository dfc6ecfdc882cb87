"""``uniorch export``: checks the folders, then hands over to a process that has torch."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from uniorch.cli.connection import Connection
from uniorch.cli.kept_run import catch_up
from uniorch.cli.packages import require
from uniorch.core.errors import InputError
from uniorch.core.formats.checkpoints.best import named_step
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.formats.units import parse_bytes


def run_export(
    connection: Connection,
    output: Path,
    target: Path,
    step: str | None,
    precision: str,
    *,
    adapter: bool,
    max_shard_size: str | None,
) -> None:
    flags = ["--adapter"] if adapter else []
    if max_shard_size is not None:
        if adapter:
            raise InputError("--max-shard-size: PEFT reads an adapter only from one file; leave this or --adapter out")
        try:
            flags += ["--shard-bytes", str(parse_bytes(max_shard_size))]
        except ValueError as error:
            raise InputError(f"--max-shard-size: {error}") from None
    catch_up(connection, output)
    number = named_step(OutputFolder(output), step)
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise InputError(f"{target}: already exists; give a new or empty folder with --to")
    require("torch")
    arguments = [str(output.resolve()), str(number or 0), str(target.resolve()), precision]
    os.chdir("/")  # With -m, Python would import modules from the working directory before its own.
    os.execv(sys.executable, [sys.executable, "-m", "uniorch.train.checkpoint.export", *arguments, *flags])
