"""``uniorch fetch``, and what ``export`` and ``train --resume`` do first with a folder whose run the head keeps."""

from __future__ import annotations

import logging
import time
from pathlib import Path

from uniorch.cli.connection import Connection
from uniorch.cli.output.terminal import printable
from uniorch.core.errors import InputError, UniOrchError
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.transfer.names import KEPT_NOTE

log = logging.getLogger(__name__)


def run_fetch(connection: Connection, output: Path, job_id: str | None, *, follow: bool, drop: bool) -> None:
    from uniorch.sdk.files.fetching import FOLLOW_SECONDS
    from uniorch.sdk.files.kept import KeptRun

    if kept := KeptRun.of(output):
        connection = connection.or_as_submitted(kept.job_id)
    elif not job_id:
        if not OutputFolder(output).read_status():
            raise InputError(
                f"{output}: holds no run; name the --output folder of a job that was submitted here, or add --job"
            )
        print(printable(f"The head keeps no run for {output}, so there is nothing to fetch."))
        return
    with connection.client() as client:
        while (status := client.fetch(output, job_id=job_id)) and follow and not status.ended:
            time.sleep(FOLLOW_SECONDS)
        if drop:
            client.fetch(output, drop=True)
    steps = OutputFolder(output).checkpoint_steps()
    held = f"its newest checkpoint is of step {steps[-1]}" if steps else "it has no checkpoint"
    going_on = f", and job {status.id} is still {status.state}" if status and not status.ended else ""
    print(printable(f"{output} is up to date; {held}{going_on}."))


def catch_up(connection: Connection, output: Path, *, to_train: bool = False) -> None:
    """Without the head, the checkpoints that the folder already has will do."""
    if not (output / KEPT_NOTE).is_file():
        return
    from uniorch.sdk.files.kept import KeptRun

    if (kept := KeptRun.of(output)) is None or kept.fetched:
        return
    try:
        with connection.or_as_submitted(kept.job_id).client() as client:
            status = client.fetch(output)
    except UniOrchError as error:
        if not (steps := OutputFolder(output).checkpoint_steps()):
            raise type(error)(f"{output}: its checkpoints are on the head, but {error}") from None
        log.warning("the head may have a newer checkpoint than step %d, but %s", steps[-1], printable(str(error)))
        return
    if to_train and status and not status.ended:
        raise InputError(f"{output}: job {status.id} still has this output; cancel it, or wait for it")
