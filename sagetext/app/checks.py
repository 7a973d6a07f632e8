"""The checks and warnings of synthesis, beyond those of the settings themselves."""

import contextlib
from collections.abc import Iterator

from aws_cdk import Annotations, Stack

from sagetext.catalog.backends import capabilities
from sagetext.contract.errors import SagetextError
from sagetext.models.fetch import local_model
from sagetext.models.generation_config import SavedDefaults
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
        "certificate": settings.certificate,
    }
    for key, arn in arns.items():
        if arn and settings.region and (region := arn.split(":")[3]) != settings.region:
            raise SagetextError(
                f"Setting {key!r} is in {region}, and AWS takes only one in {settings.region}, "
                "where the deployment is. Name one there."
            )


def warn_of_blocked_expiry(teardown: Stack, settings: Settings) -> None:
    if settings.existing_endpoint and (settings.expires_after or settings.idle_after):
        Annotations.of(teardown).add_warning_v2(
            "sagetext:existing_endpoint",
            "existing_endpoint is set, so expires_after and idle_after will not delete the "
            "endpoint. They delete only those that sagetext made.",
        )


def report_saved_defaults(endpoint: Stack, settings: Settings) -> None:
    """Only for a model on this machine, since synthesis downloads nothing."""
    backend = capabilities(settings.backend)
    if settings.prebuilt or backend.includes_weights:
        return
    source = settings.optional_source
    try:
        files = source and local_model(source, settings.task)
    except SagetextError:
        # The backend has accepted it, so it is a Triton repository, and not a checkpoint.
        if backend.takes_model_repository:
            return
        raise
    if files:
        applied, warning = settings.notes_on_defaults(SavedDefaults.read(files.folder))
        if applied:
            Annotations.of(endpoint).add_info(applied)
        if warning:
            Annotations.of(endpoint).add_warning_v2("sagetext:saved-defaults", warning)


@contextlib.contextmanager
def naming_the_model(settings: Settings) -> Iterator[None]:
    try:
        yield
    except SagetextError as error:
        if settings.names.is_main:
            raise
        raise SagetextError(f"models.{settings.names.model}: {error}") from None
