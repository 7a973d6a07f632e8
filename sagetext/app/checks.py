"""Checks of the settings that only synthesis can make, because they depend on the credentials."""

from aws_cdk import Annotations, Stack

from sagetext.contract.errors import SagetextError
from sagetext.settings import Settings


def check_credentials(settings: Settings, account: str | None, region: str | None) -> None:
    """Refuses credentials for another account or region than the settings name."""
    if account and settings.account and account != settings.account:
        raise SagetextError(
            f"Setting 'account' is {settings.account}, but these credentials are for {account}. "
            "Choose the right ones with --profile."
        )
    # With no credentials the CDK falls back to a default region, and cannot deploy anyway.
    if account and region and settings.region and region != settings.region:
        raise SagetextError(
            f"Setting 'region' is {settings.region}, but these credentials are set up for "
            f"{region}. Set AWS_REGION={settings.region}, or choose others with --profile."
        )


def check_arn_regions(settings: Settings) -> None:
    arns = {
        "kms_key": settings.kms_key,
        "web_adapter_layer": settings.web_adapter_layer,
    }
    for key, arn in arns.items():
        if arn and settings.region and (region := arn.split(":")[3]) != settings.region:
            raise SagetextError(
                f"Setting {key!r} is in {region}, and AWS takes only one in {settings.region}, "
                "where the deployment is. Name one there."
            )


def warn_of_blocked_expiry(teardown: Stack, settings: Settings) -> None:
    if not (settings.expires_after or settings.idle_after):
        return
    for key in ("termination_protection", "existing_endpoint"):
        if getattr(settings, key):
            Annotations.of(teardown).add_warning_v2(
                f"sagetext:{key}",
                f"{key} is set, so expires_after and idle_after will not delete the endpoint.",
            )
