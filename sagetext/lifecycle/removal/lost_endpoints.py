"""Noticing an endpoint that was deleted outside its stack, which CloudFormation never does."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from botocore.exceptions import ClientError

from sagetext.lifecycle.names import Names, Output
from sagetext.lifecycle.removal.expiry import LiveStack, in_progress, stack_owner

if TYPE_CHECKING:
    from mypy_boto3_sagemaker import SageMakerClient

# SageMaker's states in which an endpoint or a component is on its way to another.
IN_TRANSIT = ("Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting")

_Reply = TypeVar("_Reply")


def endpoint_is_lost(sagemaker: "SageMakerClient", names: Names, stack: LiveStack) -> bool:
    """Whether the endpoint stack has outlived its endpoint, or that endpoint's component.

    No deploy brings either back until the stack has been deleted. Raises where SageMaker cannot
    say.
    """
    # Only a stack of ours with this output is known to have made an endpoint of this name.
    made_it = any(each["OutputKey"] == Output.INSTANCE_TYPE for each in stack.get("Outputs", []))
    if in_progress(stack) or not made_it or stack_owner(stack) != names.deployment:
        return False
    endpoint = unless_missing(sagemaker.describe_endpoint, EndpointName=names.endpoint)
    if endpoint is None or endpoint["EndpointStatus"] == "Deleting":
        return True
    variants = endpoint.get("ProductionVariants", [])
    scaling = (variant.get("ManagedInstanceScaling", {}) for variant in variants)
    # Of our endpoints, only one that hosts a component has this scaling.
    if not any(each.get("Status") == "ENABLED" for each in scaling):
        return False
    describe = sagemaker.describe_inference_component
    component = unless_missing(describe, InferenceComponentName=names.component)
    return component is None or component["InferenceComponentStatus"] == "Deleting"


def unless_missing(call: Callable[..., _Reply], **names: str) -> _Reply | None:
    """The reply to one of SageMaker's calls, or None where it has nothing of that name."""
    try:
        return call(**names)
    except ClientError as error:
        said = error.response.get("Error", {})
        # SageMaker documents ResourceNotFound, and in practice sends a ValidationException.
        if said.get("Code") == "ResourceNotFound" or "Could not find" in said.get("Message", ""):
            return None
        raise
