"""Setting the retention of log groups that no stack owns."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from sagetext.contract.logs import log
from sagetext.lifecycle.custom_resource import respond, with_retries

if TYPE_CHECKING:
    from mypy_boto3_logs import CloudWatchLogsClient


def handle_request(
    logs: "CloudWatchLogsClient",
    event: Mapping[str, Any],
    sleep: Callable[[float], None] = time.sleep,
) -> None:
    """One request from CloudFormation, which is answered whatever goes wrong."""
    properties, failure = event["ResourceProperties"], None
    try:
        if event["RequestType"] == "Delete":
            sleep(int(properties.get("DeleteAfterSeconds", 0)))
        else:
            with_retries(lambda: set_retention(logs, properties), sleep)
    except Exception as error:
        failure = f"Could not set the retention of the endpoint's logs: {error}"
        log("log_retention_failed", level="ERROR", reason=failure)
    respond(event, failure)


def set_retention(logs: "CloudWatchLogsClient", properties: Mapping[str, Any]) -> None:
    """Make each group if it is missing. With no `Days`, it keeps its logs for ever."""
    for name in properties["LogGroupNames"]:
        with suppress(logs.exceptions.ResourceAlreadyExistsException):
            logs.create_log_group(logGroupName=name)
        if "Days" in properties:
            # CloudFormation turns every property into a string.
            logs.put_retention_policy(logGroupName=name, retentionInDays=int(properties["Days"]))
        else:
            logs.delete_retention_policy(logGroupName=name)
        if "KeyArn" in properties:
            logs.associate_kms_key(logGroupName=name, kmsKeyId=properties["KeyArn"])
