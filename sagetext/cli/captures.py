"""`sagetext captures`."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Literal

import typer

from sagetext.cli.options import Context, Json, Profile, Region, Yes
from sagetext.cli.reporting import Name, confirm, parse_since, print_json, settings_for, show
from sagetext.cli.signals import unwind_on_signals
from sagetext.cli.terminal import say
from sagetext.contract.errors import SagetextError

if TYPE_CHECKING:
    from sagetext.captures.export import Export
    from sagetext.captures.selection import Selection
    from sagetext.proxy.capture.records import Store
    from sagetext.settings import Settings

# As many as boto3 keeps connections for.
_BUCKET_THREADS = 10


def captures(
    out: Annotated[Path | None, typer.Option(help="The JSON Lines file to write.")] = None,
    local: Annotated[bool, typer.Option("--local", help="Those of `sagetext local`.")] = False,
    since: Annotated[str | None, typer.Option(help="A duration such as 7d, or a time.")] = None,
    until: Annotated[str | None, typer.Option(help="A duration such as 1d, or a time.")] = None,
    key: Annotated[
        str | None, typer.Option("--key", "--key-name", help="Only this key's, by its name.")
    ] = None,
    user: Annotated[str | None, typer.Option(help="Only requests with this `user`.")] = None,
    model: Annotated[
        str | None, typer.Option("--model-name", "--model", help="Only this model's replies.")
    ] = None,
    min_score: Annotated[float | None, typer.Option(min=0, max=1, help="The lowest score.")] = None,
    max_score: Annotated[float | None, typer.Option(min=0, max=1, help="The highest.")] = None,
    corrected: Annotated[
        bool, typer.Option("--corrected", help="Corrected replies, whatever their score.")
    ] = False,
    form: Annotated[
        Literal["chat", "text", "raw"] | None,
        typer.Option(help="Only chats, only plain texts, or the records as they are stored."),
    ] = None,
    delete: Annotated[
        bool, typer.Option("--delete", help="Delete those of a --user or a --key.")
    ] = False,
    yes: Yes = False,
    name: Name = None,
    context: Context = None,
    profile: Profile = None,
    region: Region = None,
    as_json: Json = False,
) -> None:
    """Export captured requests to train and evaluate on, or delete one user's or one key's.

    Example: sagetext captures --out rows.jsonl --min-score 1 --corrected
    """
    from sagetext.account.aws.failures import aws_errors
    from sagetext.captures.export import Export, RowForm
    from sagetext.captures.selection import Scores

    selection = _selection(since, until, key, user, model)
    scores = Scores(min_score, max_score, corrected)
    if delete and (out or form or scores != Scores() or not (key or user)):
        raise SagetextError(
            "--delete takes --user or --key, and no score, --form or --out. To delete every "
            "capture, run `sagetext teardown --all --captures`, or remove .sagetext/captures."
        )
    if not (delete or out):
        raise SagetextError("Name the file to write, as in --out rows.jsonl, or - for stdout.")
    if not (min_score or 0) <= (1 if max_score is None else max_score):
        raise SagetextError("No score lies between --min-score and --max-score. Change one.")
    settings = settings_for(name, context)
    stores = _folder(settings) if local else _buckets(settings, profile, region)
    with aws_errors(), unwind_on_signals():
        if out:
            export = Export(scores, RowForm(form) if form else None)
            _write(export, selection, stores, out, 1 if local else _BUCKET_THREADS)
            _report(export, out, as_json)
        else:
            _delete(selection, stores, yes, as_json)


def _selection(
    since: str | None, until: str | None, key: str | None, user: str | None, model: str | None
) -> "Selection":
    from sagetext.captures.selection import Selection

    # An unset shell variable must not select everybody's.
    for option, value in {"--key": key, "--user": user, "--model-name": model}.items():
        if value == "":
            raise SagetextError(f"{option} is empty. Give it a value, or leave it out.")
    now = datetime.now(UTC)
    start = None if since is None else parse_since(since, now)
    end = None if until is None else parse_since(until, now, option="--until")
    if start and end and start >= end:
        raise SagetextError("--since is not before --until. Both count back from now.")
    return Selection(start, end, key, user, model)


def _folder(settings: "Settings") -> "Sequence[Store]":
    from sagetext.local.captures import FolderStore

    store = FolderStore(settings.folder)
    if not store.folder.is_dir():
        raise SagetextError(
            f"Nothing has been captured in {store}. Set `capture = 100` in the settings, run "
            "`sagetext local`, and send a request."
        )
    return [store]


def _buckets(settings: "Settings", profile: str | None, region: str | None) -> "Sequence[Store]":
    from sagetext.account.aws.captures import capture_buckets
    from sagetext.account.aws.session import open_session
    from sagetext.proxy.capture.bucket import BucketStore

    session = open_session(settings, profile=profile, region=region)
    if not (buckets := capture_buckets(session, settings.name)):
        raise SagetextError(
            f"{settings.name} has no captures in {session.place}. Set `capture = 100` in the "
            "settings and deploy, or pass --local for those of `sagetext local`."
        )
    return [BucketStore(session.s3, bucket) for bucket in buckets]


def _write(
    export: "Export", selection: "Selection", stores: "Sequence[Store]", out: Path, threads: int
) -> None:
    from tqdm import tqdm

    from sagetext.captures.ordering import new_shapes_first
    from sagetext.rows.writing import JsonLinesFormat

    found = tqdm(selection.find(stores), "Reading", unit=" requests", delay=2, leave=False)
    with _replacing(out) as file, found:
        file.writelines(new_shapes_first(export.rows(found, threads), JsonLinesFormat().line))


@contextlib.contextmanager
def _replacing(out: Path) -> Iterator[IO[bytes]]:
    """An export that fails leaves the earlier file as it was. Only its owner can read the new."""
    from sagetext.host.atomic import replacing

    if str(out) == "-":
        yield sys.stdout.buffer
        return
    if out.suffix.lower() not in (".jsonl", ".ndjson", ".json") or out.is_dir():
        raise SagetextError(f"The rows are JSON Lines, and {out} is no name for that. Use .jsonl.")
    with replacing(out.resolve(), private=True) as file:
        yield file


def _report(export: "Export", out: Path, as_json: bool) -> None:
    rows = export.written.total()
    if as_json and str(out) != "-":
        print_json({"out": out, "rows": rows, "left_out": dict(export.left_out)})
    say(f"Wrote {_counted(rows, 'row')} to {'stdout' if str(out) == '-' else out}.")
    for reason, count in export.left_out.items():
        say(f"Left out {_counted(count, 'request')}: {reason}.")
    if len(export.written) > 1:
        say(
            "The file has both chats and plain texts. TRL trains on one form at a time, which "
            "--form chat or --form text selects."
        )


def _delete(selection: "Selection", stores: "Sequence[Store]", yes: bool, as_json: bool) -> None:
    from tqdm import tqdm

    from sagetext.captures.selection import delete

    if not yes:
        found = tqdm(selection.find(stores), "Counting", unit=" requests", delay=2, leave=False)
        if count := sum(1 for _ in found):
            confirm(f"Delete {_counted(count, 'captured request')}, for good?")
    with tqdm(desc="Deleting", unit=" requests", delay=2, leave=False) as progress:
        deleted = delete(selection, stores, progress.update)
    if as_json:
        print_json({"deleted": deleted})
    elif deleted:
        show(f"Deleted {_counted(deleted, 'captured request')}. Exported files still hold them.")
    else:
        show("No capture matches, so nothing was deleted. A user must be spelled as it was sent.")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
