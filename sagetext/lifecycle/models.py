"""Which models a deployment has: in its stacks, and in the API's routing."""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from sagetext.contract.attributes import MAIN_MODEL
from sagetext.lifecycle.names import Names, Output
from sagetext.lifecycle.removal.expiry import LiveStack, in_progress

if TYPE_CHECKING:
    from mypy_boto3_cloudformation import CloudFormationClient


class Routed(NamedTuple):
    """One model, as the API stack's output describes it."""

    traffic: int
    # The backend, and how it is hosted. The proxy's calls depend on both.
    protocol: str
    # For a guest, the model on whose endpoint it runs.
    host: str | None = None


def recorded(models: Mapping[str, Routed]) -> dict[str, Routed]:
    """An output has no room for hundreds of names, so it leaves out a guest that has no share."""
    return {name: each for name, each in models.items() if each.traffic or not each.host}


def describe_routing(models: Mapping[str, Routed]) -> str:
    described = {name: each if each.host else each[:2] for name, each in recorded(models).items()}
    return json.dumps(described, separators=(",", ":"))


def routed_models(api_stack: LiveStack | None) -> dict[str, Routed]:
    """Empty where there is no API, or it is from before it could have several models."""
    routing = json.loads(_output(api_stack, Output.MODELS) or "{}")
    return {model: Routed(*described) for model, described in routing.items()}


def unwanted_stacks(
    names: Names,
    api_stack: LiveStack | None,
    wanted: Collection[str],
    unhosted: Collection[str],
) -> tuple[str, ...]:
    """Those of one model's stacks that neither the settings nor the API needs, endpoint first.

    `wanted` has the further models that are not guests, and `unhosted` each model that has an
    `existing_endpoint`. The CDK leaves a stack alone once it has left the app.
    """
    # Its outputs may not say what it will call once the change has ended or rolled back.
    if api_stack and in_progress(api_stack):
        return ()
    called = json.loads(_output(api_stack, Output.ENDPOINTS) or "[]")
    if names.endpoint in called:
        return ()
    routed = routed_models(api_stack).get(names.model)
    if not (names.is_main or names.model in wanted or (routed and not routed.host)):
        return names.own_stacks[::-1]
    # The image stays, with the versions that the model may go back to.
    return (names.endpoint_stack,) if called and names.model in unhosted else ()


def _output(stack: LiveStack | None, key: Output) -> str | None:
    outputs = stack.get("Outputs", []) if stack else []
    return next((each["OutputValue"] for each in outputs if each["OutputKey"] == key), None)


def stack_names(cloudformation: "CloudFormationClient") -> list[str]:
    """Every stack in the region. The CDK forgets one that has left the app, so it must be found."""
    known = cloudformation.meta.service_model.shape_for("StackStatus").metadata["enum"]
    pages = cloudformation.get_paginator("list_stacks").paginate(
        StackStatusFilter=[status for status in known if status != "DELETE_COMPLETE"]
    )
    return [stack["StackName"] for page in pages for stack in page["StackSummaries"]]


def models_among(names: Names, stacks: Iterable[str]) -> list[Names]:
    """The main model, and then each further one that has one of these stacks."""
    further = {names.model_of_stack(stack) for stack in stacks} - {None, MAIN_MODEL}
    return [names.of(str(model)) for model in (MAIN_MODEL, *sorted(map(str, further)))]
