"""The roles of a deployment pipeline."""

from sagetext.infra.ci.access import PipelineTarget
from sagetext.infra.ci.roles import GitHubRoles

__all__ = ["GitHubRoles", "PipelineTarget"]
