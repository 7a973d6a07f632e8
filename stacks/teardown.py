"""Deployed first, so that an endpoint never runs without the schedule that deletes it."""

from constructs import Construct

from sagetext.app import Settings, add_teardown
from stacks.base import DeploymentStack


class TeardownStack(DeploymentStack):
    def __init__(self, scope: Construct, settings: Settings) -> None:
        description = f"sagetext: deletes the endpoint of {settings.name} when it is due"
        super().__init__(scope, settings.names.teardown_stack, settings, description=description)
        self.teardown = add_teardown(self, settings)
