"""The image. It stays when the endpoint is deleted, so the next deploy needs no build."""

from constructs import Construct

from sagetext.app import Settings, add_image
from stacks.base import DeploymentStack


class ImageStack(DeploymentStack):
    def __init__(self, scope: Construct, settings: Settings) -> None:
        description = f"sagetext: the image of {settings.name}"
        super().__init__(scope, settings.names.image_stack, settings, description=description)
        self.image = add_image(self, settings)
        self.image_uri = self.image.image_uri
