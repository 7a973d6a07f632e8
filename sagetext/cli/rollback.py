"""`sagetext rollback`."""

from typing import Annotated

import typer

from sagetext.cli.options import Context, Json, ModelName, Profile, Region, Yes, read_settings
from sagetext.cli.reporting import confirm, print_json, show
from sagetext.cli.terminal import say
from sagetext.contract.errors import SagetextError


def rollback(
    version: Annotated[
        str | None,
        typer.Argument(help="From `sagetext history`. By default, the one before the live one."),
    ] = None,
    undo: Annotated[
        bool, typer.Option("--undo", help="Let the next deploy follow the settings again.")
    ] = False,
    model_name: ModelName = None,
    yes: Yes = False,
    context: Context = None,
    profile: Profile = None,
    region: Region = None,
    as_json: Json = False,
) -> None:
    """Go back to a version that is kept, with no build. Later deploys keep to it.

    Example: sagetext rollback --yes
    """
    from sagetext.account import cdk
    from sagetext.account.deploying import deploy_stacks
    from sagetext.account.failures import one_line
    from sagetext.account.history import choose_version, keeps_versions, kept_versions
    from sagetext.account.pinning import record_in_context
    from sagetext.account.session import open_session
    from sagetext.settings.cdk_context import CONTEXT_FILE
    from sagetext.settings.file import parse_context
    from sagetext.settings.rollback import SHORT, Rollback, rollback_key

    settings = read_settings(context, model_name)
    key = rollback_key(settings.names)
    cdk.require_app(settings.folder)
    if undo:
        if version:
            raise SagetextError("--undo takes no version. Give one or the other.")
        was_pinned = record_in_context(settings.folder, key, None) is not None
        said = "The next deploy follows the settings again." if was_pinned else "Nothing to undo."
        print_json({"name": settings.name, "undone": was_pinned}) if as_json else show(said)
        return
    if not keeps_versions(settings):
        raise SagetextError(
            f"{settings.name} keeps no versions: only the sagetext backend's own endpoints do. "
            "Set `model` back to the earlier weights, and deploy."
        )
    session = open_session(settings, profile=profile, region=region)
    wanted = choose_version(kept_versions(session, settings), version)
    chosen, short = Rollback(wanted.tag, wanted.source, wanted.platform), wanted.tag[:SHORT]
    if problem := chosen.problem(settings):
        raise SagetextError(f"Version {short} {problem}. Change instance_type, or choose another.")
    if not yes:
        confirm(f"Serve version {short} ({one_line(wanted.source)}) as {settings.name}?")
    before = record_in_context(settings.folder, key, chosen.recorded())
    try:
        deploy_stacks(
            session, settings, parse_context(context or []), say, settings.names.own_stacks
        )
    except SagetextError:
        record_in_context(settings.folder, key, before)
        raise
    if as_json:
        print_json({"name": settings.name, "version": wanted.tag})
    else:
        show(f"{chosen.notice(settings)} Commit {CONTEXT_FILE}, so that CI keeps to it too.")
