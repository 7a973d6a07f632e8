"""SageMaker's Triton image, with our export or with a model repository of the user's own."""

import json

from sagetext.contract.backends import TRITON_METADATA
from sagetext.infra.backends.artifact import build_artifact, export_context
from sagetext.infra.backends.base import ImageBackend, StackMaker, refuse_settings
from sagetext.infra.backends.images import ManagedImage
from sagetext.infra.backends.triton_repository import own_repository
from sagetext.infra.hosting import Container
from sagetext.settings import Settings
from sagetext.settings.hosted_model import ENGINE_SETTINGS
from sagetext.settings.workload import check_known_fit

# Lambda allows 4 KB for all of a function's variables.
_MAX_METADATA_BYTES = 2000


class Triton(ImageBackend):
    name = "triton"
    image = ManagedImage(
        framework="sagemaker-tritonserver",
        release=("26.05",),
        cpu="sagemaker-tritonserver:26.05-py3-cpu",
        gpu="sagemaker-tritonserver:26.05-py3",
    )

    def _container(self, settings: Settings, build_stack: StackMaker) -> Container:
        image_uri = self.image.uri(settings)
        # By default, the image logs several lines for each request.
        environment = {"SAGEMAKER_TRITON_LOG_VERBOSE": "false"}
        if repository := own_repository(settings):
            unread = ENGINE_SETTINGS | {"precision", "task", "hub_token_secret", "generation"}
            refuse_settings(settings, "a Triton repository of your own", unread)
            model, context = repository.model, repository.build_context()
        else:
            check_known_fit(settings)
            model, context = settings.served_name, export_context(settings, "triton")
            environment |= settings.server_environment
        return Container(
            image_uri=image_uri,
            environment={"SAGEMAKER_TRITON_DEFAULT_MODEL_NAME": model, **environment},
            model_data=build_artifact(build_stack(), settings, context),
        )

    def proxy_environment(self, settings: Settings) -> dict[str, str]:
        repository = own_repository(settings)
        if repository is None or repository.is_export:
            return {}
        metadata = json.dumps(repository.metadata, separators=(",", ":"))
        # CloudFormation would take `{{` for the start of a reference, and the CDK `${`.
        if len(metadata) > _MAX_METADATA_BYTES or "{{" in metadata or "${" in metadata:
            metadata = json.dumps({"name": repository.model})
        return {TRITON_METADATA: metadata}
