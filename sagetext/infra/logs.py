"""Retention and encryption of logs, including the groups that SageMaker makes for itself."""

from collections.abc import Sequence
from typing import Any

from aws_cdk import ArnFormat, CustomResource, Duration, Stack
from aws_cdk import aws_iam as iam
from aws_cdk import aws_kms as kms
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_logs as logs
from aws_cdk.aws_logs import RetentionDays
from constructs import Construct, IConstruct

from sagetext.infra.acknowledgments import acknowledge_wildcard
from sagetext.infra.functions import python_function
from sagetext.infra.grants import allow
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


def keep_logs(
    function: lambda_.Function,
    log_group_names: Sequence[str],
    retention: RetentionDays,
    encryption_key: kms.IKey | None,
) -> dict[str, Any]:
    """Makes the grants, and returns the properties that `set_retention` reads."""
    actions = ["logs:CreateLogGroup", "logs:PutRetentionPolicy", "logs:DeleteRetentionPolicy"]
    actions += ["logs:AssociateKmsKey"] if encryption_key else []
    for name in log_group_names:
        arn = log_group_arn(function, name)
        # AWS's documents give a group's ARN both with that ending and without.
        allow(function, actions, arn.removesuffix(":*"), arn)
        scope = function.role or function
        acknowledge_wildcard(scope, arn, "CloudWatch ends one named group's ARN in :*.")
    if encryption_key:
        encryption_key.grant(function, "kms:DescribeKey")
        allow_log_key(function, encryption_key)
    days = {value: days for days, value in RETENTION.items()}.get(retention)
    return {
        "LogGroupNames": list(log_group_names),
        **({"Days": days} if days else {}),
        **({"KeyArn": encryption_key.key_arn} if encryption_key else {}),
    }


def allow_log_key(grantee: iam.IGrantable, key: kms.IKey) -> None:
    """Whoever writes or reads an encrypted log group needs its key too."""
    grantee.grant_principal.add_to_principal_policy(
        iam.PolicyStatement(
            actions=_LOG_KEY_ACTIONS,
            resources=[key.key_arn],
            conditions={"StringLike": {"kms:ViaService": "logs.*"}},
        )
    )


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


class ServiceLogRetention(Construct):
    """Makes log groups expire without owning them.

    A declared group would fail the deploy where one is left over, and a rollback would delete it
    along with the only record of why the container did not start.

    `delay_deletion` makes the deletion of `resource` take that long, which keeps whatever it
    depends on in place.
    """

    def __init__(
        self,
        scope: Construct,
        id: str,
        *,
        names: Names,
        log_group_names: Sequence[str],
        retention: RetentionDays,
        encryption_key: kms.IKey | None,
        delay_deletion: Duration | None = None,
    ) -> None:
        super().__init__(scope, id)
        delay = delay_deletion or Duration.minutes(0)
        function = python_function(
            self,
            "Function",
            handler="log_retention.py",
            description=f"Sets the retention of the logs of {names.endpoint}",
            log_group_name=f"{names.log_group_prefix}log-retention",
            log_retention=retention,
            timeout=Duration.minutes(2).plus(delay),
        )
        properties = keep_logs(function, log_group_names, retention, encryption_key)
        if delay_deletion:
            properties["DeleteAfterSeconds"] = delay_deletion.to_seconds()
        self.resource = CustomResource(
            self,
            "Resource",
            resource_type="Custom::SagetextLogRetention",
            service_token=function.function_arn,
            # The default is an hour, for which a function that cannot start would hold the stack.
            service_timeout=Duration.minutes(5).plus(delay),
            properties=properties,
        )
        encrypt_log_groups(self, encryption_key)
