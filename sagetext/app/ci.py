"""The contents of the stack that `cdk deploy -c ci=true` makes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from aws_cdk import Aws, CfnOutput

from sagetext.app.stack import BaseStack
from sagetext.contract.errors import SagetextError
from sagetext.infra.ci import GitHubRoles, PipelineTarget
from sagetext.models.sources.adapters import adapters_prefix
from sagetext.models.sources.address import S3Source
from sagetext.settings import Settings
from sagetext.settings.file import environment_tables, load_settings

# The GitHub environment for the settings above every [env.NAME] table.
TOP_LEVEL = "default"


def pipeline_settings(
    path: Path, context: Mapping[str, Any]
) -> tuple[Settings, list[tuple[str, Settings]]]:
    """The settings in force, and each GitHub environment in the same account with its own."""
    settings = load_settings(path, context)
    shared = {key: value for key, value in context.items() if key != "env"}
    environments = [(TOP_LEVEL, load_settings(path, shared))]
    for name in environment_tables(path):
        environments.append((name, load_settings(path, shared | {"env": name})))
    return settings, [(n, each) for n, each in environments if each.account == settings.account]


def add_pipeline_roles(
    stack: BaseStack, settings: Settings, environments: Sequence[tuple[str, Settings]]
) -> GitHubRoles:
    """Adds a read-only role for pull requests, and a deploy role for each environment."""
    if settings.github_repository is None:
        raise SagetextError(
            "Setting 'github_repository' is needed for -c ci=true. Set it to \"owner/repository\"."
        )
    roles = GitHubRoles(
        stack,
        "GitHub",
        repository=settings.github_repository,
        targets=[_target(name, each) for name, each in environments],
        branch=settings.github_branch,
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
    return roles


def _target(environment: str, settings: Settings) -> PipelineTarget:
    named = [settings, *map(settings.for_model, sorted(settings.models))]
    models = (each.optional_source for each in named)
    model, *others = (part for source in models for part in (source, source and source.base))
    others += (each.draft_source for each in settings.each_model())
    others.append(adapters_prefix(settings.adapters or ""))
    return PipelineTarget(
        environment=environment,
        name=settings.name,
        region=settings.region or Aws.REGION,
        model=model if isinstance(model, S3Source) else None,
        further_models=tuple(other for other in others if isinstance(other, S3Source)),
        kms_key=settings.kms_key,
        hosted_zone=None if settings.certificate else settings.hosted_zone,
    )
