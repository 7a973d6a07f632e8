"""An endpoint as its callers know it: by name, so that no stack has to export anything."""

import re
from dataclasses import dataclass
from urllib.parse import quote

from aws_cdk import Aws, Token
from aws_cdk import aws_iam as iam

from sagetext.contract.errors import SagetextError
from sagetext.settings.values import NAME


@dataclass(frozen=True, kw_only=True)
class EndpointTarget:
    """An endpoint in the caller's own account and region, ours or not."""

    endpoint_name: str
    component_name: str | None = None
    """The inference component to call, where the endpoint hosts components."""
    backend: str = "sagetext"
    """Whose protocol the endpoint speaks."""
    streams: bool = True
    """False where it cannot answer InvokeEndpointWithResponseStream."""
    variant_name: str | None = None
    """Used only to find the endpoint's metrics. By default, the dashboard searches for them."""

    def grant_invoke(self, grantee: iam.IGrantable) -> iam.Grant:
        """Allow plain and streamed invocations."""
        # IAM defines an action for streaming, though the API reference names only the first.
        actions = ["sagemaker:InvokeEndpoint", "sagemaker:InvokeEndpointWithResponseStream"]
        return self._grant(grantee, actions)

    def grant_describe(self, grantee: iam.IGrantable) -> iam.Grant:
        """Allow asking whether it is in service."""
        component = ["sagemaker:DescribeInferenceComponent"] if self.component_name else []
        return self._grant(grantee, ["sagemaker:DescribeEndpoint", *component])

    @property
    def dimensions(self) -> dict[str, str]:
        """Under which SageMaker publishes its invocation metrics."""
        if self.component_name:
            return {"InferenceComponentName": self.component_name}
        variant = {"VariantName": self.variant_name} if self.variant_name else {}
        return {"EndpointName": self.endpoint_name, **variant}

    def _grant(self, grantee: iam.IGrantable, actions: list[str]) -> iam.Grant:
        named = {"endpoint": self.endpoint_name, "inference-component": self.component_name}
        # SageMaker lower-cases a name in some ARNs and not in others.
        arns = {
            f"arn:{Aws.PARTITION}:sagemaker:{Aws.REGION}:{Aws.ACCOUNT_ID}:{kind}/{spelling}": None
            for kind, name in named.items()
            if name
            for spelling in ([name] if Token.is_unresolved(name) else [name, name.lower()])
        }
        return iam.Grant.add_to_principal(
            grantee=grantee, actions=actions, resource_arns=list(arns)
        )


def template_text(text: str) -> str:
    """Percent-encoded, so that CloudFormation cannot read part of a path as a dynamic reference."""
    return quote(text, safe="/\\:@?=%+~ ")


def check_name(name: str) -> None:
    """A deployment's name, or `DEPLOYMENT/MODEL`, goes into resource names, log groups and ARNs."""
    if not all(re.fullmatch(NAME, part) for part in name.split("/", 1)):
        raise SagetextError(
            f"The name {name!r} will not do. Use up to 40 lower-case letters, digits and single "
            "hyphens, starting with a letter."
        )
