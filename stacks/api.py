"""The URL and its API keys. They stay when the endpoint is deleted."""

from collections.abc import Mapping

from constructs import Construct

from sagetext.app import EndpointTarget, Settings, add_api
from stacks.base import DeploymentStack


class ApiStack(DeploymentStack):
    def __init__(
        self,
        scope: Construct,
        settings: Settings,
        *,
        endpoint: EndpointTarget,
        environment: Mapping[str, str],
    ) -> None:
        description = f"sagetext: the URL of {settings.name}"
        super().__init__(scope, settings.names.api_stack, settings, description=description)
        self.api = add_api(self, settings, endpoint, environment)
