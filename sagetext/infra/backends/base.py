"""What every backend's definition has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

from aws_cdk import Stack

from sagetext.catalog.backends import capabilities
from sagetext.contract.errors import SagetextError
from sagetext.contract.variables import ProxyVariable
from sagetext.export.artifact import DIALOGUE_REFUSAL, refuse_encoder_decoder
from sagetext.infra.backends.images import ManagedImage
from sagetext.infra.hosting import Container
from sagetext.models.fetch import local_model
from sagetext.models.folder import ModelFiles
from sagetext.models.sources.address import HubSource
from sagetext.settings import Settings
from sagetext.settings.hosted_model import HANDLER_KEYS

# Gives the stack for an artifact's build, which exists only once it is asked for.
StackMaker = Callable[[], Stack]


class Backend(ABC):
    name: ClassVar[str]
    # Settings that would have no effect on this backend, and so are refused.
    unread: ClassVar[frozenset[str]] = frozenset()

    def container(self, settings: Settings, build_stack: StackMaker) -> Container:
        """Raises SagetextError for settings that this backend cannot honour."""
        refuse_settings(settings, f"the {self.name} backend", {*HANDLER_KEYS, *self.unread})
        if settings.image == "docker":
            raise SagetextError(
                f"image: the {self.name} backend runs an image of AWS's, so Docker has nothing to "
                "build. Leave the setting out, or give an image's URI."
            )
        container = self._container(settings, build_stack)
        return replace(container, backend=self.name, streams=capabilities(self.name).streams)

    @abstractmethod
    def _container(self, settings: Settings, build_stack: StackMaker) -> Container: ...

    @abstractmethod
    def warnings(self, settings: Settings) -> list[str]: ...

    def proxy_environment(self, settings: Settings) -> dict[str, str]:
        """What the proxy's adapter needs, beside the variables of every backend."""
        if not settings.generation.stated or capabilities(self.name).own_engine:
            return {}
        return {ProxyVariable.GENERATION.value: settings.generation.as_variable()}


class ImageBackend(Backend):
    """It runs one of AWS's images."""

    image: ClassVar[ManagedImage]

    def warnings(self, settings: Settings) -> list[str]:
        return self.image.warnings(settings)


class WeightsBackend(ImageBackend):
    """A server that loads a checkpoint in the Hugging Face format, from the Hub if it can."""

    def warnings(self, settings: Settings) -> list[str]:
        warnings = super().warnings(settings)
        if source := self.hub_source(settings):
            warnings.append(
                f"The {self.name} backend downloads {source.repository} each time an instance "
                "starts, so its endpoint runs without network isolation. To isolate it, set model "
                "to a folder or an s3:// address."
            )
        return warnings

    def hub_source(self, settings: Settings) -> HubSource | None:
        """The model, where the server loads it by itself. A token must stay out of templates."""
        source = settings.source
        # An adapter needs the build, which merges it into its base.
        if settings.hub_token_secret or source.base is not None:
            return None
        return source if isinstance(source, HubSource) else None

    def checked_files(self, settings: Settings) -> ModelFiles | None:
        """The model, where it is on this machine. Synthesis downloads nothing."""
        files = local_model(settings.source, settings.task)
        if files and files.dialogue:
            raise SagetextError(DIALOGUE_REFUSAL)
        if files:
            refuse_encoder_decoder(files.config)
        return files


def refuse_settings(settings: Settings, subject: str, keys: set[str] | frozenset[str]) -> None:
    for key in sorted(keys):
        if (default := Settings.model_fields[key].default) != getattr(settings, key):
            fix = f'Set it to "{default}"' if isinstance(default, str) else "Leave it out"
            raise SagetextError(
                f"{key}: {subject} cannot honour this setting. {fix}, or use the sagetext backend."
            )
