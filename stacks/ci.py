"""The pipeline's roles: `cdk deploy -c ci=true`. No teardown deletes this stack."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from aws_cdk import App

from sagetext.app import add_pipeline_roles, pipeline_settings
from stacks.base import DeploymentStack


def add_ci(app: App, path: Path, context: Mapping[str, Any]) -> None:
    settings, environments = pipeline_settings(path, context)
    description = f"sagetext: the roles of {settings.github_repository} on GitHub"
    stack = DeploymentStack(app, settings.names.ci_stack, settings, description=description)
    add_pipeline_roles(stack, settings, environments)
