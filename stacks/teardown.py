"""Deployed first, so that no endpoint ever bills with nothing to delete it."""

from datetime import timedelta

from aws_cdk import CfnOutput, Duration
from constructs import Construct

from sagetext.infra.logs import encrypt_log_groups
from sagetext.infra.teardown import EndpointTeardown
from sagetext.lifecycle.expiry import format_lifetime
from sagetext.lifecycle.names import Output
from sagetext.settings import Settings
from stacks.base import DeploymentStack


class TeardownStack(DeploymentStack):
    def __init__(self, scope: Construct, settings: Settings) -> None:
        super().__init__(
            scope,
            settings.names.teardown_stack,
            settings,
            description=f"sagetext: deletes the endpoint of {settings.name} when it is due",
        )
        EndpointTeardown(
            self,
            "Teardown",
            name=settings.name,
            expires_after=_duration(settings.expires_after),
            idle_after=_duration(settings.idle_after),
            notify_email=settings.notify_email,
            log_retention=self.log_retention,
        )
        encrypt_log_groups(self, self.encryption_key)
        CfnOutput(self, Output.EXPIRES_AFTER, value=format_lifetime(settings.expires_after))
        CfnOutput(self, Output.IDLE_AFTER, value=format_lifetime(settings.idle_after))


def _duration(lifetime: timedelta | None) -> Duration | None:
    return Duration.seconds(int(lifetime.total_seconds())) if lifetime else None
