"""`sagetext batch`."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sagetext.cli.options import (
    ApiKey,
    Chat,
    Context,
    Encoding,
    Model,
    ModelName,
    Precision,
    Profile,
    Region,
    RowOptions,
    Template,
    Url,
    Yes,
    read_settings,
)
from sagetext.cli.reporting import confirm
from sagetext.cli.request_options import with_request_options
from sagetext.cli.signals import unwind_on_signals
from sagetext.cli.target import client_for
from sagetext.cli.terminal import say
from sagetext.contract.attributes import MAIN_MODEL
from sagetext.contract.errors import SagetextError

if TYPE_CHECKING:
    from sagetext.batch.output import Output
    from sagetext.batch.source import Source
    from sagetext.batch.transform import TransformBatch
    from sagetext.client import Client
    from sagetext.settings import Settings

# The exit status where every row was written, but some hold an error.
SOME_FAILED = 3


def _flag(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


@with_request_options
def batch(
    file: Annotated[
        Path, typer.Argument(help=".jsonl, .json, .csv, .tsv, .xlsx, or a prompt a line.")
    ],
    *,
    out: Annotated[Path, typer.Option("--out", "-o", help="The results: .jsonl, .csv or .tsv.")],
    template: Template = None,
    chat: Chat = None,
    predict: Annotated[bool, _flag("--predict", "Send it to a classifier or a handler.")] = False,
    embed: Annotated[bool, _flag("--embed", "Give each prompt's vector.")] = False,
    rerank: Annotated[
        str | None,
        typer.Option(metavar="QUERY", help='Score each prompt against this: "{question}".'),
    ] = None,
    truncate: Annotated[
        bool, _flag("--truncate", "Cut a text too long to embed or score.")
    ] = False,
    dimensions: Annotated[int | None, typer.Option(min=1, help="Shorten each vector.")] = None,
    prompt_name: Annotated[
        str | None, typer.Option(help="An embedder's saved prompt, such as document.")
    ] = None,
    options: dict[str, Any],
    count: Annotated[int, typer.Option("--count", "-n", help="Continuations of each row.")] = 1,
    details: Annotated[bool, _flag("--details", "Add the column finish_reason.")] = False,
    row_options: RowOptions = None,
    encoding: Encoding = None,
    concurrency: Annotated[
        int | None, typer.Option(min=1, max=512, help="The most rows to have open at once.")
    ] = None,
    url: Url = None,
    api_key: ApiKey = None,
    model_name: ModelName = None,
    local: Annotated[bool, _flag("--local", "Run the model here, with no server.")] = False,
    model: Model = None,
    precision: Precision = None,
    sagemaker: Annotated[bool, _flag("--sagemaker", "Run a Batch Transform job.")] = False,
    instances: Annotated[
        int | None, typer.Option(min=1, max=100, help="The job's instances; 1 by default.")
    ] = None,
    instance_type: Annotated[str | None, typer.Option(help="The job's instance type.")] = None,
    yes: Yes = False,
    context: Context = None,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """Answer a file of prompts: at the URL, on this machine, or as a job.

    The same command resumes a run that was stopped. Exits with 3 if some rows hold an error.

    Example: sagetext batch tickets.csv --template "Classify: {text}" --out labels.csv
    """
    from sagetext.batch.output import open_output, unfinished_run
    from sagetext.batch.requests import Prompting
    from sagetext.batch.source import Source

    if local and sagemaker:
        raise SagetextError("Choose one place to run: --local or --sagemaker.")
    if not local:
        _refuse("is only for --local", model=model, precision=precision)
    if not sagemaker:
        _refuse("is only for --sagemaker", instances=instances, instance_type=instance_type)
    if local or sagemaker:
        _refuse("is not for --local or --sagemaker", url=url)
    if sagemaker:
        _refuse("is not for --sagemaker", concurrency=concurrency, model_name=model_name)
    options |= {"num_return_sequences": count} if count != 1 else {}
    if not embed:
        _refuse("is only for --embed", dimensions=dimensions, prompt_name=prompt_name)
    if not embed and rerank is None:
        _refuse("is only for --embed and --rerank", truncate=truncate or None)
    asked = {"truncate": truncate, "dimensions": dimensions, "prompt_name": prompt_name}
    options |= {name: value for name, value in asked.items() if value}
    prompting = Prompting(
        options, template, chat, predict, row_options, details, encoding, None, embed, rerank
    )
    source = Source(file, prompting, unfinished_run(out))
    with open_output(out, source) as output, _saying_what_is_kept(source, output):
        for note in (*source.notes(), *source.renamings()):
            say(note)
        transform = output.record.transform
        if transform and transform.job and not sagemaker:
            say(f"The job {transform.job} may still be billing. --sagemaker reattaches to it.")
        unfinished = output.record.rows < source.rows
        if unfinished and output.record.rows:
            say(f"Resuming after row {output.record.rows:,} of {source.rows:,}.")
        if sagemaker and (unfinished or transform):
            from sagetext.account.aws.session import open_session
            from sagetext.batch.transform import TransformBatch

            settings = read_settings(context)
            if source.task and source.task.name != settings.task:
                raise SagetextError(
                    f"A job runs the main model, which does not {source.task.ability}. Leave out "
                    "--sagemaker to answer at the URL, or pass --local."
                )
            session = open_session(settings, profile=profile, region=region)
            _run_job(
                TransformBatch(session, settings, source, output), instance_type, instances, yes
            )
        elif local and unfinished:
            task = source.task.name if source.task and model else None
            name = model_name or (None if model else _only_model_for(source, context))
            settings = read_settings(context, name, model=model, precision=precision, task=task)
            _run_here(settings, source, output, concurrency)
        elif unfinished:
            # By the traffic shares, a row's text would depend on which model it happened to get.
            chosen = model_name or (None if source.task else MAIN_MODEL)
            with client_for(url, api_key, context, profile, region, chosen) as client:
                _run_at_url(client, source, output, concurrency)
    failed = output.record.failed
    errors = f", of which {failed:,} failed: see their `error`" if failed else ""
    say(f"{out} holds all {source.rows:,} rows{errors}.")
    raise typer.Exit(SOME_FAILED if failed else 0)


def _refuse(reason: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise SagetextError(f"--{name.replace('_', '-')} {reason}. Leave it out.")


def _only_model_for(source: "Source", context: list[str] | None) -> str | None:
    """As at the URL, rows to embed or to score go to the only model that can answer them."""
    if (task := source.task) is None or (settings := read_settings(context)).task == task.name:
        return None
    names = [name for name in settings.models if settings.for_model(name).task == task.name]
    if len(names) != 1:
        fix = f"Pass --model-name with one of {', '.join(names)}." if names else "Pass --model."
        count = "Several models" if names else "No model"
        raise SagetextError(f"{count} in the settings can {task.ability}. {fix}")
    return names[0]


@contextlib.contextmanager
def _saying_what_is_kept(source: "Source", output: "Output") -> Iterator[None]:
    try:
        yield
    except (SagetextError, OSError, KeyboardInterrupt) as error:
        output.write()
        if rows := output.record.rows:
            say(f"{output.path} holds {rows:,} of {source.rows:,} rows. The same command resumes.")
        elif isinstance(error, KeyboardInterrupt):
            say(f"Stopped before any row was written to {output.path}.")
        raise


def _run_at_url(client: "Client", source: "Source", output: "Output", most: int | None) -> None:
    from sagetext.batch.remote import DEFAULT_CONCURRENCY, Remote
    from sagetext.batch.run import note, write_answers
    from sagetext.batch.task import CHAT

    remote = Remote(client, most or DEFAULT_CONCURRENCY, note)
    if source.depends_on_model:
        path = remote.chat_path()
        if said := source.adapt_to_model(chats=path is not None, chat_path=path or CHAT):
            say(said)
    write_answers(source, output, remote.answer(source.tasks(output.record.rows)))


def _run_here(settings: "Settings", source: "Source", output: "Output", most: int | None) -> None:
    from sagetext.batch.in_process import DEFAULT_CONCURRENCY, ask_in_process, load_service
    from sagetext.batch.parallel import answer_in_order
    from sagetext.batch.run import write_answers
    from sagetext.cli.model_setup import prepare_for_serving
    from sagetext.server.options import ServerOptions
    from sagetext.server.web.transform import has_chat_model

    workers = most or max(DEFAULT_CONCURRENCY, 2 * (settings.max_batch_size or 0))
    with unwind_on_signals():
        options = ServerOptions.from_environment(prepare_for_serving(settings))
    with contextlib.closing(load_service(options, workers)) as service:
        if said := source.adapt_to_model(chats=has_chat_model(service)):
            say(said)
        tasks = source.tasks(output.record.rows)
        write_answers(source, output, answer_in_order(tasks, ask_in_process(service), workers))


def _run_job(job: "TransformBatch", kind: str | None, instances: int | None, yes: bool) -> None:
    from sagetext.batch.transform import OlderImageError, UnfinishedJobError

    try:
        if not job.reattach() and (plan := job.plan(kind, instances or 1)):
            say(plan.description)
            if not yes:
                confirm("Start the job?")
            job.start(plan)
        job.wait()
    except KeyboardInterrupt:
        if job.running():
            asked = sys.stdin and sys.stdin.isatty()
            question = f"\nAWS stores no output of a stopped job. Stop the job {job.name}?"
            if not (asked and typer.confirm(question, err=True)):
                say(f"The job {job.name} goes on, and bills. The same command reattaches to it.")
                raise
            job.stop()
        with contextlib.suppress(UnfinishedJobError):
            job.finish()
        raise
    try:
        job.finish()
    except OlderImageError as error:
        say(str(error))
        _run_job(job, kind, instances, yes)
