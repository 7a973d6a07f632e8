"""What every stack of a deployment has in common."""

from sagetext.app import BaseStack


class DeploymentStack(BaseStack):
    """Has the account, region and tags from the settings. Add here what all your stacks need."""
