"""Whether the account's quotas leave room for the endpoint, and for its build."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from urllib.parse import unquote

from sagetext.account import quotas
from sagetext.account.checks.findings import Result, Verdict
from sagetext.account.deployment import find_stacks, stack_outputs
from sagetext.account.endpoints import Endpoint, list_endpoints
from sagetext.account.failures import noting
from sagetext.account.pinning import deployed_source, loads_from_hub, public_hub_model
from sagetext.account.session import Session
from sagetext.catalog.backends import capabilities
from sagetext.catalog.instances import SERVERLESS
from sagetext.lifecycle.names import Output
from sagetext.settings import Settings
from sagetext.settings.rollback import Rollback

# What a new account is reported to get. Service Quotas has no entry by which to check it.
_USUAL_SERVERLESS_MEMORY = 3072


def check_instance_quota(
    session: Session, settings: Settings, models: Sequence[Settings] = ()
) -> Iterator[Verdict]:
    """`models` are all of the deployment's, which this deploy starts too."""
    if settings.existing_endpoint:
        return
    endpoints, unknown = [], list[str]()
    # A quota of 0 is worth knowing of, even where its use cannot be seen.
    with noting(unknown, "What other endpoints use is not counted"):
        endpoints = [each for each in list_endpoints(session) if each.status != "Failed"]
    yield from ((Result.UNKNOWN, reason) for reason in unknown)
    ours = next((each for each in endpoints if each.name == settings.names.endpoint), None)
    others = [each.capacity for each in endpoints if each is not ours]
    existing = {settings.names.endpoint, *(each.name for each in endpoints)}
    others += [
        _planned(model)
        for model in models
        if model.names.endpoint not in existing and not model.existing_endpoint
    ]
    if settings.instance.serverless:
        yield from _serverless(session, settings, others)
        return

    kind, first = settings.instance_type, max(settings.min_instances, 1)
    certain = ours is not None and _endpoint_changes(session, settings, ours)
    old = ours.instances if ours else {}
    if 0 < settings.min_instances < settings.max_instances:
        # An update of an autoscaled endpoint starts as many instances as are running now.
        first = max(first, sum(old.values()))
    room = {
        f"{kind} for endpoint usage": (
            sum(each.get(kind, 0) for each in others),
            old.get(kind, 0),
        ),
        quotas.ALL_INSTANCES: (
            sum(n for each in others for type_, n in each.items() if type_ != SERVERLESS),
            sum(old.values()),
        ),
    }
    # A component's endpoint may take one more, to start a new copy before it stops the old.
    most = settings.max_instances + (settings.min_instances == 0)
    if most > 1:
        room[quotas.INSTANCES_PER_ENDPOINT] = (0, 0)
    for name, (taken, replaced) in room.items():
        yield _fit(session, name, first, taken, replaced, certain, most)


def _planned(settings: Settings) -> dict[str, int]:
    if settings.instance.serverless:
        return {SERVERLESS: settings.serverless_concurrency}
    return {settings.instance_type: max(settings.min_instances, 1)}


def _serverless(
    session: Session, settings: Settings, others: Sequence[Mapping[str, int]]
) -> Iterator[Verdict]:
    taken = [each[SERVERLESS] for each in others if SERVERLESS in each]
    yield _fit(session, quotas.SERVERLESS_ENDPOINTS, 1, len(taken))
    yield _fit(session, quotas.SERVERLESS_CONCURRENCY, settings.serverless_concurrency, sum(taken))
    if settings.serverless_memory > _USUAL_SERVERLESS_MEMORY:
        yield (
            Result.WARNING,
            f"New accounts may be held to a serverless_memory of {_USUAL_SERVERLESS_MEMORY} MB. "
            "If the deploy fails with ResourceLimitExceeded, ask AWS Support to raise it.",
        )


def _fit(
    session: Session,
    name: str,
    needed: int,
    taken: int,
    replaced: int = 0,
    certain: bool = False,
    most: int = 0,
) -> Verdict:
    """`taken` is what other endpoints use, and `replaced` the old fleet during an update.

    `certain` says that this deploy is known to update the endpoint.
    """
    quota = quotas.find_quota(session, "sagemaker", name)
    if quota is None:
        return Result.UNKNOWN, (
            f'{session.region} lists no quota "{name}", so SageMaker may not offer that there. '
            "The deploy would then fail after the build. Choose another instance_type or region."
        )
    state = f'"{name}" is {quota.value}' + (f", and other endpoints use {taken}" if taken else "")
    # Enough for the next update too, so that nobody has to ask twice.
    ask = quota.request(taken + max(needed + max(needed, replaced), most))
    if taken + needed > quota.value:
        return Result.FAILED, f"{state}. This one needs {needed}. Ask for more: {ask}"
    if taken + replaced + needed > quota.value:
        return Result.FAILED if certain else Result.WARNING, (
            f"{state}. {'This' if certain else 'Any'} change to the endpoint starts {needed} "
            f"before it stops the {replaced} now running. Run `sagetext teardown` first, or ask "
            f"for more: {ask}"
        )
    if taken + most > quota.value:
        return Result.WARNING, f"{state}, and this one may need {most}. Ask for more: {ask}"
    return Result.OK, f"{state}. This deploy needs {needed + replaced}."


def _endpoint_changes(session: Session, settings: Settings, endpoint: Endpoint) -> bool:
    """False where only a synthesis could tell, as for new weights in the same folder."""
    if settings.instance_type not in endpoint.capacity:
        return True
    stack = find_stacks(session, settings.name).ours.get(settings.names.endpoint_stack)
    served = unquote(stack_outputs(stack).get(Output.MODEL, "")) if stack else ""
    source = deployed_source(settings)
    return bool(served and source) and served not in (settings.model, str(source))


def check_build(session: Session, settings: Settings) -> Iterator[Verdict]:
    if settings.existing_endpoint or Rollback.of(settings):
        return
    if settings.image == "docker":
        found = _docker()
        missing = 'image = "docker" needs Docker on the PATH, or another builder in CDK_DOCKER.'
        yield (Result.OK, f"{found} builds the image.") if found else (Result.FAILED, missing)
        return
    if not needs_codebuild(settings):
        yield Result.OK, "Nothing is built."
        return
    system = "ARM" if settings.instance.graviton else "Linux"
    name = f"Concurrently running builds for {system}/{settings.build_size.title()} environment"
    quota = quotas.find_quota(session, "codebuild", name)
    if quota is None:
        yield Result.UNKNOWN, f'{session.region} lists no quota "{name}". Try another build_size.'
    elif quota.value:
        yield Result.OK, f'CodeBuild\'s "{name}" is {quota.value}.'
    else:
        yield (
            Result.FAILED,
            f'CodeBuild\'s "{name}" is 0. {_without_codebuild(settings)}{quota.request(1)}',
        )


def needs_codebuild(settings: Settings) -> bool:
    backend = capabilities(settings.backend)
    if backend.own_server:
        return settings.image == "codebuild"
    return not backend.includes_weights and not loads_from_hub(settings)


def _without_codebuild(settings: Settings) -> str:
    if capabilities(settings.backend).own_server and _docker():
        return 'Set image = "docker" to build on this machine, or ask for more: '
    if public_hub_model(settings) and not settings.handler:
        return (
            'Set backend = "huggingface", which is slower but needs neither a build nor Docker, '
            "or ask for more: "
        )
    return "Ask for more: "


def _docker() -> str | None:
    return shutil.which(os.environ.get("CDK_DOCKER") or "docker")
