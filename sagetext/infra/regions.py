"""Refusing at synthesis what the stack's region lacks, and a deploy would find after the build."""

from aws_cdk import Stack, Token
from constructs import Construct

from sagetext.catalog.regions import SKIP_REGION_CHECK, Feature
from sagetext.contract.errors import SagetextError


def require_in_region(scope: Construct, *features: Feature) -> None:
    region = Stack.of(scope).region
    if Token.is_unresolved(region) or scope.node.try_get_context(SKIP_REGION_CHECK) in (
        True,
        "true",
    ):
        return
    for feature in features:
        if feature.is_missing(region):
            raise SagetextError(
                f"{feature.refusal(region)} If AWS has added it since, pass "
                f"-c {SKIP_REGION_CHECK}=true."
            )
