"""``uniorch eval``."""

from __future__ import annotations

from uniorch.cli.inference.running import Runner
from uniorch.cli.output.terminal import print_json, printable
from uniorch.core.formats.files import read_json
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.job import Job


def run_eval(runner: Runner, job: Job, *, as_json: bool) -> None:
    assert job.inference is not None
    if runner.where.plan:
        runner.show_plan(job, as_json=as_json)
        return
    with runner.folder() as folder:
        runner.run(job, folder, lambda _: None)
        scores = read_json(OutputFolder(folder).scores)
    paths = [source.path for source in job.sources("data")]
    if as_json:
        print_json({**scores, "step": job.inference.step, "data": paths})
        return
    model = f"Step {job.inference.step} of {job.inference.run}" if job.inference.run else job.model
    rows = f"{'the held-out part of ' if job.eval_fraction else ''}{', '.join(paths)}"
    print(printable(f"{model}, on {scores['tokens']:,} targets in {scores['samples']:,} samples of {rows}:"))
    print(f"loss            {scores['loss']:.4f}")
    print(f"perplexity      {scores['perplexity']:.5g}")
    print(f"token accuracy  {scores['token_accuracy']:.2%}")
