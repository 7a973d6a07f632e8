"""The stacks of one deployment. The settings decide which of them it needs."""

from aws_cdk import App

from sagetext.app import Settings, Stacks, add_stacks
from stacks.api import ApiStack
from stacks.base import DeploymentStack
from stacks.endpoint import EndpointStack
from stacks.image import ImageStack
from stacks.teardown import TeardownStack


def add_deployment(app: App, settings: Settings) -> None:
    stacks = Stacks(
        base=DeploymentStack,
        teardown=TeardownStack,
        image=ImageStack,
        endpoint=EndpointStack,
        api=ApiStack,
    )
    add_stacks(app, settings, stacks)
