"""Names that are taken, and changes to a live deployment that AWS refuses."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from sagetext.account.aws.endpoints import Endpoint, find_endpoint, scaling_range
from sagetext.account.aws.failures import noting
from sagetext.account.aws.session import Session
from sagetext.account.checks.capacity import needs_codebuild
from sagetext.account.checks.findings import Result, Verdict
from sagetext.account.deployment import (
    deployed_properties,
    restrictions_in,
    stack_outputs,
    unprotect_command,
)
from sagetext.account.releases.change import Change
from sagetext.catalog.backends import capabilities
from sagetext.contract.errors import SagetextError
from sagetext.lifecycle.access_names import Restriction
from sagetext.lifecycle.names import Names, Output
from sagetext.lifecycle.removal.expiry import LiveStack, describe_stack, in_progress, stack_owner
from sagetext.settings import Settings
from sagetext.settings.file import FILE_NAME, environment_tables, load_settings

if TYPE_CHECKING:
    from mypy_boto3_ecr.type_defs import RepositoryTypeDef

_START_OVER = "Run `sagetext teardown`, then deploy. The URL and the keys stay."
_WORKING = ("CREATE_COMPLETE", "UPDATE_COMPLETE", "UPDATE_ROLLBACK_COMPLETE")
# The CDK deletes a stack in one of these states, and makes it anew.
_HOLDS_NOTHING = ("REVIEW_IN_PROGRESS", "ROLLBACK_COMPLETE")


def check_name(change: Change, settings: Settings) -> Iterator[Verdict]:
    session, stacks, names = change.session, change.stacks, settings.names
    ours = _own(stacks.ours, settings)
    live = {name for name, stack in ours.items() if stack["StackStatus"] not in _HOLDS_NOTHING}
    taken = [f"the stack {name}" for name in _own(stacks.foreign, settings)]
    if not settings.existing_endpoint:
        if names.endpoint_stack not in live and find_endpoint(session, names.endpoint):
            taken.append(f"the endpoint {names.endpoint}")
        if names.image_stack not in live and _repository(session, settings):
            taken.append(f"the ECR repository {names.repository}")
    if taken:
        yield (
            Result.FAILED,
            f"Something else has {' and '.join(taken)}. Set another name, or delete what has it.",
        )
    else:
        yield Result.OK, f"{settings.name} is {'this deployment' if live else 'free'}."
    if names.is_main and not ours:
        yield from _former_names(change)


def _former_names(change: Change) -> Iterator[Verdict]:
    """A new name makes a new deployment, and nothing else would tell that the old one bills."""
    path = change.settings.folder / FILE_NAME
    known = {change.settings.name}
    for environment in environment_tables(path) if path.is_file() else ():
        with suppress(SagetextError):
            known.add(load_settings(path, {"env": environment}).name)
    if change.settings.environment:
        known.add(load_settings(path).name)
    others = []
    # A pipeline's role may read only its own deployment's stacks.
    with noting([], "Other deployments"):
        for endpoint in change.endpoints:
            names = Names(endpoint.name.removesuffix("-endpoint"))
            if names.endpoint == endpoint.name and names.name not in known:
                stack = describe_stack(change.session.cloudformation, names.endpoint_stack)
                others += [names.name] if stack and stack_owner(stack) == names.name else []
    if others:
        yield (
            Result.WARNING,
            f"This makes a new deployment beside {', '.join(others)}. If you have renamed one, it "
            "goes on billing until you run `sagetext teardown --all --name` with its old name.",
        )


def check_update(change: Change, settings: Settings) -> Iterator[Verdict]:
    session, own = change.session, _own(change.stacks.ours, settings)
    stacks = {name: stack for name, stack in own.items() if change.deploys(name)}
    verdicts = [
        (Result.FAILED, fault) for stack in stacks.values() if (fault := _stuck(session, stack))
    ]
    working = {name for name, stack in stacks.items() if stack["StackStatus"] in _WORKING}
    if settings.names.endpoint_stack in working:
        verdicts += _endpoint_update(change, settings)
    if settings.names.image_stack in working:
        verdicts += _key_change(session, settings)
    if {settings.names.image_stack, settings.names.endpoint_stack} <= working:
        verdicts += _artifact_loss(session, settings)
    if settings.names.api_stack in working:
        verdicts += _outdated_methods(session, settings, stacks[settings.names.api_stack])
        verdicts += _made_public(settings, stacks[settings.names.api_stack])
    if stacks:
        yield from verdicts or [(Result.OK, "Nothing is known that AWS would refuse.")]


def _own(stacks: dict[str, LiveStack], settings: Settings) -> dict[str, LiveStack]:
    """The shared stacks are checked once, with the main model's."""
    names = settings.names
    wanted = names.stacks if names.is_main else names.own_stacks
    return {name: stack for name, stack in stacks.items() if name in wanted}


def _stuck(session: Session, stack: LiveStack) -> str | None:
    name, status = stack["StackName"], stack["StackStatus"]
    if in_progress(stack):
        return f"{name} is {status}. Wait until `sagetext status` shows that it has finished."
    if status == "UPDATE_ROLLBACK_FAILED":
        return (
            f"{name} is {status}. Run `aws cloudformation continue-update-rollback --stack-name "
            f"{name} --region {session.region}`."
        )
    if status == "ROLLBACK_COMPLETE" and stack.get("EnableTerminationProtection"):
        return (
            f"{name} failed to be made, and its protection keeps the CDK from replacing it. Run "
            f"{unprotect_command(session, name)}."
        )
    if status == "DELETE_FAILED":
        everything = "" if "-Endpoint" in name else " --all"
        return f"{name} is {status}. Run `sagetext teardown{everything}`, then deploy."
    return None


def _endpoint_update(change: Change, settings: Settings) -> Iterator[Verdict]:
    session, name = change.session, settings.names.endpoint
    endpoint = find_endpoint(session, name)
    if settings.existing_endpoint:
        yield Result.WARNING, f"This deploy deletes {name}, which existing_endpoint replaces."
    elif stack := change.lost_stack(settings.names):
        hosted = endpoint and endpoint.has_components
        lost = f"{name}{', or its component,' if hosted else ''} was deleted outside its stack"
        if stack.get("EnableTerminationProtection"):
            command = unprotect_command(session, stack["StackName"])
            yield Result.FAILED, f"{lost}, which must be replaced but is protected. Run {command}."
        else:
            yield Result.WARNING, f"{lost}. `sagetext deploy` replaces the stack, to bring it back."
    elif endpoint and endpoint.status == "Failed":
        yield Result.FAILED, f"{name} has failed, and can only be deleted. {_START_OVER}"
    elif endpoint:
        yield from _hosting_change(session, settings, endpoint)


def _hosting_change(session: Session, settings: Settings, endpoint: Endpoint) -> Iterator[Verdict]:
    hosting = settings.hosting
    other_type = endpoint.capacity.keys() != {each.instance.name for each in hosting.choices}
    if not hosting.has_instances and other_type:
        yield (
            Result.FAILED,
            f"SageMaker cannot make an endpoint {settings.instance_type}. {_START_OVER}",
        )
    elif other_type and endpoint.has_components:
        # Turning its autoscaling off would change how it is hosted, which needs a teardown too.
        yield (
            Result.FAILED,
            f"SageMaker cannot change the instance type while autoscaling is on. {_START_OVER}",
        )
    elif other_type and scaling_range(session, settings.names):
        yield (
            Result.FAILED,
            "SageMaker cannot change the instance type while autoscaling is on. Deploy the old "
            "type with min_instances equal to max_instances first. Or run `sagetext teardown`, "
            "then deploy.",
        )
    if hosting.has_instances and endpoint.has_components != hosting.uses_component:
        yield (
            Result.WARNING,
            "Going to or from min_instances = 0 changes how the model is hosted, which SageMaker "
            "may refuse. If it does, run `sagetext teardown`, then deploy.",
        )


def _key_change(session: Session, settings: Settings) -> Iterator[Verdict]:
    repository = _repository(session, settings)
    if repository and repository.get("encryptionConfiguration", {}).get("kmsKey") != (
        settings.kms_key
    ):
        yield (
            Result.FAILED,
            "ECR cannot change a repository's key. Put kms_key back, or run `sagetext teardown "
            "--all` first, which also changes the URL.",
        )


def _artifact_loss(session: Session, settings: Settings) -> Iterator[Verdict]:
    if settings.existing_endpoint or not capabilities(settings.backend).own_server:
        return
    names = settings.names
    models = deployed_properties(session, names.endpoint_stack, "AWS::SageMaker::Model")
    if any("ModelDataUrl" in model.get("PrimaryContainer", {}) for model in models):
        yield (
            Result.FAILED,
            f"This change of backend deletes the model archive that {names.endpoint} runs, before "
            f"it is updated. It could then not replace an instance. {_START_OVER}",
        )


def _outdated_methods(session: Session, settings: Settings, stack: LiveStack) -> Iterator[Verdict]:
    """A stage keeps the methods that an update deletes, as they were, until the next update."""
    methods = deployed_properties(session, stack["StackName"], "AWS::ApiGateway::Method")
    posts = [method["Integration"] for method in methods if method["HttpMethod"] == "POST"]
    if len(posts) <= 1:
        return
    deployed = (
        stack_outputs(stack).get(Output.AUTH),
        posts[0].get("ResponseTransferMode") == "STREAM",
        posts[0].get("TimeoutInMillis"),
    )
    if deployed != (settings.auth, settings.streams, settings.timeout.total_seconds() * 1000):
        yield (
            Result.FAILED,
            "This deploy replaces the API's routes, and the old ones would keep their auth, "
            "streaming and timeout. Deploy once with those three as they were, then change them.",
        )


def _made_public(settings: Settings, stack: LiveStack) -> Iterator[Verdict]:
    is_private = Restriction.PRIVATE in restrictions_in(stack_outputs(stack))
    if is_private and "vpc_endpoints" not in settings.model_fields_set:
        yield (
            Result.FAILED,
            "The API is private, and the settings no longer have vpc_endpoints. CloudFormation "
            "would keep its policy, which would refuse everybody. To make the API public, set "
            "vpc_endpoints = [].",
        )


def _repository(session: Session, settings: Settings) -> "RepositoryTypeDef | None":
    """None too where the settings make no image stack, and so no repository."""
    backend = capabilities(settings.backend)
    if not (backend.own_server or backend.keeps_checkpoints or needs_codebuild(settings)):
        return None
    try:
        found = session.ecr.describe_repositories(repositoryNames=[settings.names.repository])
    except session.ecr.exceptions.RepositoryNotFoundException:
        return None
    return found["repositories"][0]
