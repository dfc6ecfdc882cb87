"""Takes a job of inference to its end, on services in this process or on the fleet."""

from __future__ import annotations

import asyncio
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from rich.console import Console

from uniorch.cli.connection import Connection
from uniorch.cli.data import with_prepared_data
from uniorch.cli.embedded import LocalFleet, check_devices, embedded_client
from uniorch.cli.fleet.fleet_commands import Request
from uniorch.cli.fleet.jobs import to_queue
from uniorch.cli.inference.flags import Where
from uniorch.cli.inference.progress import RowProgress, show_inference_plan
from uniorch.cli.kept_run import catch_up
from uniorch.cli.output.signals import on_interrupt
from uniorch.cli.output.terminal import make_console, print_json
from uniorch.core.errors import InputError, UniOrchError
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.job import Job, Lengths
from uniorch.rpc.tasks import in_background
from uniorch.sdk import AsyncClient, InferenceReport, JobStatus
from uniorch.sdk.inference import is_run

# What a chat template may add to a single prompt, which only a worker tokenizes.
_TEMPLATE_TOKENS = 64


class InterruptedJobError(UniOrchError):
    """The job was cancelled, by Ctrl-C or on the fleet."""


class Runner:
    """Making one brings a ``source`` that is a run up to date."""

    def __init__(self, where: Where, request: Request, connection: Connection, source: str) -> None:
        self.where, self._request, self._connection = where, request, connection
        if where.queue and where.cluster:
            raise InputError("--cluster: describes this machine, and --queue takes the fleet; leave one out")
        if not where.queue and (asked := [key for key, value in vars(request).items() if value not in (None, "", [])]):
            raise InputError(f"--{asked[0].replace('_', '-').replace('chips', 'chip')}: is for the fleet; add --queue")
        if not (where.queue or is_run(source)) and connection != Connection():
            raise InputError("a gateway or a token is named, but the job would run on this machine; add --queue")
        self._fleet = None if where.queue else LocalFleet.load(where.cluster, to_run=not where.plan)
        if is_run(source):
            catch_up(connection, Path(source))

    @contextmanager
    def folder(self) -> Iterator[Path]:
        """The one that was asked for, or else a temporary one."""
        if self.where.output:
            yield self.where.output
            return
        with tempfile.TemporaryDirectory(prefix="uniorch-", ignore_cleanup_errors=True) as scratch:
            yield Path(scratch, "output")

    def show_plan(self, job: Job, *, as_json: bool) -> None:
        async def ask(job: Job) -> None:
            async with self._client() as client:
                plan = await client.plan(job, described=self._fleet.described if self._fleet else None)
            print_json(asdict(plan)) if as_json else show_inference_plan(make_console(), plan)

        with self.folder() as folder:
            asyncio.run(ask(self._prepared(job, folder)))

    def run(
        self, job: Job, output: Path, on_report: Callable[[InferenceReport], None], *, resume: bool = False
    ) -> None:
        """Raises unless it succeeds. The results are then in ``output``."""
        if self._fleet:
            catch_up(self._connection, output, to_train=True)
            OutputFolder(output).check_usable(resume=resume)
        try:
            status = asyncio.run(self._follow(self._prepared(job, output), output, resume, on_report))
        except (asyncio.CancelledError, KeyboardInterrupt):
            raise InterruptedJobError("interrupted") from None
        if status.state == "cancelled":
            raise InterruptedJobError("interrupted")
        if status.state != "succeeded":
            raise (InputError if status.bad_input else UniOrchError)(status.error)

    def _prepared(self, job: Job, output: Path) -> Job:
        """Every row is checked before any device is taken."""
        if job.inference and job.inference.prompt:
            tokens = min(1 << 20, len(job.inference.prompt.encode()) // 3 + _TEMPLATE_TOKENS)
            guess = {"mean_tokens": tokens, "mean_squared_tokens": tokens**2, "mean_targets": 1, "most_tokens": tokens}
            job = job.with_lengths(Lengths(samples=1, **guess))
        job = with_prepared_data(job, OutputFolder(output))
        return job if self._fleet else to_queue(job, self._request.name, self._request.scheduling)

    @asynccontextmanager
    async def _client(self) -> AsyncIterator[AsyncClient]:
        async with embedded_client(self._fleet) if self._fleet else self._connection.async_client() as client:
            yield client

    async def _follow(
        self, job: Job, output: Path, resume: bool, on_report: Callable[[InferenceReport], None]
    ) -> JobStatus:
        this, request = asyncio.current_task(), self._request
        assert this is not None
        on_interrupt(this.cancel)
        if self._fleet:
            await check_devices(job, self._fleet)
        async with AsyncExitStack() as stack:
            client = await stack.enter_async_context(self._client())
            status = await client.submit(job, output, resume=resume, team=request.team, request_id=request.request_id)
            interrupts: asyncio.Queue[None] = asyncio.Queue()
            on_interrupt(lambda: interrupts.put_nowait(None))
            await stack.enter_async_context(in_background(_stop_when_asked(client, status.id, interrupts)))
            console = Console(
                stderr=True, markup=False, emoji=False, highlight=False, width=None if sys.stderr.isatty() else 160
            )
            progress = stack.enter_context(RowProgress(console, job, on_fleet=not self._fleet))
            async for event in client.watch(status.id):
                with suppress(OSError):  # A closed terminal must not end the job.
                    progress.show(event, status)
                if isinstance(event, InferenceReport):
                    on_report(event)
                status = event if isinstance(event, JobStatus) else status
            if status.state == "succeeded" and not self._fleet:
                await client.fetch(output, drop=True)
        return status


async def _stop_when_asked(client: AsyncClient, job_id: str, interrupts: asyncio.Queue[None]) -> None:
    for force in (False, True):
        await interrupts.get()
        await client.cancel(job_id, force=force)
