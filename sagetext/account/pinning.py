"""The pin in cdk.context.json, which says which weights an unpinned model stands for."""

import json
from pathlib import Path

from sagetext.account.session import Session
from sagetext.contract.errors import SagetextError
from sagetext.models.hub import HubUnreachableError
from sagetext.models.pins import current_pin, needs_pin, pin_key, pinned
from sagetext.models.s3 import S3UnreachableError
from sagetext.models.source import HubSource, ModelSource, parse_source
from sagetext.settings import Settings
from sagetext.settings.cdk_context import CONTEXT_FILE, read_json


class UnseenModelError(SagetextError):
    """This machine cannot see the model, though the build may."""


def model_source(settings: Settings) -> ModelSource | None:
    """None where the weights come with an image, a package or an endpoint."""
    if settings.prebuilt or settings.backend == "marketplace" or settings.existing_endpoint:
        return None
    return parse_source(settings.model, settings.folder)


def public_hub_model(settings: Settings) -> bool:
    source = parse_source(settings.model, settings.folder)
    return isinstance(source, HubSource) and not settings.hub_token_secret


def loads_from_hub(settings: Settings) -> bool:
    """Whether each instance downloads the model itself, so that nothing is built."""
    return settings.backend in ("huggingface", "vllm") and public_hub_model(settings)


def recorded_pin(settings: Settings, source: ModelSource) -> str | None:
    pin: str | None = read_json(settings.folder / CONTEXT_FILE).get(pin_key(source))
    return pin if needs_pin(source) else None


def deployed_source(settings: Settings) -> ModelSource | None:
    """The model as synthesis will see it."""
    source = model_source(settings)
    return pinned(source, recorded_pin(settings, source)) if source else None


def look_up_pin(session: Session, settings: Settings, source: ModelSource) -> str:
    try:
        return current_pin(source, None if isinstance(source, HubSource) else session.s3)
    except (HubUnreachableError, S3UnreachableError) as error:
        raise UnseenModelError(str(error)) from None
    except SagetextError as error:
        # The Hub answers alike for a private model and for none, and only the build has the token.
        if isinstance(source, HubSource) and settings.hub_token_secret:
            raise UnseenModelError(str(error)) from None
        raise


def record_pin(session: Session, settings: Settings, *, keep: bool) -> str | None:
    """Pins the model to what its name stands for now. Returns what there is to tell the user."""
    source = model_source(settings)
    if source is None or not needs_pin(source):
        return None
    before = recorded_pin(settings, source)
    if before and keep:
        return None
    try:
        pin = look_up_pin(session, settings, source)
    except UnseenModelError as error:
        return f"{error} Going on with {f'the pin {before}' if before else 'no pin'}."
    if pin == before:
        return None
    path = settings.folder / CONTEXT_FILE
    _replace(path, read_json(path) | {pin_key(source): pin})
    return f"Pinned {source} to {pin} in {path}. Commit that file."


def _replace(path: Path, context: dict[str, object]) -> None:
    """In one step, since the file also holds the CDK's own look-ups."""
    draft = path.with_name(f".{path.name}.new")
    try:
        draft.write_bytes(f"{json.dumps(context, indent=2)}\n".encode())
        draft.replace(path)
    except OSError as error:
        raise SagetextError(
            f"Cannot write {path}: {error.strerror}. Make it writable, or pin the model in the "
            "settings."
        ) from None
