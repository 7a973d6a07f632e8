"""What SageMaker may do on the endpoint's behalf."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from aws_cdk import Aws, Stack, Token
from aws_cdk import aws_iam as iam
from aws_cdk import aws_kms as kms
from constructs import Construct, IDependable

from sagetext.contract.errors import SagetextError
from sagetext.infra.acknowledgments import acknowledge_wildcard
from sagetext.infra.hosting import Container
from sagetext.infra.logs import log_group_arn

# The account, the region and the domain may be tokens, which hold dots.
_ECR_URI = re.compile(
    r"(?P<account>.+?)\.dkr\.ecr\.(?P<region>\$\{[^}]+\}|[a-z0-9-]+)\.[^/]+/(?P<name>[^:@]+).*"
)
_PULL = ["ecr:BatchCheckLayerAvailability", "ecr:BatchGetImage", "ecr:GetDownloadUrlForLayer"]
_LOG = [
    "logs:CreateLogGroup",
    "logs:CreateLogStream",
    "logs:DescribeLogStreams",
    "logs:PutLogEvents",
]
_NETWORK_INTERFACES = [
    "ec2:CreateNetworkInterface",
    "ec2:CreateNetworkInterfacePermission",
    "ec2:DeleteNetworkInterface",
    "ec2:DeleteNetworkInterfacePermission",
    "ec2:DescribeDhcpOptions",
    "ec2:DescribeNetworkInterfaces",
    "ec2:DescribeSecurityGroups",
    "ec2:DescribeSubnets",
    "ec2:DescribeVpcEndpoints",
    "ec2:DescribeVpcs",
]


class EndpointRole:
    """Grants on a role, for which the model must wait because CreateModel checks them at once."""

    def __init__(self, scope: Construct, role: iam.IRole | None) -> None:
        self._scope = scope
        self.role: iam.IRole = role or iam.Role(
            scope, "Role", assumed_by=iam.ServicePrincipal("sagemaker.amazonaws.com")
        )
        self.dependencies: list[IDependable] = [self.role]

    def allow(
        self,
        actions: Sequence[str],
        resources: Sequence[str],
        why_wild: str = "",
        conditions: Mapping[str, Any] | None = None,
    ) -> None:
        statement = iam.PolicyStatement(actions=actions, resources=resources, conditions=conditions)
        if policy := self.role.add_to_principal_policy(statement).policy_dependable:
            self.dependencies.append(policy)
        for resource in resources if why_wild else ():
            acknowledge_wildcard(self.role, resource, why_wild)

    def allow_start(self, container: Container) -> None:
        if container.image_uri:
            self.allow(["ecr:GetAuthorizationToken"], ["*"], "This action takes no resource.")
            region = Stack.of(self._scope).region
            self.allow(
                _PULL, [container.repository_arn or _repository_arn(container.image_uri, region)]
            )
        if container.model_data:
            bucket, _, key = container.model_data.removeprefix("s3://").partition("/")
            bucket_arn = f"arn:{Aws.PARTITION}:s3:::{bucket}"
            self.allow(["s3:ListBucket"], [bucket_arn])
            if container.data_is_prefix:
                self.allow(["s3:GetObject"], [f"{bucket_arn}/{key}*"], "The model's own files.")
            else:
                self.allow(["s3:GetObject"], [f"{bucket_arn}/{key}"])

    def allow_reporting(self, log_group_names: Sequence[str]) -> None:
        arns = [log_group_arn(self._scope, name) for name in log_group_names]
        self.allow(_LOG, arns, "SageMaker names the streams of the endpoint's own log group.")
        self.allow(["logs:CreateLogGroup"], [arn.removesuffix(":*") for arn in arns])
        self.allow(["cloudwatch:PutMetricData"], ["*"], "This action takes no resource.")

    def allow_key(self, key: kms.IKey, container: Container) -> None:
        reads = ["kms:Decrypt"] if container.model_data else []
        self.allow(["kms:DescribeKey", *reads], [key.key_arn])
        for_aws = {"Bool": {"kms:GrantIsForAWSResource": "true"}}
        self.allow(["kms:CreateGrant"], [key.key_arn], conditions=for_aws)

    def allow_network_interfaces(self) -> None:
        self.allow(
            _NETWORK_INTERFACES, ["*"], "SageMaker makes the interfaces, so none has a name."
        )


def _repository_arn(image_uri: str, region: str) -> str:
    match = _ECR_URI.fullmatch(image_uri)
    if match is None:
        raise SagetextError(
            f"SageMaker pulls only from ECR, and {image_uri!r} names no ECR repository. Give an "
            "ECR URI, or set the Container's repository_arn."
        )
    if match["region"] != region and not Token.is_unresolved(match["region"] + region):
        raise SagetextError(
            f"The image is in {match['region']}, and SageMaker pulls only from {region}, where the "
            "endpoint is. Set image to a copy in that region."
        )
    place = f"{match['region']}:{match['account']}"
    return f"arn:{Aws.PARTITION}:ecr:{place}:repository/{match['name']}"
