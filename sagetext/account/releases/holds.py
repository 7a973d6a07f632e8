"""A rollback holds a model to one version, for as long as the settings ask for no other."""

import hashlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sagetext.account.aws.session import Session
from sagetext.account.releases.applied import differing, digests
from sagetext.account.releases.pinning import (
    deployed_identity,
    guest_digests,
    model_source,
    record_in_context,
    record_pin,
    recorded_pin,
)
from sagetext.contract.errors import SagetextError
from sagetext.models.fetch import open_source
from sagetext.models.fingerprint import file_digest
from sagetext.models.sources.address import ArchiveSource, FolderSource
from sagetext.settings import Settings
from sagetext.settings.hosted_model import HANDLER_KEYS
from sagetext.settings.rollback import Rollback, rollback_key

# The settings that a version has built in, and that a rollback therefore overrides.
IMAGE_KEYS = ("model", "base_model", "draft_model", "precision", "task", "image", *HANDLER_KEYS)
_MODEL_FILES, _HANDLER_FILE = "the model's files", "the handler's file"
_GUEST = "the model "


def overridden(settings: Settings) -> dict[str, str]:
    """Digests of what the settings would build. Files that cannot be read are left out."""
    found = digests(settings, IMAGE_KEYS)
    with suppress(SagetextError):
        if identity := deployed_identity(settings):
            source, others = model_source(settings), list[Path]()
            if isinstance(source, FolderSource | ArchiveSource):
                others += open_source(source, settings.task).other_files
            parts = [identity, *sorted(map(file_digest, others))]
            found[_MODEL_FILES] = hashlib.sha256(" ".join(parts).encode()).hexdigest()[:16]
    if settings.handler:
        with suppress(SagetextError):
            file = settings.path(settings.handler.rpartition(":")[0])
            found[_HANDLER_FILE] = file_digest(file)[:16]
    return found


def held(settings: Settings) -> dict[str, str]:
    """A version also holds its guests."""
    guests = {}
    with suppress(SagetextError):
        guests = {_GUEST + name: digest for name, digest in guest_digests(settings).items()}
    return overridden(settings) | guests


def require_hold_stands(settings: Settings, rollback: Rollback) -> None:
    """Raises where keeping to the version would ignore something that was changed after it."""
    if rollback.instead_of is None:
        return
    now = held(settings)
    # The version that was left behind is often deleted, which asks for nothing new.
    guests = (key for key in rollback.instead_of if key.startswith(_GUEST))
    gone = {_MODEL_FILES, _HANDLER_FILE, *guests} - now.keys()
    if changed := [key for key in differing(rollback.instead_of, now) if key not in gone]:
        named = [key for key in changed if key in IMAGE_KEYS]
        raise SagetextError(rollback.outdated(settings, named or changed))


def move_held_pin(session: Session, settings: Settings, *, keep: bool) -> str:
    """Moves the model's pin, so that new weights at the old address are noticed.

    Returns what there is to tell the user.
    """
    # The model that was rolled back from need not exist any more.
    with suppress(SagetextError):
        if (source := model_source(settings)) and recorded_pin(settings, source):
            return record_pin(session, settings, keep=keep) or ""
    return ""


def complete_hold(settings: Settings, rollback: Rollback) -> None:
    """Adds what a record from an earlier sagetext lacks, once the checks have vouched for it."""
    if rollback.instead_of is None:
        completed = replace(rollback, instead_of=held(settings))
        record_in_context(settings.folder, rollback_key(settings.names), completed.recorded())
