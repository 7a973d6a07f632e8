"""The custom resource that makes SageMaker's log groups expire. Deleting it leaves them."""

from typing import Any

import boto3

from sagetext.lifecycle.log_retention import handle_request


def handler(event: dict[str, Any], context: object) -> None:
    handle_request(boto3.client("logs"), event)
