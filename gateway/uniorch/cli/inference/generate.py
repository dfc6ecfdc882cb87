"""``uniorch generate``: streams one answer, or keeps a file of them up to date."""

from __future__ import annotations

import json
import logging
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from uniorch.cli.inference.running import InterruptedJobError, Runner
from uniorch.cli.output.terminal import print_json, printable
from uniorch.core.errors import InputError, UniOrchError
from uniorch.core.formats.files import explained
from uniorch.core.formats.run_folder import LOCK, OutputFolder
from uniorch.core.job import Job
from uniorch.sdk import InferenceReport

UNFINISHED_SUFFIX = ".unfinished"

log = logging.getLogger(__name__)


def run_generate(runner: Runner, job: Job, to: Path | None, *, as_json: bool) -> None:
    assert job.inference is not None
    if runner.where.plan:
        runner.show_plan(job, as_json=as_json)
    elif to:
        _into_file(runner, job, to, as_json=as_json)
    elif job.inference.prompt is not None:
        _streamed(runner, job, as_json=as_json)
    else:
        with runner.folder() as folder:
            runner.run(job, folder, lambda _: None, resume=(folder / LOCK).exists())
            with OutputFolder(folder).answers.open("rb") as answers:
                if as_json:
                    print_json({"answers": list(map(json.loads, answers))})
                else:
                    shutil.copyfileobj(answers, sys.stdout.buffer)


def _streamed(runner: Runner, job: Job, *, as_json: bool) -> None:
    shown = ""

    def show(text: str, offset: int) -> None:
        nonlocal shown
        if not as_json and offset <= len(shown) and (news := text[len(shown) - offset :]):
            print(printable(news) if sys.stdout.isatty() else news, end="", flush=True)
            shown += news

    with runner.folder() as folder:
        try:
            runner.run(job, folder, lambda report: show(report.text, report.text_offset))
            answer = json.loads(OutputFolder(folder).answers.read_bytes())
            if not answer["text"].startswith(shown):
                print()
                log.warning("later tokens have changed how the answer is spelt, so here is all of it")
                shown = ""
            show(answer["text"], 0)
        finally:
            if shown:
                print()
    if as_json:
        print_json(answer)
    elif answer["finish_reason"] == "length":
        log.warning("the answer is cut off after %d tokens; raise --max-new-tokens", len(answer["output_ids"]))


def _into_file(runner: Runner, job: Job, to: Path, *, as_json: bool) -> None:
    """The job's folder lies beside the file until all is done. It is what tells an interrupted file from another."""
    output = OutputFolder(runner.where.output or to.absolute().with_name(to.name + UNFINISHED_SUFFIX))
    with explained(to):
        resume = (output.path / LOCK).exists()
        if to.exists() and not (to.is_file() and (resume or not to.stat().st_size)):
            raise InputError(f"{to}: already exists; give a new file with --to")
    copy = _Copy(output.answers, to)
    try:
        runner.run(job, output.path, copy.catch_up, resume=resume)
    except UniOrchError as error:
        with suppress(UniOrchError):
            copy.catch_up()
        if not (copy.lines or resume or runner.where.output or runner.where.queue):
            shutil.rmtree(output.path, ignore_errors=True)
        if isinstance(error, InterruptedJobError):
            raise UniOrchError(f"interrupted; {to} has {copy.lines:,} answers, and the same command goes on") from None
        raise
    copy.catch_up()
    if not runner.where.output:
        shutil.rmtree(output.path, ignore_errors=True)
    if as_json:
        print_json({"answers": copy.lines, "to": str(to), "tokens": copy.report.tokens, "seconds": copy.report.seconds})
    else:
        print(printable(f"Wrote {copy.lines:,} answers to {to}"))


class _Copy:
    """Keeps ``target`` equal to the whole lines of a file that grows."""

    def __init__(self, source: Path, target: Path) -> None:
        self._source, self._target = source, target
        self.lines = self._bytes = 0
        self.report = InferenceReport(0, 0)

    def catch_up(self, report: InferenceReport | None = None) -> None:
        self.report = report or self.report
        if not self._source.exists() or self._source.stat().st_size <= self._bytes:
            return
        with explained(self._target), self._source.open("rb") as source:
            source.seek(self._bytes)
            self._target.parent.mkdir(parents=True, exist_ok=True)
            with self._target.open("ab" if self._bytes else "wb") as target:
                for line in (line for line in source if line.endswith(b"\n")):
                    self._bytes += target.write(line)
                    self.lines += 1
