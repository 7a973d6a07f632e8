"""The versions of a model that its repository keeps."""

import re
from dataclasses import dataclass
from datetime import datetime

from sagetext.account.aws.failures import aws_errors
from sagetext.account.aws.session import Session
from sagetext.account.deployment import stack_outputs
from sagetext.catalog.backends import capabilities
from sagetext.contract.errors import SagetextError
from sagetext.lifecycle.guests import BASE_TAG_PREFIX
from sagetext.lifecycle.names import Names
from sagetext.lifecycle.removal.expiry import describe_stack, live_template
from sagetext.lifecycle.versions import Origin, Versions
from sagetext.settings import Settings
from sagetext.settings.rollback import SHORT

_SHORTEST_PREFIX = 6


@dataclass(frozen=True)
class Version:
    model: str
    tag: str
    built: datetime
    # These are empty where nothing was recorded.
    source: str
    fingerprint: str
    platform: str
    live: bool
    # It was rolled back from, or never served, so a rollback goes to it only by name.
    withdrawn: bool
    # As in `Origin`.
    guests: str = ""


def keeps_versions(settings: Settings) -> bool:
    backend = capabilities(settings.backend)
    return (backend.own_server or backend.keeps_checkpoints) and not settings.existing_endpoint


@aws_errors()
def kept_versions(session: Session, settings: Settings) -> list[Version]:
    """The one that was deployed last comes first."""
    names = settings.names
    record = Versions(session.ssm, names)
    checkpoints = capabilities(settings.backend).keeps_checkpoints
    if not (kept := record.checkpoints() if checkpoints else _images(session, names)):
        return []
    origins, withdrawn = record.origins(), record.withdrawn()
    # The endpoint's own template names its image, however the model is hosted.
    live = live_template(session.cloudformation, names.endpoint_stack)
    versions = []
    for tag, built in kept.items():
        origin = origins.get(tag, Origin())
        described = (origin.source, origin.fingerprint, origin.platform)
        states = (tag in live, tag in withdrawn)
        versions.append(Version(names.model, tag, built, *described, *states, origin.guests))
    versions.sort(key=lambda version: version.built, reverse=True)
    # An image that is deployed again keeps its date, so the record's order wins where there is one.
    by_tag = {version.tag: version for version in versions}
    recorded = (by_tag[tag] for tag in reversed(origins) if tag in by_tag)
    return [next(recorded) if version.tag in origins else version for version in versions]


@aws_errors()
def version_in_use(session: Session, names: Names, versions: list[Version]) -> Version | None:
    """The live one. With no endpoint, the one that a deploy would bring back."""
    if live := next((version for version in versions if version.live), None):
        return live
    stack = describe_stack(session.cloudformation, names.image_stack)
    uri = stack_outputs(stack).get("ImageUri", "")
    return next((version for version in versions if uri.endswith(version.tag)), None)


def choose_version(versions: list[Version], in_use: Version | None, wanted: str | None) -> Version:
    """`wanted` begins a version or a fingerprint. With none, the one before the one in use."""
    if wanted is None:
        if in_use is None:
            raise SagetextError("No version is live. Name one from `sagetext history`.")
        for version in versions[versions.index(in_use) + 1 :]:
            if not version.withdrawn:
                return version
        raise SagetextError(
            "No version is kept from before the live one, but for any that was withdrawn. "
            "`sagetext history` lists them."
        )
    prefix = wanted.strip().lower()
    if not re.fullmatch(f"[0-9a-f]{{{_SHORTEST_PREFIX},}}", prefix):
        raise SagetextError(
            f"{wanted!r} is not a version. Give {_SHORTEST_PREFIX} or more characters of one "
            "from `sagetext history`."
        )
    found = [v for v in versions if v.tag.startswith(prefix) or v.fingerprint.startswith(prefix)]
    if len(found) == 1:
        return found[0]
    listed = ", ".join(version.tag[:SHORT] for version in found or versions) or "none"
    if found:
        raise SagetextError(f"{prefix} stands for several versions. Name one of: {listed}.")
    raise SagetextError(
        f"Version {prefix} is not kept: it was pruned past keep_images, or never built. Nothing "
        f"was changed. Those that are kept: {listed}."
    )


def _images(session: Session, names: Names) -> dict[str, datetime]:
    """When each tag in the model's repository was pushed."""
    pages = session.ecr.get_paginator("describe_images").paginate(repositoryName=names.repository)
    try:
        images = [image for page in pages for image in page["imageDetails"]]
    except session.ecr.exceptions.RepositoryNotFoundException:
        return {}
    return {
        tag: image["imagePushedAt"]
        for image in images
        for tag in image.get("imageTags", [])
        if not tag.startswith(BASE_TAG_PREFIX)
    }
