"""A grant of exactly the actions named, where the CDK's own would give more."""

from collections.abc import Sequence
from typing import cast

from aws_cdk import Stack
from aws_cdk import aws_iam as iam
from aws_cdk import aws_kms as kms
from aws_cdk import aws_lambda as lambda_
from constructs import IConstruct

from sagetext.infra.acknowledgments import acknowledge_wildcard


def allow(
    grantee: iam.IGrantable, actions: Sequence[str], *resources: str, why_wild: str = ""
) -> None:
    """`why_wild` is the reason, for cdk-nag, that some of the resources hold a wildcard."""
    statement = iam.PolicyStatement(actions=actions, resources=list(resources))
    grantee.grant_principal.add_to_principal_policy(statement)
    for resource in resources if why_wild else ():
        if "*" in resource:
            acknowledge_wildcard(cast(IConstruct, grantee.grant_principal), resource, why_wild)


def own_arn(scope: IConstruct, service: str, resource: str) -> str:
    """In the stack's account and region."""
    return Stack.of(scope).format_arn(service=service, resource=resource)


def allow_key_through(service: str, grantee: iam.IGrantable, key: kms.IKey, *actions: str) -> None:
    """The key may be used only by that service, on the grantee's behalf."""
    grantee.grant_principal.add_to_principal_policy(
        iam.PolicyStatement(
            actions=list(actions),
            resources=[key.key_arn],
            conditions={"StringLike": {"kms:ViaService": f"{service}.*"}},
        )
    )


def allow_on_stacks(function: lambda_.Function, actions: Sequence[str], *stacks: str) -> None:
    arns = [own_arn(function, "cloudformation", f"stack/{name}/*") for name in stacks]
    allow(function, actions, *arns, why_wild="One named stack's ARN ends in a random id.")


def allow_everywhere(grantee: iam.IGrantable, action: str) -> None:
    allow(grantee, [action], "*", why_wild=f"{action} takes no resource.")
