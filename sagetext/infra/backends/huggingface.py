"""AWS's Hugging Face inference image, which runs a transformers pipeline with no code of ours."""

from sagetext.infra.backends.artifact import weights_artifact
from sagetext.infra.backends.base import StackMaker, WeightsBackend
from sagetext.infra.backends.images import ManagedImage
from sagetext.infra.hosting import Container
from sagetext.settings import Settings
from sagetext.settings.hosted_model import ENGINE_SETTINGS
from sagetext.settings.workload import check_known_fit

_REPOSITORY = "huggingface-pytorch-inference:2.6.0-transformers5.5.3"


class HuggingFace(WeightsBackend):
    name = "huggingface"
    unread = ENGINE_SETTINGS | {"precision"}
    image = ManagedImage(
        framework="huggingface",
        release=("5.5.3", "pytorch2.6.0"),
        cpu=f"{_REPOSITORY}-cpu-py312-ubuntu22.04",
        gpu=f"{_REPOSITORY}-gpu-py312-cu124-ubuntu22.04",
    )

    def _container(self, settings: Settings, build_stack: StackMaker) -> Container:
        image_uri = self.image.uri(settings)
        self.checked_files(settings)
        check_known_fit(settings)
        environment = {
            "HF_TASK": settings.task,
            # The default is a copy of the model for each core, which a small instance cannot hold.
            "SAGEMAKER_MODEL_SERVER_WORKERS": str(settings.instance.gpus or 1),
        }
        if hub := self.hub_source(settings):
            environment["HF_MODEL_ID"] = hub.repository
            if hub.revision:
                environment["HF_MODEL_REVISION"] = hub.revision
        return Container(
            image_uri=image_uri,
            environment=environment,
            model_data=None if hub else weights_artifact(build_stack(), settings),
            network_isolation=hub is None,
        )
