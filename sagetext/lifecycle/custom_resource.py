"""Answering CloudFormation, which waits an hour for a custom resource that stays silent."""

import json
import time
import urllib.request
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from botocore.exceptions import BotoCoreError, ClientError

from sagetext.contract.logs import log

T = TypeVar("T")

# The whole reply may hold 4,096 bytes.
_MAX_ESCAPED_REASON = 2500
_ATTEMPTS = 4
# Together, a minute.
_RETRIES = 12
_RETRY_SECONDS = 5


def with_retries(action: Callable[[], T], sleep: Callable[[float], None] = time.sleep) -> T:
    """Every custom resource calls AWS through this, because IAM is eventually consistent.

    A role that is seconds old can be denied, and boto3 does not retry a denial.
    """
    for _ in range(_RETRIES):
        try:
            return action()
        except (BotoCoreError, ClientError, OSError) as error:
            log("retry", level="WARNING", error=str(error))
            sleep(_RETRY_SECONDS)
    return action()


def respond(event: Mapping[str, Any], failure: str | None = None) -> None:
    """Report success, or a failure's reason. The resource keeps one id, so is never replaced."""
    reply = {key: event[key] for key in ("StackId", "RequestId", "LogicalResourceId")} | {
        "Status": "SUCCESS" if failure is None else "FAILED",
        "Reason": _shortened(failure or ""),
        "PhysicalResourceId": event.get("PhysicalResourceId") or event["LogicalResourceId"],
    }
    # The address is signed for an empty content type, and urllib would add one.
    request = urllib.request.Request(
        event["ResponseURL"], json.dumps(reply).encode(), {"Content-Type": ""}, method="PUT"
    )
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            urllib.request.urlopen(request, timeout=10).close()
            return
        except OSError:
            if attempt == _ATTEMPTS:
                raise
            time.sleep(attempt)


def _shortened(reason: str) -> str:
    """Cut from the middle: a reason starts with what failed, and ends with why."""
    kept = _MAX_ESCAPED_REASON // 2
    shown = reason
    while len(json.dumps(shown)) > _MAX_ESCAPED_REASON:
        kept = kept * 3 // 4
        shown = f"{reason[:kept]} ... {reason[-kept:]}"
    return shown
