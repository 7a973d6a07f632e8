"""From settings to constructs. This is all that an app's `app.py` and `stacks/` import."""

from sagetext.app.api import add_api
from sagetext.app.ci import add_pipeline_roles, pipeline_settings
from sagetext.app.deployment import Stacks, add_stacks
from sagetext.app.endpoint import add_endpoint
from sagetext.app.image import add_image
from sagetext.app.stack import BaseStack
from sagetext.app.synthesis import run
from sagetext.app.teardown import add_teardown
from sagetext.infra.hosting import Container
from sagetext.infra.target import EndpointTarget
from sagetext.settings import Settings

__all__ = [
    "BaseStack",
    "Container",
    "EndpointTarget",
    "Settings",
    "Stacks",
    "add_api",
    "add_endpoint",
    "add_image",
    "add_pipeline_roles",
    "add_stacks",
    "add_teardown",
    "pipeline_settings",
    "run",
]
