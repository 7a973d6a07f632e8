"""Whether the model is there, can be served, and is still what its pin says."""

from collections.abc import Iterator

from sagetext.account.checks.findings import Result, Verdict
from sagetext.account.endpoints import find_endpoint
from sagetext.account.pinning import (
    UnseenModelError,
    loads_from_hub,
    look_up_pin,
    model_source,
    recorded_pin,
)
from sagetext.account.session import Session
from sagetext.contract.errors import SagetextError
from sagetext.models.families import needs_torch
from sagetext.models.fetch import fetch_model
from sagetext.models.pins import needs_pin, pinned
from sagetext.models.sizing import check_fits, check_fits_split
from sagetext.models.source import ArchiveSource, FolderSource, HubSource, ModelSource
from sagetext.settings import Settings
from sagetext.settings.cdk_context import CONTEXT_FILE


def check_model(session: Session, settings: Settings) -> Iterator[Verdict]:
    source = model_source(settings)
    if settings.existing_endpoint:
        yield _existing(session, settings.existing_endpoint)
    elif settings.backend == "marketplace":
        yield (
            Result.UNKNOWN,
            "A subscription cannot be checked from here. Accept the package's offer in the AWS "
            "Marketplace before you deploy.",
        )
    elif source is None:
        yield Result.OK, f"The model is the one inside {settings.image}."
    elif isinstance(source, FolderSource | ArchiveSource):
        yield _local(settings, source)
    else:
        verdict = _remote(session, settings, source)
        yield verdict
        if verdict[0] is not Result.UNKNOWN and isinstance(source, HubSource):
            yield from _unbuilt_size(settings, source)


def _existing(session: Session, name: str) -> Verdict:
    endpoint = find_endpoint(session, name)
    if endpoint is None:
        return Result.FAILED, (
            f"There is no endpoint {name} in {session.region}. Correct existing_endpoint, in "
            "which letter case counts."
        )
    if endpoint.status != "InService":
        return Result.WARNING, f"{name} is {endpoint.status}. The URL works once it is InService."
    return Result.OK, f"{name} is in service."


def _local(settings: Settings, source: FolderSource | ArchiveSource) -> Verdict:
    try:
        files = fetch_model(source, settings.task)
    except SagetextError:
        if settings.backend != "triton" or not source.path.exists():
            raise
        return Result.UNKNOWN, (
            f"{source} is not a whole checkpoint. If it is a Triton repository, `cdk synth` "
            "checks it."
        )
    # Synthesis sizes the other backends, each by its own rule.
    if settings.backend == "sagetext":
        check_fits(
            files.parameters,
            settings.precision,
            settings.instance,
            settings.serverless_memory,
            torch=needs_torch(files.config),
        )
    return Result.OK, f"{source} holds a whole model of {files.parameters:,} parameters."


def _remote(session: Session, settings: Settings, source: ModelSource) -> Verdict:
    recorded = recorded_pin(settings, source)
    pinned(source, recorded)
    try:
        current = look_up_pin(session, settings, source)
    except UnseenModelError as error:
        return Result.UNKNOWN, str(error)
    if not needs_pin(source):
        return Result.OK, f"{source} exists."
    if recorded is None:
        return Result.OK, f"{source} exists. `sagetext deploy` will pin it to {current}."
    if recorded == current:
        return Result.OK, f"{source} is pinned to {current}, which is current."
    return Result.WARNING, (
        f"{CONTEXT_FILE} pins {source} to {recorded}, but it is now {current}. `sagetext deploy` "
        "moves the pin. `cdk deploy` and `sagetext deploy --keep-pin` do not."
    )


def _unbuilt_size(settings: Settings, source: HubSource) -> Iterator[Verdict]:
    """A build sizes its model. With none, a billing instance would be the first to find out."""
    if not loads_from_hub(settings):
        return
    from sagetext.models import hub

    try:
        parameters = hub.parameter_count(source)
    except hub.HubUnreachableError as error:
        yield Result.UNKNOWN, str(error)
        return
    instance = settings.instance
    if parameters is None:
        yield (
            Result.UNKNOWN,
            f"The Hub does not give the size of {source}. Check that it fits {instance.name}.",
        )
    elif settings.backend == "vllm":
        check_fits_split(parameters, settings.precision, instance)
    else:
        check_fits(parameters, "exact", instance, settings.serverless_memory, torch=True)
