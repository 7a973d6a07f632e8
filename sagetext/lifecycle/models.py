"""Which models a deployment has: in its stacks, and in the API's routing."""

import json
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from sagetext.contract.attributes import MAIN_MODEL
from sagetext.lifecycle.names import Names, Output

if TYPE_CHECKING:
    from mypy_boto3_cloudformation import CloudFormationClient
    from mypy_boto3_cloudformation.type_defs import StackTypeDef


class Routed(NamedTuple):
    """One model, as the API stack's output describes it."""

    traffic: int
    # The backend, and how it is hosted. The proxy's calls depend on both.
    protocol: str


def describe_routing(models: Mapping[str, Routed]) -> str:
    return json.dumps(models, separators=(",", ":"))


def routed_models(api_stack: "StackTypeDef | None") -> dict[str, Routed]:
    """Empty where there is no API, or it is from before it could have several models."""
    outputs = api_stack.get("Outputs", []) if api_stack else []
    text = next((o["OutputValue"] for o in outputs if o["OutputKey"] == Output.MODELS), "{}")
    return {model: Routed(*described) for model, described in json.loads(text).items()}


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
