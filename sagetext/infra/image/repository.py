"""The deployment's own ECR repository."""

from aws_cdk import RemovalPolicy
from aws_cdk import aws_ecr as ecr
from aws_cdk import aws_kms as kms
from constructs import Construct

from sagetext.lifecycle.names import Names


def image_repository(
    scope: Construct, name: str, encryption_key: kms.IKey | None
) -> ecr.Repository:
    return ecr.Repository(
        scope,
        "Repository",
        repository_name=Names(name).repository,
        image_tag_mutability=ecr.TagMutability.IMMUTABLE,
        encryption_key=encryption_key,
        removal_policy=RemovalPolicy.DESTROY,
        empty_on_delete=True,
    )
