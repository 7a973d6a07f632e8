"""From the settings to a model that a server can load."""

from pathlib import Path
from typing import TYPE_CHECKING

from sagetext.cli.terminal import say
from sagetext.contract.errors import SagetextError
from sagetext.contract.variables import ServerVariable
from sagetext.models.generation_config import SavedDefaults
from sagetext.models.sources.address import FolderSource, ModelSource
from sagetext.settings import Settings

if TYPE_CHECKING:
    from sagetext.server.baking import HandlerParts


def prepare_for_serving(settings: Settings, *, with_guests: bool = False) -> dict[str, str]:
    """Fetch and prepare as needed, and give the variables for a server on this machine."""

    environment = local_environment(settings)
    folder = prepared_folder(settings)
    environment[ServerVariable.MODEL] = str(folder)
    if draft := settings.draft_source:
        from sagetext.server.draft import cached_draft

        environment[ServerVariable.DRAFT_MODEL] = str(cached_draft(draft, folder, say))
    applied, warning = settings.notes_on_defaults(SavedDefaults.read(folder))
    for line in filter(None, (applied, warning and f"warning: {warning}")):
        say(line)
    if handler := handler_parts(settings):
        environment[ServerVariable.HANDLER] = handler.bake_cached()
    if with_guests and settings.guests:
        from sagetext.cli.guest_setup import cached_guests

        environment[ServerVariable.GUESTS] = str(cached_guests(settings, folder))
    return environment


def local_environment(settings: Settings) -> dict[str, str]:
    """This machine is not the instance: it is not burstable, and may well have no GPU."""
    environment = dict(settings.server_environment)
    environment.pop(ServerVariable.INSTANCE_TYPE, None)
    return environment


def handler_parts(settings: Settings) -> "HandlerParts | None":
    if not settings.handler:
        return None
    from sagetext.server.baking import HandlerParts

    files = [settings.path(file) for file in settings.handler_files]
    return HandlerParts(str(settings.path(settings.handler)), files, settings.handler_models)


def model_source(settings: Settings) -> ModelSource:
    """For a command that needs a model. The recorded pins are for deployments, and not used."""
    if settings.is_guest:
        from sagetext.cli.guest_setup import source_alone

        return source_alone(settings)
    return settings.source


def optional_source(settings: Settings) -> ModelSource | None:
    return model_source(settings) if settings.has_model else None


def prepared_folder(settings: Settings) -> Path:
    """In the cache, unless the `model` setting names a folder that needs no preparing."""
    from sagetext.engine.prepared import PreparedModel, is_prepared
    from sagetext.host.paths import cache_folder
    from sagetext.models.cache import cached_folder
    from sagetext.server.baking import mark_no_model
    from sagetext.server.loading import NO_MODEL_MARK
    from sagetext.server.options import ServerOptions
    from sagetext.server.tasks import served_task

    source = optional_source(settings)
    if source is None:
        return cached_folder(cache_folder() / "prepared" / "no-model", mark_no_model)
    if isinstance(source, FolderSource) and (
        (source.path / NO_MODEL_MARK).exists() or served_task(None, source.path).mark
    ):
        return source.path
    if isinstance(source, FolderSource) and is_prepared(source.path):
        precision = PreparedModel.open(source.path).precision
        if "precision" in settings.model_fields_set and precision != settings.precision:
            raise SagetextError(
                f"{source.path} was prepared as {precision}, not {settings.precision}. "
                f"Add --precision {precision}, or name the checkpoint that it came from."
            )
        return source.path

    from sagetext.models.fetch import fetch_model

    files = fetch_model(source, settings.task)
    options = ServerOptions(precision=settings.precision)
    return served_task(settings.task).prepare_cached(files, options, say)
