"""The custom resource behind an image build, an artifact build or an image copy."""

from typing import Any

import boto3

from sagetext.lifecycle.jobs import ArtifactJob


def handler(event: dict[str, Any], context: Any) -> None:
    ArtifactJob(boto3.Session(), event, context).run()
