"""Retention and encryption of logs, including the groups that SageMaker makes for itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from aws_cdk import ArnFormat, RemovalPolicy, Stack
from aws_cdk import aws_iam as iam
from aws_cdk import aws_kms as kms
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_logs as logs
from aws_cdk.aws_logs import RetentionDays
from constructs import Construct, IConstruct

from sagetext.infra.grants import allow, allow_key_through
from sagetext.lifecycle.names import Names
from sagetext.settings.values import LOG_RETENTION_DAYS

# Both are in ascending order, and the enum ends with INFINITE.
RETENTION = dict(zip(LOG_RETENTION_DAYS, RetentionDays, strict=False))
_LOG_KEY_ACTIONS = [
    "kms:Decrypt",
    "kms:DescribeKey",
    "kms:Encrypt",
    "kms:GenerateDataKey",
    "kms:ReEncryptFrom",
    "kms:ReEncryptTo",
]


def log_group_arn(scope: IConstruct, name: str) -> str:
    """The group and its streams."""
    return Stack.of(scope).format_arn(
        service="logs",
        resource="log-group",
        resource_name=f"{name}:*",
        arn_format=ArnFormat.COLON_RESOURCE_NAME,
    )


@dataclass(frozen=True)
class Logs:
    """Whose logs a construct writes, how long they are kept, and the key for those of services."""

    names: Names
    retention: RetentionDays
    key: kms.IKey | None = None

    def group(self, scope: Construct, id: str, purpose: str) -> logs.LogGroup:
        """One that goes with its stack. `encrypt_log_groups` puts it under a key."""
        return logs.LogGroup(
            scope,
            id,
            log_group_name=f"{self.names.log_group_prefix}{purpose}",
            retention=self.retention,
            removal_policy=RemovalPolicy.DESTROY,
        )

    def keep(self, function: lambda_.Function, log_group_names: Sequence[str]) -> dict[str, Any]:
        """Makes the grants, and returns the properties that `set_retention` reads."""
        actions = ["logs:CreateLogGroup", "logs:PutRetentionPolicy", "logs:DeleteRetentionPolicy"]
        actions += ["logs:AssociateKmsKey"] if self.key else []
        for name in log_group_names:
            arn = log_group_arn(function, name)
            # AWS's documents give a group's ARN both with that ending and without.
            reason = "CloudWatch ends one named group's ARN in :*."
            allow(function, actions, arn.removesuffix(":*"), arn, why_wild=reason)
        if self.key:
            self.key.grant(function, "kms:DescribeKey")
            allow_log_key(function, self.key)
        days = {value: days for days, value in RETENTION.items()}.get(self.retention)
        return {
            "LogGroupNames": list(log_group_names),
            **({"Days": days} if days else {}),
            **({"KeyArn": self.key.key_arn} if self.key else {}),
        }


def allow_log_key(grantee: iam.IGrantable, key: kms.IKey) -> None:
    """Whoever writes or reads an encrypted log group needs its key too."""
    allow_key_through("logs", grantee, key, *_LOG_KEY_ACTIONS)


def encrypt_log_groups(scope: IConstruct, key: kms.IKey | None) -> None:
    """Put every log group declared so far under `key`, and let every role so far write to them.

    The key's own policy must admit CloudWatch Logs.
    """
    if key is None:
        return
    for child in scope.node.find_all():
        if isinstance(child, logs.CfnLogGroup):
            child.kms_key_id = key.key_arn
        elif isinstance(child, iam.Role):
            allow_log_key(child, key)
