"""The endpoint: the only part that bills by the hour, and the one that teardown deletes."""

from constructs import Construct

from sagetext.app import Container, Settings, add_endpoint
from stacks.base import DeploymentStack


class EndpointStack(DeploymentStack):
    def __init__(self, scope: Construct, settings: Settings, *, container: Container) -> None:
        description = f"sagetext: the SageMaker endpoint of {settings.name}"
        super().__init__(scope, settings.names.endpoint_stack, settings, description=description)
        self.endpoint = add_endpoint(self, settings, container)
        self.target = self.endpoint.target
