"""The pin in cdk.context.json, which says which weights an unpinned model stands for."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sagetext.account.aws.failures import AwsError, aws_errors
from sagetext.account.aws.session import Session
from sagetext.catalog.backends import capabilities
from sagetext.contract.errors import SagetextError
from sagetext.host.atomic import replacing
from sagetext.lifecycle.images import ImageUri
from sagetext.lifecycle.names import Names
from sagetext.models.sources.adapters import adapters_prefix, list_prefix, listing_key, under_prefix
from sagetext.models.sources.address import HubSource, ModelSource, S3Source
from sagetext.models.sources.hub import HubUnreachableError
from sagetext.models.sources.identity import guest_digest, source_identity
from sagetext.models.sources.pins import (
    base_key,
    current_pin,
    known_base,
    needs_pin,
    pin_key,
    pinned,
    remote_base,
    with_pins,
)
from sagetext.models.sources.s3 import S3UnreachableError
from sagetext.settings import Settings
from sagetext.settings.cdk_context import CONTEXT_FILE, read_json
from sagetext.settings.rollback import rollback_key


class UnseenModelError(SagetextError):
    """This machine cannot see the model, though the build may."""


def model_source(settings: Settings) -> ModelSource | None:
    """None where the weights come with an image, a package or an endpoint, or there are none."""
    if (
        settings.prebuilt
        or capabilities(settings.backend).includes_weights
        or settings.existing_endpoint
    ):
        return None
    return settings.optional_source


def public_hub_model(settings: Settings) -> bool:
    return isinstance(settings.optional_source, HubSource) and not settings.hub_token_secret


def loads_from_hub(settings: Settings) -> bool:
    """Whether each instance downloads the model itself, so that nothing is built."""
    if not (capabilities(settings.backend).loads_from_hub and public_hub_model(settings)):
        return False
    if settings.adapters or any(_tables_of_guests(settings)):
        return False
    # An adapter is merged in a build.
    return known_base(settings.source, settings.recorded.get) is None


def recorded_pin(settings: Settings, source: ModelSource) -> str | None:
    pin: str | None = settings.recorded.get(pin_key(source))
    return pin if needs_pin(source) else None


def deployed_source(settings: Settings) -> ModelSource | None:
    """The model as synthesis will see it."""
    source = model_source(settings)
    return with_pins(source, settings.recorded.get)[0] if source else None


def pinned_image(settings: Settings) -> str:
    """`image`, by its digest where one is recorded."""
    digest = settings.recorded.get(_image_key(settings))
    return f"{settings.image.rpartition(':')[0]}@{digest}" if digest else settings.image


def _image_key(settings: Settings) -> str:
    return f"sagetext:image:{settings.image}"


def deployed_identity(settings: Settings) -> str | None:
    """It changes with the weights that a deploy would ship. None where that cannot be told."""
    if settings.prebuilt:
        return hashlib.sha256(pinned_image(settings).encode()).hexdigest()[:16]
    try:
        source = deployed_source(settings)
        return source_identity(source, settings.task) if source else None
    except SagetextError:
        # It may be a Triton repository. If not, checking the model reports the fault.
        return None


def look_up_pin(session: Session, settings: Settings, source: ModelSource) -> str:
    with _seen_from_here(settings, source):
        return current_pin(source, None if isinstance(source, HubSource) else session.s3)


def look_up_base(session: Session, settings: Settings, source: ModelSource) -> ModelSource | None:
    """The base model, if `source` is an adapter."""
    if source.base or not isinstance(source, HubSource | S3Source):
        return known_base(source, settings.recorded.get)
    with _seen_from_here(settings, source):
        return remote_base(source, None if isinstance(source, HubSource) else session.s3)


@contextmanager
def _seen_from_here(settings: Settings, source: ModelSource) -> Iterator[None]:
    try:
        yield
    except (HubUnreachableError, S3UnreachableError) as error:
        raise UnseenModelError(str(error)) from None
    except SagetextError as error:
        # The Hub answers alike for a private model and for none, and only the build has the token.
        if isinstance(source, HubSource) and settings.hub_token_secret:
            raise UnseenModelError(str(error)) from None
        raise


def record_pin(session: Session, settings: Settings, *, keep: bool) -> str | None:
    """Pins the model, and an adapter's base, to what their names stand for now.

    Returns what there is to tell the user.
    """
    if settings.prebuilt:
        return _record_image(session, settings, keep)
    source = model_source(settings)
    if source is None:
        return None
    kept = keep and recorded_pin(settings, source)
    told = [_record_one(session, settings, source, keep)]
    if isinstance(source, HubSource | S3Source) and not (source.base or kept):
        _record_base(session, settings, source)
    if base := known_base(source, settings.recorded.get):
        told.append(_record_one(session, settings, base, keep))
    if draft := settings.draft_source:
        told.append(_record_one(session, settings, draft, keep))
    return " ".join(filter(None, told)) or None


def record_guest_pins(session: Session, host: Settings, *, keep: bool) -> list[str]:
    """As `record_pin`. An adapter's base is its host, so only one that is stated gets a pin."""
    told = []
    for guest in _tables_of_guests(host):
        parts = filter(None, (guest.source, guest.source.base))
        told += [_record_one(session, guest, part, keep) for part in parts]
    return list(filter(None, told))


def _tables_of_guests(host: Settings) -> Iterator[Settings]:
    whole = host.deployment
    for name, table in whole.models.items():
        if table.endpoint == host.names.model:
            yield whole.for_model(name)


def record_adapters(session: Session, settings: Settings, *, keep: bool) -> str | None:
    """Pins each subfolder of an `adapters` in S3. Call it before the settings list them."""
    prefix = adapters_prefix(settings.adapters or "")
    if prefix is None:
        return None
    before = settings.recorded.get(listing_key(prefix))
    if before and keep:
        return None
    try:
        pins = list_prefix(prefix, session.s3)
    except S3UnreachableError as error:
        if not before:
            raise
        return f"{error} Going on with the adapters that {CONTEXT_FILE} pins."
    # A name that cannot be used is refused before it is recorded.
    under_prefix(prefix, pins)
    if record_in_context(settings.folder, listing_key(prefix), pins) == pins:
        return None
    path = settings.folder / CONTEXT_FILE
    return f"Pinned the {len(pins)} adapters under {prefix} in {path}. Commit that file."


def guest_digests(host: Settings) -> dict[str, str]:
    """As a manifest would have them. A guest whose files cannot be read is left out."""
    found, guests = {}, host.guests
    for name, source in host.guest_sources.items():
        with suppress(SagetextError):
            found[name] = guest_digest(source, guests[name].task, guests[name].guest_environment)
    return found


def _record_image(session: Session, settings: Settings, keep: bool) -> str | None:
    """An image is copied once for each URI, so a tag that has moved must give another URI."""
    image, key = ImageUri.parse(settings.image), _image_key(settings)
    before = settings.recorded.get(key)
    # The tags in a deployment's own repositories cannot move.
    fixed = "imageDigest" in image.image_id or image.repository.startswith(Names("").repository)
    if fixed or (before and keep):
        return None
    try:
        with aws_errors():
            found = session.in_region(image.region).ecr.describe_images(
                registryId=image.account, repositoryName=image.repository, imageIds=[image.image_id]
            )
    except AwsError as error:
        return f"{error} Going on with {f'the pin {before}' if before else 'no pin'} for the image."
    digest = found["imageDetails"][0]["imageDigest"]
    if record_in_context(settings.folder, key, digest) == digest:
        return None
    return f"Pinned {settings.image} to {digest} in {CONTEXT_FILE}. Commit that file."


def _record_one(
    session: Session, settings: Settings, source: ModelSource, keep: bool
) -> str | None:
    before = recorded_pin(settings, source)
    if not needs_pin(source) or (before and keep):
        return None
    try:
        pin = look_up_pin(session, settings, source)
    except UnseenModelError as error:
        return f"{error} Going on with {f'the pin {before}' if before else 'no pin'}."
    if pin == before:
        return None
    record_in_context(settings.folder, pin_key(source), pin)
    return f"Pinned {source} to {pin} in {settings.folder / CONTEXT_FILE}. Commit that file."


def _record_base(session: Session, settings: Settings, source: ModelSource) -> None:
    """Synthesis downloads nothing, so it learns a remote adapter's base from this record."""
    try:
        base = look_up_base(session, settings, pinned(source, recorded_pin(settings, source)))
    except UnseenModelError:
        return
    record_in_context(settings.folder, base_key(source), str(base) if base else None)


def end_rollbacks(folder: Path, names: Names) -> list[str]:
    """For a model whose images are gone. A deployment's name stands for all of its models.

    Returns what there is to tell the user.
    """
    own = rollback_key(names)
    keys = [key for key in read_json(folder / CONTEXT_FILE) if f"{key}/".startswith(f"{own}/")]
    for key in keys:
        record_in_context(folder, key, None)
    ended = f"The rollback of {names.name} has ended with its images. Commit {CONTEXT_FILE}."
    return [ended] if keys else []


def record_in_context(folder: Path, key: str, value: object) -> object:
    """None removes the key. Returns the value that it had."""
    before = read_json(folder / CONTEXT_FILE)
    if before.get(key) != value:
        after = {
            name: each for name, each in (before | {key: value}).items() if name != key or value
        }
        _replace(folder / CONTEXT_FILE, after)
    return before.get(key)


def _replace(path: Path, context: dict[str, object]) -> None:
    """In one step, since the file also holds the CDK's own look-ups."""
    try:
        with replacing(path.resolve()) as file:
            file.write(f"{json.dumps(context, indent=2)}\n".encode())
    except OSError as error:
        raise SagetextError(
            f"Cannot write {path}: {error.strerror}. Make it writable, or pin the model in the "
            "settings."
        ) from None
