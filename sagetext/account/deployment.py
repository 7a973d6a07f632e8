"""Finding a deployment's stacks, URL and keys from its name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sagetext.account.aws.failures import aws_errors, noting, one_line
from sagetext.account.aws.session import Session
from sagetext.contract.errors import SagetextError
from sagetext.lifecycle.access_names import RESTRICTIONS_OUTPUT, token_in_environment
from sagetext.lifecycle.keys import unpack_key_outputs
from sagetext.lifecycle.models import models_among, routed_models, stack_names
from sagetext.lifecycle.names import DEFAULT_KEY, Names, Output, key_id_output
from sagetext.lifecycle.removal.expiry import (
    LiveStack,
    describe_stack,
    describe_stacks,
    stack_owner,
)


@dataclass(frozen=True)
class Deployment:
    """`url` is the stage's, with no slash at the end."""

    name: str
    url: str
    resource: str
    auth: str
    session: Session = field(repr=False)
    outputs: dict[str, str] = field(repr=False)

    @property
    def needs_key(self) -> bool:
        return self.auth in ("key", "bearer")

    @property
    def restrictions(self) -> list[str]:
        return restrictions_in(self.outputs)

    def credential(self, key_name: str | None = None) -> str | None:
        """What a caller sends: a key, or under `jwt` the token in the environment."""
        if self.auth != "jwt":
            return self.api_key(key_name)
        if token := token_in_environment():
            return token
        raise SagetextError(
            f"{self.name} takes tokens from your identity provider. Put one in SAGETEXT_TOKEN."
        )

    @aws_errors()
    def api_key(self, name: str | None = None) -> str | None:
        """The value of the named key; with no name, of the default or the first.

        None where the deployment asks for no key.
        """
        if not self.needs_key:
            return None
        ids = {key: id_ for key, id_ in self.outputs.items() if key.startswith(Output.KEY_ID)}
        key_id = ids.get(key_id_output(name or DEFAULT_KEY))
        if key_id is None and name is None and ids:
            key_id = ids[min(ids)]
        if key_id is None:
            raise SagetextError(
                f"{self.name} has no API key named {name or DEFAULT_KEY!r}. "
                "Use a name from the setting 'keys'."
            )
        return self.session.apigateway.get_api_key(apiKey=key_id, includeValue=True)["value"]


def restrictions_in(outputs: Mapping[str, str]) -> list[str]:
    """The `Restriction`s in the API stack's outputs."""
    return [name for name in outputs.get(RESTRICTIONS_OUTPUT, "").split(",") if name]


@aws_errors()
def find_deployment(session: Session, name: str) -> Deployment:
    stack = describe_stack(session.cloudformation, Names(name).api_stack)
    outputs = stack_outputs(stack) if stack and stack_owner(stack) == name else {}
    if Output.URL not in outputs:
        raise no_deployment(session, name)
    url = outputs[Output.URL].rstrip("/")
    return Deployment(name, url, outputs[Output.RESOURCE], outputs[Output.AUTH], session, outputs)


def no_deployment(session: Session, name: str) -> SagetextError:
    return SagetextError(
        f"There is no deployment {name!r} in {session.place}. `sagetext deploy` makes it, "
        "and `sagetext status --all` looks in every region."
    )


@dataclass(frozen=True)
class Stacks:
    """The stacks that have a deployment's names, by name."""

    ours: dict[str, LiveStack]
    # Somebody else's, which no command may change.
    foreign: dict[str, LiveStack]
    # The main model, and each further one that has a stack.
    models: list[Names]
    # Why a model that the API does not use may be missing from these.
    unlisted: str = ""

    def outputs(self, name: str) -> dict[str, str]:
        """Empty unless the stack is there, and is ours."""
        return stack_outputs(self.ours.get(name))


def find_stacks(session: Session, name: str) -> Stacks:
    """Those of all of the deployment's models, whichever of them `name` names."""
    names, cloudformation, problems = Names(name), session.cloudformation, list[str]()
    known = [*names.own_stacks]
    # A pipeline's role from before there were several models may not list stacks.
    with noting(problems, "The region's stacks could not be listed"):
        known += stack_names(cloudformation)
    if problems:
        routed = routed_models(describe_stack(cloudformation, names.api_stack))
        known += [names.of(model).endpoint_stack for model in routed]
    stacks = Stacks({}, {}, models_among(names, known), "".join(problems))
    for stack_name, stack in describe_stacks(cloudformation, *stacks.models).items():
        # A change set that never ran leaves a stack with no resources, and no tags either.
        empty = stack["StackStatus"] == "REVIEW_IN_PROGRESS"
        ours = empty or stack_owner(stack) == names.deployment
        (stacks.ours if ours else stacks.foreign)[stack_name] = stack
    return stacks


def public_url(outputs: Mapping[str, str]) -> str:
    """Of `/gettext`, from the API stack's outputs: at the domain, where there is one."""
    url = outputs.get(Output.DOMAIN_URL, outputs[Output.URL])
    return f"{url.rstrip('/')}/{outputs[Output.RESOURCE]}"


def stack_outputs(stack: LiveStack | None) -> dict[str, str]:
    outputs = stack.get("Outputs", []) if stack else []
    return unpack_key_outputs({output["OutputKey"]: output["OutputValue"] for output in outputs})


def deployed_properties(session: Session, stack: str, kind: str) -> list[dict[str, Any]]:
    """The properties of the stack's resources of one type."""
    template: Any = session.cloudformation.get_template(StackName=stack)["TemplateBody"]
    resources = template["Resources"].values()
    return [resource["Properties"] for resource in resources if resource["Type"] == kind]


def first_failure(session: Session, stack: LiveStack) -> str:
    """Why the stack's last change failed. The first failure is the cause of the later ones."""
    pages = session.cloudformation.get_paginator("describe_stack_events").paginate(
        StackName=stack["StackId"], PaginationConfig={"MaxItems": 500}
    )
    reason = stack.get("StackStatusReason", "CloudFormation gives no reason.")
    # Newest first, back to the start of that change.
    for event in (event for page in pages for event in page["StackEvents"]):
        status, said = event.get("ResourceStatus", ""), event.get("ResourceStatusReason", "")
        if event.get("LogicalResourceId") == stack["StackName"]:
            if status in ("CREATE_IN_PROGRESS", "UPDATE_IN_PROGRESS", "DELETE_IN_PROGRESS"):
                break
        elif status.endswith("_FAILED") and said and not said.endswith("cancelled"):
            reason = f"{event.get('LogicalResourceId')}: {said}"
    return one_line(reason)


def unprotect_command(session: Session, stack_name: str) -> str:
    return (
        "`aws cloudformation update-termination-protection --no-enable-termination-protection "
        f"--stack-name {stack_name} --region {session.region}`"
    )
