"""Whether the model is there, can be served, and is still what its pin says."""

from collections.abc import Iterator
from pathlib import Path

from sagetext.account.aws.endpoints import find_endpoint
from sagetext.account.aws.session import Session
from sagetext.account.checks.findings import Result, Verdict
from sagetext.account.checks.sizes import look_up_models
from sagetext.account.releases.pinning import (
    UnseenModelError,
    loads_from_hub,
    look_up_base,
    look_up_pin,
    model_source,
    recorded_pin,
)
from sagetext.catalog.backends import capabilities
from sagetext.contract.errors import SagetextError
from sagetext.export.artifact import refuse_encoder_decoder
from sagetext.models.fetch import local_model
from sagetext.models.generation_config import SavedDefaults
from sagetext.models.sources.address import (
    ArchiveSource,
    FolderSource,
    HubSource,
    ModelSource,
    S3Source,
)
from sagetext.models.sources.hub import HubUnreachableError
from sagetext.models.sources.pins import needs_pin, pinned
from sagetext.models.sources.s3 import S3UnreachableError
from sagetext.settings import Settings
from sagetext.settings.cdk_context import CONTEXT_FILE
from sagetext.settings.deployable import check_architecture
from sagetext.settings.workload import check_fit
from sagetext.sizing.dimensions import Dimensions


def check_model(session: Session, settings: Settings) -> Iterator[Verdict]:
    source = model_source(settings)
    if settings.existing_endpoint:
        yield _existing(session, settings.existing_endpoint)
    elif capabilities(settings.backend).includes_weights:
        yield (
            Result.UNKNOWN,
            "A subscription cannot be checked from here. Accept the package's offer in the AWS "
            "Marketplace before you deploy.",
        )
    elif source is None and settings.prebuilt:
        yield Result.OK, f"The model is the one inside {settings.image}."
    elif source is None:
        yield Result.OK, "There is no model: the handler answers alone."
    else:
        yield from _source(session, settings, source)


def _source(session: Session, settings: Settings, source: ModelSource) -> Iterator[Verdict]:
    result, found = _exists(session, settings, source)
    if result is Result.UNKNOWN:
        yield result, found
        return
    try:
        base = look_up_base(session, settings, source)
    except UnseenModelError as error:
        yield result, found
        yield Result.UNKNOWN, str(error)
        return
    others = []
    if isinstance(base, HubSource | S3Source):
        others.append(("The adapter's base", _remote(session, settings, base)))
    if draft := settings.draft_source:
        others.append(("The draft model", _exists(session, settings, draft)))
    unseen = any(each is Result.UNKNOWN for _, (each, _) in others)
    fit, size = (
        (Result.OK, "") if unseen or settings.triton_model else _fit(session, settings, source)
    )
    yield result, f"{found} {size}".strip() if fit is Result.OK else found
    if fit is not Result.OK:
        yield fit, size
    yield from _saved_defaults(settings, source, base)
    yield from ((each, f"{name}: {text}") for name, (each, text) in others)


def _exists(session: Session, settings: Settings, source: ModelSource) -> Verdict:
    local = isinstance(source, FolderSource | ArchiveSource)
    return _local(settings, source) if local else _remote(session, settings, source)


def _fit(session: Session, settings: Settings, source: ModelSource) -> Verdict:
    """Raises SagetextError, with settings that fit, for a model that would not start."""
    backend, name = capabilities(settings.backend), settings.instance_type
    try:
        model, draft = look_up_models(settings, source, lambda: session.s3)
    except (HubUnreachableError, S3UnreachableError) as error:
        return Result.UNKNOWN, str(error)
    if model is None and loads_from_hub(settings):
        return Result.UNKNOWN, (
            f"The Hub does not give the size of {source}. Check that it fits {name}."
        )
    if model is None:
        return Result.OK, "The build will check its size, before an instance bills."
    if not model.parameters:
        return Result.WARNING, (
            f"Its config.json lies too far into the archive to read, so only the build will tell "
            f"whether it fits {name}. To know now, upload its files under a prefix."
        )
    if model.config:
        if not backend.own_engine:
            refuse_encoder_decoder(model.config)
        check_architecture(settings, model.config)
    context = check_fit(settings, model, draft)
    if context is None:
        return Result.WARNING, f"The memory of {name} is not known. Check that the model fits it."
    tokens = f", with a context of {context:,} tokens" if context and model.layers else ""
    return Result.OK, f"It fits {name}{tokens}."


def _saved_defaults(
    settings: Settings, source: ModelSource, base: ModelSource | None
) -> Iterator[Verdict]:
    if files := local_model(source, settings.task):
        saved = SavedDefaults.read(files.folder)
    elif isinstance(remote := base or source, HubSource):
        from sagetext.models.sources import hub

        try:
            saved = SavedDefaults.of(lambda name: hub.small_json(remote, name))
        except HubUnreachableError as error:
            yield Result.UNKNOWN, str(error)
            return
    else:
        return
    applied, warning = settings.notes_on_defaults(saved)
    if applied:
        yield Result.OK, applied
    if warning:
        yield Result.WARNING, warning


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


def _local(settings: Settings, source: ModelSource) -> Verdict:
    try:
        files = local_model(source, settings.task)
    except SagetextError:
        if not (
            capabilities(settings.backend).takes_model_repository and Path(str(source)).exists()
        ):
            raise
        return Result.UNKNOWN, (
            f"{source} is not a whole checkpoint. If it is a Triton repository, `cdk synth` "
            "checks it."
        )
    if files is None:
        return Result.OK, f"{source} holds a LoRA adapter, which the build merges into its base."
    return (
        Result.OK,
        f"{source} holds a whole model of {Dimensions.of(files).parameters:,} parameters.",
    )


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
