"""`sagetext promote`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sagetext.cli.check import SkipCheck
from sagetext.cli.deploy import BootstrapUnasked, Release, StageUrl, Wait
from sagetext.cli.eval import Html, Markdown
from sagetext.cli.options import Context, Json, Profile, Region, read_settings
from sagetext.cli.signals import unwind_on_signals
from sagetext.cli.terminal import say
from sagetext.contract.attributes import MAIN_MODEL
from sagetext.contract.errors import SagetextError

if TYPE_CHECKING:
    from sagetext.account.aws.session import Session
    from sagetext.settings import Settings


def promote(
    name: Annotated[str, typer.Argument(help="The NAME of a [models.NAME] that is deployed.")],
    context: Context = None,
    profile: Profile = None,
    region: Region = None,
    yes: BootstrapUnasked = False,
    skip_check: SkipCheck = False,
    wait: Wait = True,
    url: StageUrl = None,
    html: Html = None,
    markdown: Markdown = None,
    as_json: Json = False,
) -> None:
    """Make a canary the main model, and stop any instance of its own.

    It rewrites sagetext.toml and deploys. If the model fails the gate, it changes nothing, and
    exits with 3.

    Example: sagetext promote v2
    """
    from sagetext.account.aws.session import open_session
    from sagetext.settings.file import FILE_NAME, load_settings
    from sagetext.settings.promotion import after_promotion, model_values, promoted_file

    before = read_settings(context)
    model = before.for_model(name)
    if model.names.is_main:
        raise SagetextError("main is the main model already. Name one of [models.NAME].")
    if model.names.model not in before.models:
        raise SagetextError(
            f"{model.names.model} is one of `adapters`, which need the main model's weights. Give "
            "it to callers by name, or as the first of a key's models."
        )
    if keys := [key for key, own in before.key_models.items() if model.names.model in own]:
        raise SagetextError(
            f"keys.{keys[0]}.models names {model.names.model}, which would be gone. Write main "
            "there in its place, and run this again."
        )
    name, path = model.names.model, before.folder / FILE_NAME
    chosen = {"env": before.environment} if before.environment else {}
    in_file = load_settings(path, chosen) if path.is_file() else None
    if in_file is None or name not in in_file.models:
        raise SagetextError(f"{name} comes from -c, and not from {FILE_NAME}. Write it there.")
    session = open_session(before, profile=profile, region=region)
    _require_live(session, before, model)

    base = _base_after(session, before, model)

    saved = path.read_bytes()
    # The CDK reads the file, so it is written first, and put back unless the gate is passed.
    try:
        with unwind_on_signals():
            _replace(path, promoted_file(saved, in_file, name, base))
            settings = read_settings(context)
            wanted = after_promotion(before, name, base)
            if model_values(settings) != wanted:
                raise SagetextError(
                    f"Rewriting {FILE_NAME} would not give the settings that {name} has. Leave out "
                    "any -c that overrides them, or edit the file yourself, and deploy."
                )
        for key, old in model_values(before)[MAIN_MODEL].items():
            if (new := wanted[MAIN_MODEL][key]) != old:
                say(f"{key}: {json.dumps(old)} becomes {json.dumps(new)}")
        if settings.evaluation is None:
            say(f"The settings have no [evaluation], so {name} is promoted without a gate.")
        release = Release(settings, context, url, html, markdown, as_json)
        # Another pin would ship other weights than the canary's.
        release.approve(session, yes=yes, keep_pin=True, skip_check=skip_check)
    except BaseException:
        _replace(path, saved)
        bills = "" if model.is_guest else " and bills"
        say(f"{FILE_NAME} is as it was, and {name} still runs{bills}.")
        raise
    say(f"Rewrote {path}. Commit it.")
    if heirs := _heirs(path, before):
        say(f"These environments inherit the change, at their next deploy: {', '.join(heirs)}.")
    try:
        release.make(wait=wait)
    except SagetextError as error:
        raise SagetextError(f"{error} {FILE_NAME} is rewritten, so a deploy finishes it.") from None


def _require_live(session: "Session", settings: "Settings", model: "Settings") -> None:
    """What is promoted must be what has been tried."""
    from sagetext.account.aws.failures import aws_errors
    from sagetext.account.releases.change import Change
    from sagetext.account.releases.unproven import Live
    from sagetext.settings.rollback import Rollback, undo_command

    for each in (settings, model.host):
        if Rollback.of(each):
            raise SagetextError(
                f"{each.names.model} is rolled back, so the settings do not say what it serves. "
                f"Run `{undo_command(each)}` first."
            )
    with aws_errors():
        if not Live(Change(session, settings)).may_serve(model):
            raise SagetextError(
                f"{model.names.model} is not deployed as the settings now have it. Run "
                "`sagetext deploy` first."
            )


def _base_after(session: "Session", settings: "Settings", model: "Settings") -> str | None:
    """The `base_model` that it will need. Raises where adapters would lose their own base."""
    from sagetext.account.releases.pinning import deployed_identity
    from sagetext.account.releases.sharing import is_shared_adapter, listed

    name, merges = model.names.model, model.is_guest and is_shared_adapter(session, model)
    if merges or deployed_identity(model) != deployed_identity(settings):
        others = {key: guest for key, guest in settings.guests.items() if key != name}
        if adapters := [key for key in others if is_shared_adapter(session, others[key])]:
            raise SagetextError(
                f"The adapters {listed(adapters)} were trained on the main model's weights, which "
                f"{name} would replace. Give {name} traffic = 100 instead, or remove them first."
            )
    return model.host.model if merges else None


def _heirs(path: Path, settings: "Settings") -> list[str]:
    """The environments that take their model from the top level."""
    from sagetext.settings.file import environment_tables

    tables = environment_tables(path)
    return [name for name, own in tables.items() if not (settings.environment or "model" in own)]


def _replace(path: Path, data: bytes) -> None:
    """In one step, and through a link."""
    from sagetext.host.atomic import replacing

    if path.read_bytes() != data:
        with replacing(path.resolve()) as file:
            file.write(data)
