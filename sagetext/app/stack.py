"""What every stack of a deployment has in common."""

from aws_cdk import DefaultStackSynthesizer, Environment, PermissionsBoundary, Stack, Tags
from aws_cdk import aws_kms as kms
from constructs import Construct

from sagetext.infra.logs import RETENTION
from sagetext.lifecycle.names import DEPLOYMENT_TAG, upload_prefix
from sagetext.settings import Settings


class BaseStack(Stack):
    """A stack with the deployment's account, region, tags, permissions boundary and protection."""

    def __init__(
        self,
        scope: Construct,
        stack_name: str,
        settings: Settings,
        *,
        description: str | None = None,
    ) -> None:
        tags = settings.tags | {DEPLOYMENT_TAG: settings.names.deployment}
        super().__init__(
            scope,
            stack_name,
            description=description,
            env=Environment(account=settings.account, region=settings.region),
            synthesizer=DefaultStackSynthesizer(
                bucket_prefix=upload_prefix(settings.names.deployment)
            ),
            tags=tags,
            permissions_boundary=_boundary(settings.permissions_boundary),
            termination_protection=settings.termination_protection,
        )
        # CloudFormation propagates stack tags to only some resource types, so tag each resource.
        for key, value in tags.items():
            Tags.of(self).add(key, value)
        self.log_retention = RETENTION[settings.log_retention_days]
        self.encryption_key = (
            kms.Key.from_key_arn(self, "EncryptionKey", settings.kms_key)
            if settings.kms_key
            else None
        )


def _boundary(policy: str | None) -> PermissionsBoundary | None:
    if policy is None:
        return None
    if policy.startswith("arn:"):
        return PermissionsBoundary.from_arn(policy)
    return PermissionsBoundary.from_name(policy)
