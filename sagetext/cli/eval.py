"""`sagetext eval`."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sagetext.cli.options import (
    ApiKey,
    Chat,
    Context,
    Encoding,
    Json,
    Profile,
    Region,
    RowOptions,
    Template,
    Url,
    read_settings,
)
from sagetext.cli.reporting import columns, print_json, show
from sagetext.cli.request_options import with_request_options
from sagetext.cli.signals import unwind_on_signals
from sagetext.cli.target import client_for
from sagetext.cli.terminal import say
from sagetext.contract.attributes import MAIN_MODEL
from sagetext.contract.errors import SagetextError

if TYPE_CHECKING:
    from sagetext.client import Client
    from sagetext.evaluation.report import Report
    from sagetext.evaluation.subjects import Connection, Subject
    from sagetext.settings import Settings
    from sagetext.settings.evaluation import EvaluationSettings

GATE_FAILED = 3

Html = Annotated[Path | None, typer.Option(help="Write the evaluation's report to this file.")]
Markdown = Annotated[
    Path | None, typer.Option(help="Write the evaluation's summary, for a pull request.")
]
_METRICS = (
    "exact (the default), normalized, label, f1, json, chrf, rouge, rouge1, rouge2, perplexity, "
    "or file.py:function."
)


def _several(text: str) -> Any:
    return typer.Option(help=f"{text} Repeat it to compare.", show_default=False)


@with_request_options
def eval(
    file: Annotated[
        Path | None,
        typer.Argument(
            help="Rows with an `expected` column. By default, the settings' evaluation."
        ),
    ] = None,
    *,
    model_name: Annotated[list[str] | None, _several("main, or a NAME of [models.NAME].")] = None,
    model: Annotated[list[str] | None, _several("A Hub id, folder or adapter, run here.")] = None,
    precision: Annotated[list[str] | None, _several("For each model that runs here.")] = None,
    local: Annotated[bool, typer.Option("--local", help="Run the settings' models here.")] = False,
    metric: Annotated[str | None, typer.Option(help=_METRICS)] = None,
    at_least: Annotated[float | None, typer.Option(help="Fail if a model scores worse.")] = None,
    fail_if_worse: Annotated[
        bool, typer.Option("--fail-if-worse", help="Fail if a model is worse than the first.")
    ] = False,
    expected: Annotated[str | None, typer.Option(help="The column of right answers.")] = None,
    template: Template = None,
    chat: Chat = None,
    predict: Annotated[
        bool | None, typer.Option(help="Send it to a handler. On for a classifier.")
    ] = None,
    options: dict[str, Any],
    row_options: RowOptions = None,
    encoding: Encoding = None,
    concurrency: Annotated[
        int | None, typer.Option(min=1, max=512, help="The most rows open at once; 8 by default.")
    ] = None,
    html: Html = None,
    markdown: Markdown = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="Write every answer: .jsonl, .csv or .tsv.")
    ] = None,
    as_json: Json = False,
    url: Url = None,
    api_key: ApiKey = None,
    context: Context = None,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """Score models on a file of rows, and say which is better.

    Each model is compared with the first. The same command resumes a run that was stopped. Exits
    with 3 if a model fails --at-least or --fail-if-worse, or answers no row.

    Example: sagetext eval tickets.csv --model-name main --model-name v2 --metric label
    """
    from sagetext.batch.requests import Prompting
    from sagetext.evaluation.run import Evaluation
    from sagetext.rows.writing import is_table

    settings = read_settings(context)
    if local and url:
        raise SagetextError("--url is not for --local. Leave one of them out.")
    if precision and not (local or model):
        raise SagetextError("--precision is for a model that runs here. Add --local.")
    names = [name.strip().lower() for name in model_name or ()]
    if not names and (url or not model):
        names = [MAIN_MODEL]
    subjects = []
    for name in () if local else names:
        reach = functools.partial(client_for, url, api_key, context, profile, region, name)
        subjects.append(_deployed(name, settings, reach))
    here: list[tuple[str, str | None]] = [(name, None) for name in names if local]
    here += [(MAIN_MODEL, source) for source in model or ()]
    precisions: list[str | None] = [*precision] if precision else [None]
    for name, source in here:
        for each in precisions:
            label = f"{source or name} ({each})" if precisions[1:] else source or name
            subjects.append(
                _here(label, read_settings(context, name, model=source, precision=each))
            )
    labels = [subject.name for subject in subjects]
    if twice := next((label for label in labels if labels.count(label) > 1), None):
        raise SagetextError(f"{twice} is named twice. Name each model once.")
    if fail_if_worse and len(subjects) < 2:
        raise SagetextError("--fail-if-worse needs two models. Repeat --model-name or --model.")

    given = {"metric": metric, "at_least": at_least, "expected": expected, "template": template}
    table, folder = _table(settings, file, given | {"chat": chat, "predict": predict})
    prompting = Prompting(options, row_options=row_options, encoding=encoding)
    evaluation = Evaluation(table, subjects[0].settings or settings, folder, prompting)
    check_reports(evaluation.dataset.path, html, markdown, out)
    if out:
        is_table(out)
    try:
        answered = [evaluation.answer(subject, concurrency) for subject in subjects]
        report = evaluation.judge(evaluation.score(answered, out), labels, compare=fail_if_worse)
        write_reports(report, html, markdown)
    except (SagetextError, OSError, KeyboardInterrupt):
        say("Stopped. Any answers so far are kept, and the same command goes on from them.")
        raise
    for one in answered:
        one.discard()
    print_json(report) if as_json else show(terminal_summary(report))
    raise typer.Exit(GATE_FAILED if report.failures else 0)


def _table(
    settings: "Settings", file: Path | None, given: dict[str, Any]
) -> "tuple[EvaluationSettings, Path]":
    """The evaluation that the command asks for, and the folder from which its paths count."""
    from sagetext.settings.evaluation import METRICS, EvaluationSettings, metric_name

    given = {key: value for key, value in given.items() if value is not None}
    if not math.isfinite(given.get("at_least", 0)):
        raise SagetextError("--at-least takes a number, such as 0.9.")
    if "metric" in given:
        try:
            name = metric_name(given["metric"])
        except ValueError as error:
            raise SagetextError(f"--metric {error}") from None
        # A path typed in a shell counts from the shell's folder.
        given["metric"] = name if name in METRICS or file else str(Path(name).absolute())
    if file:
        return EvaluationSettings(file=str(file)).model_copy(update=given), Path()
    if settings.evaluation is None:
        raise SagetextError("Name a file of rows, or add [evaluation] to the settings.")
    return settings.evaluation.model_copy(update=given), settings.folder


def _deployed(name: str, settings: "Settings", reach: "Callable[[], Client]") -> "Subject":
    from sagetext.evaluation.subjects import Subject, at_url

    own = settings.for_model(name) if name in settings.traffic else None
    return Subject(name, lambda most: at_url(reach(), most), own)


def _here(name: str, settings: "Settings") -> "Subject":
    from sagetext.cli.model_setup import prepare_for_serving
    from sagetext.evaluation.subjects import Subject, in_process

    @contextlib.contextmanager
    def connect(most: int) -> "Iterator[Connection]":
        with unwind_on_signals():
            environment = prepare_for_serving(settings)
        with in_process(environment, most) as connection:
            yield connection

    return Subject(name, connect, settings, on_this_machine=True)


def check_reports(rows: Path, *reports: Path | None) -> None:
    """Before the run, which a report that cannot be written would waste."""
    taken = [rows.resolve()]
    for path in filter(None, reports):
        if path.resolve() in taken:
            raise SagetextError(f"{path} is the input, or another report. Choose another name.")
        if path.is_dir() or not path.parent.is_dir():
            raise SagetextError(f"Cannot write {path}. Name a file in a folder that exists.")
        taken.append(path.resolve())


def write_reports(report: "Report", html: Path | None, markdown: Path | None) -> None:
    from sagetext.evaluation.page import as_html
    from sagetext.evaluation.summary import as_markdown

    for path, render in ((html, as_html), (markdown, as_markdown)):
        if path:
            path.write_bytes(render(report).encode(errors="backslashreplace"))
            say(f"Wrote {path}.")


def terminal_summary(report: "Report") -> str:
    from sagetext.evaluation.summary import for_terminal

    return for_terminal(report, columns)
