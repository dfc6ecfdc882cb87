"""The commands that use a model, and their flags."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from uniorch.cli.connection import Connection, JsonOption, connected, with_flags
from uniorch.cli.fleet.fleet_commands import Request, SetOption
from uniorch.cli.inference.flags import BatchOption, SourceArgument, StepOption, Where


@connected
@with_flags(Request)
@with_flags(Where)
def generate(
    where: Where,
    request: Request,
    connection: Connection,
    source: SourceArgument,
    prompt: Annotated[str | None, typer.Argument(metavar="[PROMPT]", help="Its answer is streamed.")] = None,
    prompts: Annotated[
        str | None, typer.Option(metavar="FILE", help="Rows with prompt, messages or input_ids; or a text's lines.")
    ] = None,
    to: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A new file for the answers, as JSON lines. Else they are printed."),
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(metavar="N")] = 256,
    temperature: Annotated[float, typer.Option(metavar="T", help="0 is greedy.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(metavar="N", help="Else the model's own; 0 is off.")] = None,
    top_p: Annotated[float | None, typer.Option(metavar="P", help="Else the model's own; 1 is off.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="For sampling. Else the job's, or 0.")] = None,
    chat: Annotated[bool | None, typer.Option(help="Whether a text is a user's message.", show_default=False)] = None,
    step: StepOption = None,
    batch_size: BatchOption = None,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Answer a prompt, or a file of them. After an interruption, the same command goes on."""
    from uniorch.cli.inference.generate import run_generate
    from uniorch.cli.inference.running import Runner
    from uniorch.sdk import generation_job

    runner = Runner(where, request, connection, source)
    job = generation_job(
        source,
        prompts,
        prompt=prompt,
        step=step,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        chat=chat,
        batch_size=batch_size,
        overrides=overrides or (),
    )
    run_generate(runner, job, to, as_json=as_json)


@connected
@with_flags(Request)
@with_flags(Where)
def evaluate(
    where: Where,
    request: Request,
    connection: Connection,
    source: SourceArgument,
    data: Annotated[
        str | None, typer.Option(metavar="FILE", help="A file, folder, glob or hub id. Else the job's held-out rows.")
    ] = None,
    step: StepOption = None,
    batch_size: BatchOption = None,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Score a model: its loss, perplexity and token accuracy on the tokens that would be trained."""
    from uniorch.cli.inference.evaluate import run_eval
    from uniorch.cli.inference.running import Runner
    from uniorch.sdk import evaluation_job

    runner = Runner(where, request, connection, source)
    job = evaluation_job(source, data, step=step, batch_size=batch_size, overrides=overrides or ())
    run_eval(runner, job, as_json=as_json)


def register(app: typer.Typer) -> None:
    app.command()(generate)
    app.command("eval")(evaluate)
