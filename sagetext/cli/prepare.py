import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from sagetext.cli.options import Context, Json, Model, Precision, read_settings
from sagetext.cli.signals import unwind_on_signals
from sagetext.cli.terminal import say

Out = Annotated[
    Path | None,
    typer.Option(help="Write a self-contained folder here, not to the cache."),
]


def prepare(
    model: Model = None,
    precision: Precision = None,
    out: Out = None,
    context: Context = None,
    as_json: Json = False,
) -> None:
    """Download the model and pack its weights, so that `local` and `serve` start at once.

    Prints the prepared folder, and how closely rounded weights agree with fp32.

    Example: sagetext prepare --model distilbert/distilgpt2 --precision fast
    """
    from sagetext.cli import model_setup
    from sagetext.cli.guest_setup import guest_parts
    from sagetext.contract.variables import ServerVariable
    from sagetext.engine.prepared import PreparedModel, is_prepared
    from sagetext.server.baking import bake
    from sagetext.server.options import ServerOptions

    settings = read_settings(context, model=model, precision=precision).with_current_adapters()
    cached = out is None
    with unwind_on_signals():
        if out is None:
            environment = model_setup.prepare_for_serving(settings, with_guests=True)
            out = Path(environment[ServerVariable.MODEL])
        else:
            options = ServerOptions.from_environment(model_setup.local_environment(settings))
            handler = model_setup.handler_parts(settings)
            source, draft = model_setup.optional_source(settings), settings.draft_source
            guests = [guest_parts(guest) for guest in settings.guests.values()]
            bake(source, out, options, say, handler=handler, draft=draft, guests=guests)
    result: dict[str, Any] = {"task": settings.task}
    if is_prepared(out):
        prepared = PreparedModel.describe(out)
        result |= asdict(prepared)
        for note in () if cached else prepared.notes:
            say(note)
        if prepared.quality and prepared.precision != "exact":
            say(f"Ready: {prepared.quality}.")
    folder = str(out.resolve())
    print(json.dumps(result | {"folder": folder}) if as_json else folder)
