"""Applies the model revisions that `sagetext deploy` records in cdk.context.json."""

from aws_cdk import App

from sagetext.account.releases.pinning import pinned_image
from sagetext.catalog.backends import capabilities
from sagetext.models.sources.address import ModelSource
from sagetext.models.sources.pins import needs_pin, with_pins
from sagetext.settings import Settings


def with_pinned_model(app: App, settings: Settings) -> tuple[Settings, list[str]]:
    """The settings with the model, its base and its draft pinned, and a warning for any gap."""
    if settings.prebuilt:
        return settings.model_copy(update={"image": pinned_image(settings)}), []
    if capabilities(settings.backend).includes_weights:
        # The weights come with the model package.
        return settings, []
    if (source := settings.optional_source) is None:
        return settings, []
    pinned, unpinned = with_pins(source, app.node.try_get_context)
    pairs = {"model": (source, pinned), "base_model": (source.base, pinned.base)}
    if draft := settings.draft_source:
        pinned_draft, more = with_pins(draft, app.node.try_get_context)
        pairs["draft_model"], unpinned = (draft, pinned_draft), unpinned + more
    warnings = list(map(_not_pinned, unpinned))
    # A path stays as it was typed, so that every machine synthesizes the same templates.
    update = {key: str(new) for key, (old, new) in pairs.items() if str(new) != str(old)}
    return settings.model_copy(update=update), warnings


def unpinned_guests(host: Settings) -> list[str]:
    parts = (part for source in host.guest_sources.values() for part in (source, source.base))
    return [_not_pinned(part) for part in parts if part and needs_pin(part)]


def _not_pinned(source: ModelSource) -> str:
    return (
        f"The model {source} is not pinned, so a rebuild may fetch other weights, and new "
        "weights will not start one. `sagetext deploy` records a pin in cdk.context.json."
    )
