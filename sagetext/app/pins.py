"""Applies the model revisions that `sagetext deploy` records in cdk.context.json."""

from aws_cdk import App

from sagetext.catalog.backends import capabilities
from sagetext.models.pins import needs_pin, pin_key, pinned
from sagetext.models.source import parse_source
from sagetext.settings import Settings


def with_pinned_model(app: App, settings: Settings) -> tuple[Settings, list[str]]:
    """The settings with the model's recorded pin, and a warning where there is none."""
    if settings.prebuilt or capabilities(settings.backend).includes_weights:
        # The weights come with the model package or the image.
        return settings, []
    source = parse_source(settings.model, settings.folder)
    if not needs_pin(source):
        return settings, []
    pin = app.node.try_get_context(pin_key(source))
    if pin is None:
        return settings, [
            f"The model {source} is not pinned, so a rebuild may fetch other weights, and new "
            "weights will not start one. `sagetext deploy` records a pin in cdk.context.json."
        ]
    return settings.model_copy(update={"model": str(pinned(source, pin))}), []
