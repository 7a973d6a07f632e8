"""`sagetext init`."""

from pathlib import Path
from typing import Annotated

import typer

from sagetext.cli.terminal import say


def init(
    folder: Annotated[Path, typer.Argument(help="Where to write the app.")] = Path(),
) -> None:
    """Write a CDK app, with its settings and CI workflows. It overwrites nothing.

    Example: sagetext init my-endpoint
    """
    from sagetext.starter.files import write_starter

    result = write_starter(folder)
    for path in result.written:
        print(path)
    for path in result.kept:
        say(f"Kept your own {path}, which differs from the starter's.")
    say(
        f"Next, in {folder.resolve()}: edit sagetext.toml, then run `npm install` and "
        "`sagetext deploy`."
    )
