"""The pipeline's roles: `cdk deploy -c ci=true`. No teardown deletes this stack."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from aws_cdk import App, Aws, CfnOutput

from sagetext.contract.errors import SagetextError
from sagetext.infra.ci import GitHubRoles, PipelineTarget
from sagetext.models.source import S3Source, parse_source
from sagetext.settings import Settings
from sagetext.settings.file import environment_names, load_settings
from stacks.base import DeploymentStack

# The GitHub environment for the settings above every [env.NAME] table.
TOP_LEVEL = "default"


def add_ci(app: App, path: Path, context: Mapping[str, Any]) -> None:
    """It serves every environment that has the same `account` as the settings in force."""
    settings = load_settings(path, context)
    if settings.github_repository is None:
        raise SagetextError(
            "Setting 'github_repository' is needed for -c ci=true. Set it to \"owner/repository\"."
        )
    shared = {key: value for key, value in context.items() if key != "env"}
    environments = [(TOP_LEVEL, load_settings(path, shared))]
    for name in environment_names(path):
        environments.append((name, load_settings(path, shared | {"env": name})))

    description = f"sagetext: the roles of {settings.github_repository} on GitHub"
    stack = DeploymentStack(app, settings.names.ci_stack, settings, description=description)
    roles = GitHubRoles(
        stack,
        "GitHub",
        repository=settings.github_repository,
        targets=[_target(n, each) for n, each in environments if each.account == settings.account],
        provider_arn=settings.github_oidc_provider,
    )
    CfnOutput(
        stack,
        "ReadRole",
        value=roles.read_role.role_arn,
        description="The repository's variable AWS_READ_ROLE",
    )
    for name, role in roles.deploy_roles.items():
        CfnOutput(
            stack,
            f"DeployRole{name.title()}",
            value=role.role_arn,
            description=f"The variable AWS_DEPLOY_ROLE, for the GitHub environment {name}",
        )


def _target(environment: str, settings: Settings) -> PipelineTarget:
    model = parse_source(settings.model, settings.folder)
    return PipelineTarget(
        environment=environment,
        name=settings.name,
        region=settings.region or Aws.REGION,
        model=model if isinstance(model, S3Source) else None,
    )
