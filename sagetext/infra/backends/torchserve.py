"""AWS's PyTorch image, whose TorchServe runs our engine through our handler."""

from sagetext.infra.backends.artifact import build_artifact, export_context
from sagetext.infra.backends.base import ImageBackend, StackMaker
from sagetext.infra.backends.images import ManagedImage
from sagetext.infra.hosting import Container
from sagetext.settings import Settings
from sagetext.settings.workload import check_known_fit


class TorchServe(ImageBackend):
    name = "torchserve"
    image = ManagedImage(
        framework="pytorch",
        release=("2.6.0",),
        cpu="pytorch-inference:2.6.0-cpu-py312",
        gpu="pytorch-inference:2.6.0-gpu-py312",
        graviton="pytorch-inference-arm64:2.6.0-cpu-py312-ubuntu22.04-sagemaker",
    )

    def _container(self, settings: Settings, build_stack: StackMaker) -> Container:
        image_uri = self.image.uri(settings)
        check_known_fit(settings)
        return Container(
            image_uri=image_uri,
            environment=settings.server_environment,
            model_data=build_artifact(
                build_stack(), settings, export_context(settings, "torchserve")
            ),
        )
