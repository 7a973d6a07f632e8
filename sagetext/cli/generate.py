"""`sagetext generate`."""

import json
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from sagetext.cli import terminal
from sagetext.cli.options import ApiKey, Context, Json, ModelName, Profile, Region, Url
from sagetext.cli.request_options import with_request_options
from sagetext.cli.target import client_for
from sagetext.contract.errors import SagetextError
from sagetext.contract.limits import MAX_BODY_BYTES

# UTF-32, the widest encoding that is read, takes four bytes a character.
_MAX_FILE_BYTES = 4 * MAX_BODY_BYTES
_FILES_OF_ROWS = (".jsonl", ".ndjson", ".csv", ".tsv")


@with_request_options
def generate(
    prompt: Annotated[
        str | None, typer.Argument(help="The text to continue. Left out, it is read from stdin.")
    ] = None,
    file: Annotated[
        Path | None, typer.Option("--file", "-f", help="Read the prompt from this file.")
    ] = None,
    *,
    options: dict[str, Any],
    count: Annotated[int, typer.Option("--count", "-n", help="How many continuations.")] = 1,
    stream: Annotated[bool, typer.Option(help="Print the text as it comes.")] = True,
    as_json: Json = False,
    model_name: ModelName = None,
    url: Url = None,
    api_key: ApiKey = None,
    context: Context = None,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """Continue a prompt with the deployed model.

    Example: sagetext generate "The dog" --length 18 --temperature 0
    """
    text = _prompt(prompt, file)
    with client_for(url, api_key, context, profile, region, model_name) as client:
        if as_json:
            output = client.generate_many(text, count, **options)
            print(json.dumps({"input": text, "output": output}))
        elif count != 1 or not stream:
            texts = client.generate_many(text, count, **options)
            if "schema" in options:
                texts = [json.dumps(value, ensure_ascii=False) for value in texts]
            terminal.write_text("\n---\n".join(texts) + "\n")
        else:
            with terminal.line() as write:
                for piece in client.stream(text, **options):
                    write(piece)


def _prompt(prompt: str | None, file: Path | None) -> str:
    if prompt is not None and file is not None:
        raise SagetextError("Give the prompt once: as an argument, or with --file.")
    if prompt is not None and prompt != "-":
        return prompt
    if file is not None and file.suffix.lower() in _FILES_OF_ROWS:
        raise SagetextError(
            f"{file} holds a prompt in each row, and `generate` takes one prompt. To answer them "
            f"all, run: sagetext batch {shlex.quote(str(file))} --out answers.jsonl. To send the "
            "whole file as one prompt, pipe it in."
        )
    source = "The prompt on stdin" if file is None else str(file)
    data = _read_stdin() if file is None else _read_file(file)
    if len(data) > _MAX_FILE_BYTES:
        raise SagetextError(f"{source} is too long. A request holds {MAX_BODY_BYTES:,} bytes.")
    # Editors and `echo` end with a newline or a space, which nobody sees but the model.
    text = terminal.decode_input(data, source).rstrip()
    if not text:
        raise SagetextError(f'{source} is empty. To generate from nothing, pass the argument "".')
    return text


def _read_stdin() -> bytes:
    if sys.stdin.isatty():
        raise SagetextError("There is no prompt. Give it as an argument, with --file, or on stdin.")
    return sys.stdin.buffer.read(_MAX_FILE_BYTES + 1)


def _read_file(file: Path) -> bytes:
    try:
        with file.open("rb") as opened:
            return opened.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SagetextError(f"Cannot read {file}: {error.strerror}.") from None
