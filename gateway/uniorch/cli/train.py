"""``uniorch train``: starts the services in this process, and submits the job like any other client."""

from __future__ import annotations

import asyncio
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from uniorch.cli.connection import Connection
from uniorch.cli.data import with_prepared_data
from uniorch.cli.embedded import LocalFleet, check_devices, embedded_client
from uniorch.cli.kept_run import catch_up
from uniorch.cli.output.signals import on_interrupt
from uniorch.cli.output.terminal import make_console, printable
from uniorch.cli.progress import Progress
from uniorch.core.errors import InputError, UniOrchError
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.job import Job
from uniorch.core.worker_protocol import progress_line
from uniorch.rpc.tasks import in_background
from uniorch.sdk import AsyncClient, JobStatus, LogLine, Saved, StepReport


def run_train(job_path: Path, overrides: Sequence[str], cluster: Path | None, output: Path, *, resume: bool) -> None:
    job, fleet = Job.from_file(job_path, overrides), LocalFleet.load(cluster, to_run=True)
    catch_up(Connection(), output, to_train=True)
    OutputFolder(output).check_usable(resume=resume)
    try:
        job = with_prepared_data(job, OutputFolder(output))
        status = asyncio.run(_train(job, fleet, output, resume))
    except (asyncio.CancelledError, KeyboardInterrupt):
        raise UniOrchError("interrupted before training began") from None
    folder = shlex.quote(str(output))
    if status.state == "succeeded":
        print(printable(f"Done. To get the model: uniorch export {folder} --to FOLDER"))
        return
    if status.bad_input:
        raise InputError(status.error)
    saved = f"step {status.saved_step} is saved in {folder}; --resume continues from there" if status.saved_step else ""
    if status.state == "cancelled":
        raise UniOrchError(f"interrupted; {saved or 'no step was saved'}")
    raise UniOrchError(status.error + (f" ({saved})" if saved else ""))


async def _train(job: Job, fleet: LocalFleet, output: Path, resume: bool) -> JobStatus:
    console, this = make_console(), asyncio.current_task()
    assert this is not None
    on_interrupt(this.cancel)
    await check_devices(job, fleet)
    async with embedded_client(fleet) as client:
        status = await client.submit(job, output, resume=resume)
        interrupts: asyncio.Queue[None] = asyncio.Queue()
        on_interrupt(lambda: interrupts.put_nowait(None))
        with Progress(console, job) as progress:
            async with in_background(_stop_when_asked(client, status.id, interrupts, progress)):
                async for event in client.watch(status.id):
                    with suppress(OSError):  # A closed terminal must not stop the job from saving.
                        _show(progress, event, status)
                    status = event if isinstance(event, JobStatus) else status
        return status


def _show(progress: Progress, event: object, before: JobStatus) -> None:
    if isinstance(event, StepReport):
        progress.step(event)
    elif isinstance(event, Saved):
        progress.say(progress_line(event))
    elif isinstance(event, LogLine):
        progress.say(f"[{event.node}] {event.text}")
    elif isinstance(event, JobStatus):
        progress.status(event, before)


async def _stop_when_asked(
    client: AsyncClient, job_id: str, interrupts: asyncio.Queue[None], progress: Progress
) -> None:
    await interrupts.get()
    if (await client.cancel(job_id)).state == "running":
        with suppress(OSError):
            progress.say("Saving after this step. Press Ctrl-C again to stop without saving.")
    await interrupts.get()
    await client.cancel(job_id, force=True)
