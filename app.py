"""The CDK app. Its settings are in sagetext.toml, and its stacks in stacks/."""

from pathlib import Path

from sagetext.app import run
from stacks.ci import add_ci
from stacks.deployment import add_deployment

run(Path(__file__).with_name("sagetext.toml"), add_deployment, add_ci)
