"""From the settings file and the CDK's context to a cloud assembly."""

import sys
from pathlib import Path

from aws_cdk import App
from pydantic import TypeAdapter, ValidationError

from sagetext.account.pricing import cost_sentence
from sagetext.contract.errors import SagetextError
from sagetext.settings import Settings
from sagetext.settings.file import load_settings
from stacks.deployment import add_deployment, add_placeholders

# The CLI lists here the stacks that it will deploy, show or compare. For `cdk destroy`,
# `cdk bootstrap` and `cdk list`, the list is empty.
_STACKS_IN_USE = "aws:cdk:bundling-stacks"


def synthesize(path: Path, *, account: str | None, region: str | None) -> None:
    """`account` and `region` are those of the caller's credentials, where there are any."""
    app = App(auto_synth=False)
    context = app.node.get_all_context()
    if _wants_ci(context.get("ci", False)):
        from stacks.ci import add_ci

        add_ci(app, path, context)
        app.synth()
        return

    settings = _placed(load_settings(path, context), account, region)
    names_only = context.get(_STACKS_IN_USE) == []
    try:
        add_deployment(app, settings)
    except SagetextError as error:
        if not names_only:
            raise
        # A model folder that has gone must not keep anybody from stopping the bill.
        app = App(auto_synth=False)
        add_placeholders(app, settings, str(error))
    app.synth()
    if not names_only and not settings.existing_endpoint:
        print(f"{settings.name}: {cost_sentence(settings, None)}", file=sys.stderr)


def _wants_ci(value: object) -> bool:
    """A misspelt answer must not deploy an endpoint in place of the pipeline's roles."""
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise SagetextError(f"-c ci={value!r} will not do. Write -c ci=true.") from None


def _placed(settings: Settings, account: str | None, region: str | None) -> Settings:
    """The settings with their region filled in. Refuses credentials for anywhere else."""
    if account and settings.account and account != settings.account:
        raise SagetextError(
            f"Setting 'account' is {settings.account}, but these credentials are for {account}. "
            "Choose the right ones with --profile."
        )
    # With no credentials the CLI makes up a region, and nothing can be deployed anyway.
    if account and region and settings.region and region != settings.region:
        raise SagetextError(
            f"Setting 'region' is {settings.region}, but these credentials are set up for "
            f"{region}. Set AWS_REGION={settings.region}, or choose others with --profile."
        )
    return settings.model_copy(update={"region": settings.region or region})
