import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from sagetext.cli.options import Context, Json, Model, Precision, read_settings
from sagetext.cli.signals import unwind_on_signals
from sagetext.cli.terminal import say
from sagetext.contract.errors import SagetextError


class Server(StrEnum):
    TORCHSERVE = "torchserve"
    TRITON = "triton"


Out = Annotated[
    Path | None,
    typer.Option(help="A folder, .mar or .tar.gz. By default NAME.mar, or NAME-triton/."),
]
Python = Annotated[
    str | None,
    typer.Option(
        metavar="VERSION",
        help="Pack the libraries for the server's Python, such as 3.12, so it installs nothing.",
    ),
]


def export(
    server: Server,
    model: Model = None,
    precision: Precision = None,
    out: Out = None,
    python: Python = None,
    context: Context = None,
    as_json: Json = False,
) -> None:
    """Write the model and our engine as a TorchServe archive or a Triton model repository.

    The instance_type setting decides between CPU and GPU, and between x86-64 and Arm.

    Example: sagetext export triton --model distilbert/distilgpt2 --python 3.12
    """
    from sagetext.cli import model_setup
    from sagetext.export.archives import check_free, write_export
    from sagetext.export.layouts import LAYOUTS, Export
    from sagetext.export.packages import Platform
    from sagetext.models.fetch import fetch_model

    settings = read_settings(context, model=model, precision=precision)
    if settings.handler:
        raise SagetextError(
            "handler: an export holds no handler of yours. Leave the setting out, or deploy with "
            "the sagetext backend."
        )
    if out is None:
        out = Path(settings.name + (".mar" if server is Server.TORCHSERVE else "-triton"))
    if server is Server.TRITON and out.suffix.lower() == ".mar":
        raise SagetextError("Triton cannot load a .mar. Name a folder or a .tar.gz with --out.")
    check_free(out)
    platform = None if python is None else Platform(python, arm=settings.instance.graviton)
    variables = model_setup.local_environment(settings)
    draft = settings.draft_source
    with unwind_on_signals():
        files = fetch_model(model_setup.model_source(settings), settings.task)
        plan = Export(files, variables, settings.instance.gpus > 0, platform, say, draft)
        write_export(out, lambda folder: LAYOUTS[server](plan, folder))
    if platform is None:
        say("The server must install the export's requirements.txt. With --python, it need not.")
    result = {"path": str(out.resolve()), "server": server, "model": settings.name}
    print(json.dumps(result) if as_json else result["path"])
